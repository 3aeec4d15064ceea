"""Converts a Chat reply to a stream and back, with every field kept."""

from collections.abc import Iterable, Iterator

from gateway.catalog.usage import Tokens
from gateway.dialects.neutral.conversation import Json
from gateway.dialects.openai.chat.write_reply import write_usage
from gateway.dialects.sse import write_event

_SAID_ONCE = ("role", "id", "type", "name")


def as_stream(reply: Json, with_usage: bool) -> Iterator[bytes]:
    head = {k: v for k, v in reply.items() if k != "usage"} | {"object": "chat.completion.chunk"}

    def chunk(index: int, delta: Json, **more: object) -> bytes:
        choice = {"index": index, "delta": delta, "finish_reason": None} | more
        return write_event(head | {"choices": [choice]})

    for index, choice in enumerate(reply["choices"]):
        said = {k: v for k, v in choice["message"].items() if v is not None and k != "role"}
        if calls := said.get("tool_calls"):
            said["tool_calls"] = [call | {"index": at} for at, call in enumerate(calls)]
        ending = {k: v for k, v in choice.items() if k not in ("index", "message", "logprobs")}
        yield chunk(index, {"role": "assistant"})
        yield chunk(index, said, logprobs=choice.get("logprobs"))
        yield chunk(index, {}, **ending)
    if with_usage:
        yield write_event(head | {"choices": [], "usage": reply.get("usage")})
    yield b"data: [DONE]\n\n"


def assembled(events: Iterable[Json], tokens: Tokens) -> Json:
    reply: Json = {"usage": write_usage(tokens)}
    choices: dict[int, Json] = {}
    for chunk in events:
        reply |= {k: v for k, v in chunk.items() if v and k != "obfuscation"}
        for part in chunk.get("choices") or []:
            index = part.get("index", 0)
            message = {"role": "assistant", "content": None}
            choice = choices.setdefault(index, {"index": index, "message": message})
            delta = dict(part.get("delta") or {})
            for call in delta.pop("tool_calls", None) or []:
                _add_call(choice["message"].setdefault("tool_calls", []), call)
            _add(choice, {"message": delta, "logprobs": part.get("logprobs")})
            choice |= {k: v for k, v in part.items() if v and k not in ("delta", "logprobs")}
    for choice in choices.values():
        for call in choice["message"].get("tool_calls", []):
            call.pop("index", None)
    return reply | {"object": "chat.completion", "choices": [choices[i] for i in sorted(choices)]}


def _add_call(calls: list[Json], piece: Json) -> None:
    """Merges a call delta. A new id starts a new call, since some servers reuse indexes."""
    known = next(
        (each for each in reversed(calls) if each.get("index") == piece.get("index")), None
    )
    if known is None or piece.get("id") not in (None, "", known.get("id")):
        calls.append(known := {})
    _add(known, piece)


def _add(whole: Json, piece: Json) -> None:
    for name, value in piece.items():
        so_far = whole.get(name)
        if isinstance(value, dict):
            whole[name] = so_far or {}
            _add(whole[name], value)
        elif so_far and isinstance(value, str | list):
            whole[name] = so_far if name in _SAID_ONCE else so_far + value
        elif value is not None:
            whole[name] = value
