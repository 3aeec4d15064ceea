"""Collects a body's text for counting. Both vendors build messages from the same kind of block."""

from collections.abc import Sequence

import msgspec

from gateway.catalog.prompt import Prompt
from gateway.dialects.body import Body
from gateway.dialects.fields import OBJECTS

MEDIA_TYPES = ("image", "image_url", "document", "file", "input_audio", "video_url")


def count_media(body: Body) -> int:
    return sum(body.marks[kind.encode()] for kind in MEDIA_TYPES)


def read_prompt(body: Body, other_fields: Sequence[str]) -> Prompt:
    """The text of `messages`, and of the other fields that the provider shows to the model."""
    prompt = Prompt(possible=[body.text(name) for name in other_fields if name in body])
    for message in body.require("messages", OBJECTS):
        prompt.messages += 1
        add_content(prompt, message.get("content"))
        for name, value in message.items():
            if name not in ("role", "content") and value is not None:
                prompt.possible.append(_json(value))
    return prompt


def add_content(prompt: Prompt, content: object) -> None:
    for block in content if isinstance(content, list) else [content]:
        match block:
            case None:
                pass
            case str(text) | {"type": "text", "text": str(text)}:
                prompt.certain.append(text)
            case {"type": "tool_result", **result}:
                prompt.messages += 1
                add_content(prompt, result.get("content"))
            case {"type": "image" | "image_url"}:
                pass  # Its tokens depend on its pixels, and an allowance covers those.
            case {"type": "document", "source": {"type": "text", "data": str(text)}}:
                prompt.certain.append(text)
            case {"type": kind} if kind in MEDIA_TYPES:
                prompt.file_bytes += len(_json(block))
            case _:
                prompt.possible.append(_json(block))


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
