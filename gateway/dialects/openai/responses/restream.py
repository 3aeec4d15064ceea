"""Converts a Responses reply to a stream and back, with every field kept."""

from collections.abc import Iterable, Iterator

from gateway.catalog.usage import Tokens
from gateway.dialects.neutral.conversation import Json
from gateway.dialects.sse import typed_event

_Event = tuple[str, Json]

_INPUTS = {"function_call": "arguments", "custom_tool_call": "input"}
_PARTS = {"content": "content_part", "summary": "reasoning_summary_part"}


def as_stream(reply: Json, with_usage: bool) -> Iterator[bytes]:
    begun: Json = reply | {"status": "in_progress", "output": [], "usage": None}
    events: list[_Event] = [(kind, {"response": begun}) for kind in ("created", "in_progress")]
    for index, item in enumerate(reply["output"]):
        events += ((kind, {"output_index": index} | parts) for kind, parts in _of_an_item(item))
    events.append((reply.get("status") or "completed", {"response": reply}))
    for number, (kind, parts) in enumerate(events):
        yield typed_event(f"response.{kind}", sequence_number=number, **parts)


def assembled(events: Iterable[Json], tokens: Tokens) -> Json:
    """Assembles a response from events. Some servers leave the output out of the last one."""
    reply: Json = {}
    items = []
    for event in events:
        reply = event.get("response", reply)
        if event["type"] == "response.output_item.done":
            items.append(event["item"])
    return reply | {"output": reply.get("output") or items}


def _of_an_item(item: Json) -> Iterator[_Event]:
    kind, about = item["type"], {"item_id": item.get("id")}
    lists = [name for name in _PARTS if kind in ("message", "reasoning") and item.get(name)]
    empty: Json = {name: [] for name in lists} | ({_INPUTS[kind]: ""} if kind in _INPUTS else {})
    if is_picture := kind == "image_generation_call" and item.get("result"):
        empty = {"status": "in_progress", "result": None}
    yield "output_item.added", {"item": item | empty}
    if is_picture:
        yield from ((f"{kind}.{stage}", about) for stage in ("in_progress", "completed"))
    if field := _INPUTS.get(kind):
        yield f"{kind}_{field}.delta", about | {"delta": item[field]}
        yield f"{kind}_{field}.done", about | {field: item[field], "name": item["name"]}
    for name in lists:
        for index, part in enumerate(item[name]):
            yield from _of_a_part(_PARTS[name], about | {f"{name}_index": index}, part)
    yield "output_item.done", {"item": item}


def _of_a_part(whole: str, about: Json, part: Json) -> Iterator[_Event]:
    kind = "reasoning_summary_text" if part["type"] == "summary_text" else part["type"]
    field = "refusal" if kind == "refusal" else "text"
    logprobs = {"logprobs": part.get("logprobs") or []} if kind == "output_text" else {}
    yield f"{whole}.added", about | {"part": part | {field: ""}}
    yield f"{kind}.delta", about | logprobs | {"delta": part[field]}
    yield f"{kind}.done", about | logprobs | {field: part[field]}
    yield f"{whole}.done", about | {"part": part}
