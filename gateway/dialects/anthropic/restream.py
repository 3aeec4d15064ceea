"""Converts a Messages reply to a stream and back, with every field kept."""

from collections.abc import Iterable, Iterator

import msgspec

from gateway.catalog.usage import Tokens
from gateway.dialects.neutral.conversation import Json
from gateway.dialects.neutral.toolbox import to_json
from gateway.dialects.sse import typed_event

_ENDING = ("stop_reason", "stop_sequence", "stop_details")
_TEXTS = {"text": ("text",), "thinking": ("thinking", "signature")}


def as_stream(reply: Json, with_usage: bool) -> Iterator[bytes]:
    ending = {name: reply[name] for name in _ENDING if name in reply}
    start = {"content": [], "usage": reply["usage"] | {"output_tokens": 0}}
    yield typed_event("message_start", message=reply | start | dict.fromkeys(ending))
    for index, block in enumerate(reply["content"]):
        empty, deltas = _taken_apart(block)
        yield typed_event("content_block_start", index=index, content_block=block | empty)
        yield from (
            typed_event("content_block_delta", index=index, delta=delta) for delta in deltas
        )
        yield typed_event("content_block_stop", index=index)
    yield typed_event("message_delta", delta=ending, usage=reply["usage"])
    yield typed_event("message_stop")


def assembled(events: Iterable[Json], tokens: Tokens) -> Json:
    reply: Json = {}
    inputs: dict[int, str] = {}
    for event in events:
        match event:
            case {"type": "message_start", "message": message}:
                reply = message | {"content": []}
            case {"type": "content_block_start", "content_block": block}:
                reply["content"].append(block)
            case {"index": index, "delta": {"partial_json": text}}:
                inputs[index] = inputs.get(index, "") + text
            case {"index": index, "delta": delta}:
                _add(reply["content"][index], delta)
            case {"type": "message_delta", "delta": delta, **rest}:
                usage = {k: v for k, v in rest.pop("usage").items() if v is not None}
                reply |= delta | rest | {"usage": reply["usage"] | usage}
    for index, text in inputs.items():
        if text:
            reply["content"][index]["input"] = msgspec.json.decode(text)
    return reply


def _taken_apart(block: Json) -> tuple[Json, list[Json]]:
    """The fields that start empty, and the deltas that fill them."""
    if block["type"].endswith("tool_use"):
        return {"input": {}}, [
            {"type": "input_json_delta", "partial_json": to_json(block["input"])}
        ]
    names = [name for name in _TEXTS.get(block["type"], ()) if block.get(name)]
    return dict.fromkeys(names, ""), [{"type": f"{n}_delta", n: block[n]} for n in names]


def _add(block: Json, delta: Json) -> None:
    if delta["type"] == "citations_delta":
        block["citations"] = [*(block.get("citations") or []), delta["citation"]]
    else:
        name = delta["type"].removesuffix("_delta")
        block[name] = (block.get(name) or "") + delta[name]
