"""Messages to and from the neutral form."""

from collections.abc import Sequence

import msgspec
from msgspec.json import Decoder

from gateway.dialects import fields, neutral
from gateway.dialects.body import Body
from gateway.dialects.neutral import Conversation, Event, Finished, Message, Started, TextDelta
from gateway.dialects.sse import write_event

_READ = {"model", "messages", "system", "max_tokens", "stop_sequences", "stream", "metadata"}
_IDLE: dict[str, Sequence[object]] = {
    "tools": [[]],
    "tool_choice": [{"type": "none"}, {"type": "auto"}],
    "mcp_servers": [[]],
    "output_format": [],
    "container": [],
    "thread": [],
}
_THINKING = ("thinking", "redacted_thinking")
_REASONS = {"end": "end_turn", "length": "max_tokens", "stop_sequence": "stop_sequence"}


class _Message(msgspec.Struct):
    role: neutral.Role
    content: str | list[neutral.Part]


_MESSAGES = Decoder(list[_Message])
_SYSTEM: Decoder[str | list[neutral.Part]] = Decoder(str | list[neutral.Part])


def read_conversation(body: Body) -> Conversation:
    dropped = neutral.leftovers(body, _READ, _IDLE)
    if (body.get("output_config", fields.OBJECT) or {}).get("format"):
        raise neutral.cannot_carry("output_config.format", "this setting")
    if b"ephemeral" in body.marks and "cache_control" not in dropped:
        dropped.append("cache_control")
    if any(kind.encode() in body.marks for kind in _THINKING):
        dropped.append("messages.thinking")
    messages = [
        Message(turn.role, neutral.read_text(turn.content, f"messages[{i}].content", _THINKING))
        for i, turn in enumerate(body.require("messages", _MESSAGES))
    ]
    prefill = messages.pop().text if messages[-1].role == "assistant" else ""
    if system := body.get("system", _SYSTEM):
        messages.insert(0, Message("system", neutral.read_text(system, "system")))
    stop = neutral.read_stop(body, "stop_sequences")
    return Conversation(messages, neutral.read_sampling(body), stop, dropped, prefill)


class MessagesWriter(neutral.Writer):
    def event(self, event: Event) -> bytes:
        match event:
            case Started(input_tokens):
                message = self._message([], _stop(None), _usage(input_tokens, 0))
                return _event("message_start", message=message) + _event(
                    "content_block_start", index=0, content_block={"type": "text", "text": ""}
                )
            case TextDelta(text):
                delta = {"type": "text_delta", "text": text}
                return _event("content_block_delta", index=0, delta=delta)
            case Finished():
                usage = _usage(event.input_tokens, event.output_tokens)
                return (
                    _event("content_block_stop", index=0)
                    + _event("message_delta", delta=_stop(event), usage=usage)
                    + _event("message_stop")
                )

    def whole(self, text: str, end: Finished) -> bytes:
        usage = _usage(end.input_tokens, end.output_tokens)
        return msgspec.json.encode(
            self._message([{"type": "text", "text": text}], _stop(end), usage)
        )

    def _message(self, content: object, stop: dict[str, str | None], usage: object) -> object:
        head = {"id": f"msg_{self._request_id}", "type": "message", "role": "assistant"}
        return {**head, "model": self._model, "content": content, **stop, "usage": usage}


def _event(kind: str, **parts: object) -> bytes:
    return write_event({"type": kind, **parts}, kind)


def _stop(end: Finished | None) -> dict[str, str | None]:
    if end is None:
        return {"stop_reason": None, "stop_sequence": None}
    return {"stop_reason": _REASONS[end.reason], "stop_sequence": end.stop_sequence}


def _usage(input_tokens: int, output_tokens: int) -> dict[str, int]:
    return {
        "input_tokens": input_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": 0,
        "output_tokens": output_tokens,
    }
