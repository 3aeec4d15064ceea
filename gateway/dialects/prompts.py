"""Collects a body's text for counting. Both vendors build messages from the same kind of block."""

from gateway.catalog.prompt import Prompt
from gateway.dialects.body import Body
from gateway.dialects.fields import OBJECTS
from gateway.dialects.neutral.toolbox import to_json

IMAGE_TYPES = ("image", "image_url", "input_image", "computer_screenshot")
MEDIA_TYPES = (
    *IMAGE_TYPES,
    *("video_url", "input_video", "document", "file", "input_file", "input_audio"),
)

_MEDIA_MARKS = {kind.encode() for kind in MEDIA_TYPES}
_SETTINGS = (
    *("messages", "model", "user", "safety_identifier", "metadata", "stream_options"),
    *("stop", "stop_sequences", "service_tier", "reasoning_effort", "thinking", "logit_bias"),
    *("input", "include", "client_metadata", "prompt_cache_key", "previous_response_id"),
)


def count_media(body: Body) -> int:
    """At most this many. A tool's data can look like media, which `read_prompt` tells apart."""
    return sum([count for kind, count in body.marks.items() if kind in _MEDIA_MARKS])


def has_images(body: Body) -> bool:
    return any(kind.encode() in body.marks for kind in IMAGE_TYPES)


def besides_messages(body: Body, skip: str = "") -> Prompt:
    """Any field that is no mere setting may reach the model."""
    others = [body.text(name) for name in body.names() if name not in (*_SETTINGS, skip)]
    return Prompt(possible=[text for text in others if text[0] in '"[{'])


def read_prompt(body: Body, skip: str = "") -> Prompt:
    prompt = besides_messages(body, skip)
    for message in body.require("messages", OBJECTS):
        prompt.messages += 1
        add_content(prompt, message.get("content"))
        for name, value in message.items():
            if name not in ("role", "content") and value is not None:
                prompt.possible.append(to_json(value))
    return prompt


def add_content(prompt: Prompt, content: object) -> None:
    for block in content if isinstance(content, list) else [content]:
        match block:
            case None:
                pass
            case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
                prompt.certain.append(text)
            case {"type": "tool_result", **result}:
                prompt.messages += 1
                add_content(prompt, result.get("content"))
            case {"type": kind} if kind in IMAGE_TYPES:
                prompt.media += 1  # Its tokens depend on its pixels, not on its bytes.
            case {"type": "document", "source": {"type": "text", "data": str(text)}}:
                prompt.certain.append(text)
            case {"type": kind} if kind in MEDIA_TYPES:
                prompt.media += 1
                prompt.file_bytes += len(to_json(block))
            case _:
                prompt.possible.append(to_json(block))
