"""The one form that every dialect reads into and writes from: a conversation, and its events."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from msgspec.json import Decoder

from gateway.dialects.body import Body
from gateway.dialects.fields import ANYTHING
from gateway.errors import CallError, invalid_request

MAX_STOP_SEQUENCES = 16

Role = Literal["system", "user", "assistant"]
_Stop = Annotated[str, Meta(max_length=256)]


@dataclass(frozen=True)
class Message:
    role: Role
    text: str


@dataclass(frozen=True)
class Sampling:
    """None leaves the choice to the provider."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    sampling: Sampling
    stop: tuple[str, ...]
    dropped: list[str]
    """Harmless fields of the request that have no place here."""
    prefill: str = ""
    """The start of the answer, for the model to continue."""


@dataclass(frozen=True)
class Started:
    input_tokens: int


@dataclass(frozen=True)
class TextDelta:
    text: str


@dataclass(frozen=True)
class Finished:
    reason: Literal["end", "length", "stop_sequence"]
    input_tokens: int
    output_tokens: int
    stop_sequence: str | None = None


Event = Started | TextDelta | Finished


class Writer(ABC):
    """Writes one answer in a dialect."""

    def __init__(self, request_id: str, model: str, created_s: int) -> None:
        self._request_id = request_id
        self._model = model
        self._created_s = created_s

    @abstractmethod
    def event(self, event: Event) -> bytes:
        """The part of a stream that says `event`."""

    @abstractmethod
    def whole(self, text: str, end: Finished) -> bytes:
        """An unstreamed reply."""


_SAMPLING: dict[str, Decoder[Any]] = {
    "temperature": Decoder(Annotated[float, Meta(ge=0, le=2)]),
    "top_k": Decoder(Annotated[int, Meta(ge=-1, lt=2**31)]),
    "top_p": Decoder(Annotated[float, Meta(ge=0, le=1)]),
    "min_p": Decoder(Annotated[float, Meta(ge=0, le=1)]),
    "presence_penalty": Decoder(Annotated[float, Meta(ge=-2, le=2)]),
    "frequency_penalty": Decoder(Annotated[float, Meta(ge=-2, le=2)]),
    "repetition_penalty": Decoder(Annotated[float, Meta(ge=0.01, le=100)]),
    "seed": Decoder(Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]),
}
_STOP: Decoder[str | list[str]] = Decoder(
    _Stop | Annotated[list[_Stop], Meta(max_length=MAX_STOP_SEQUENCES)]
)


class Part(msgspec.Struct):
    """A block of a message's content, as both vendors write it."""

    type: str
    text: str | None = None


def read_sampling(body: Body) -> Sampling:
    return Sampling(**{name: body.get(name, decoder) for name, decoder in _SAMPLING.items()})


def read_stop(body: Body, name: str) -> tuple[str, ...]:
    stop = body.get(name, _STOP) or []
    return (stop,) if isinstance(stop, str) else tuple(stop)


def read_text(content: str | Sequence[Part], path: str, skip: Collection[str] = ()) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for index, part in enumerate(content):
        if part.type in skip:
            continue
        if part.type != "text":
            raise cannot_carry(f"{path}[{index}]", f"content of type {part.type[:40]!r}")
        if part.text is None:
            raise invalid_request(f"`{path}[{index}]` needs `text`.", path)
        texts.append(part.text)
    return "\n".join(texts)


def leftovers(body: Body, read: Collection[str], idle: Mapping[str, Sequence[object]]) -> list[str]:
    """The fields that are dropped. One in `idle` is refused unless it has a value listed there."""
    for name, values in idle.items():
        if name in body and body.get(name, ANYTHING) not in values:
            raise cannot_carry(name, "this setting")
    return [n for n in body.names() if n not in read and n not in idle and n not in _SAMPLING]


def cannot_carry(path: str, what: str) -> CallError:
    message = f"This model cannot take {what}: `{path}`. Remove it, or call another model."
    return CallError(400, "unsupported_parameter", message, param=path)
