"""What the engine's process and its parent say to each other: one JSON message a line.

The parent imports this module alone, so it must stay free of NumPy.
"""

from typing import Literal

import msgspec

MAX_ACTIVE = 4
"""Answers generated at one time. They take turns, a step each."""

MAX_WAITING = 64
"""Answers that may queue behind the active ones."""


class Turn(msgspec.Struct, frozen=True):
    role: str
    content: str


class Sampling(msgspec.Struct, frozen=True):
    """How to pick each token. The defaults sample from the model's own distribution."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None


class Encode(msgspec.Struct, tag=True):
    """Turn a conversation into a prompt. `prefill` is the start of the answer."""

    id: int
    turns: list[Turn]
    prefill: str = ""


class Generate(msgspec.Struct, tag=True):
    id: int
    prompt: list[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    stop: tuple[str, ...] = ()


class Cancel(msgspec.Struct, tag=True):
    id: int


class Ready(msgspec.Struct, tag=True):
    context_window: int


class LoadFailed(msgspec.Struct, tag=True):
    reason: str


class Encoded(msgspec.Struct, tag=True):
    """`prompt` is left empty when its `length` is past the context window."""

    id: int
    prompt: list[int]
    length: int


class Accepted(msgspec.Struct, tag=True):
    id: int


class Text(msgspec.Struct, tag=True):
    id: int
    text: str


class Finished(msgspec.Struct, tag=True):
    id: int
    reason: Literal["end", "length", "stop_sequence"]
    output_tokens: int
    stop_sequence: str | None = None


class Failed(msgspec.Struct, tag=True):
    id: int
    kind: Literal["invalid", "busy", "fault"]
    reason: str


Command = Encode | Generate | Cancel
Progress = Encoded | Accepted | Text | Finished | Failed
Report = Ready | LoadFailed | Progress

decode_command = msgspec.json.Decoder(Command).decode
decode_report = msgspec.json.Decoder(Report).decode


def to_line(message: Command | Report) -> bytes:
    return msgspec.json.encode(message) + b"\n"
