"""Chat to and from the neutral form."""

from collections.abc import Sequence
from typing import Literal

import msgspec
from msgspec.json import Decoder

from gateway.dialects import neutral
from gateway.dialects.body import Body
from gateway.dialects.neutral import Conversation, Event, Finished, Message, Started, TextDelta
from gateway.dialects.sse import write_event
from gateway.errors import invalid_request

_READ = {
    *("model", "messages", "stop", "stream", "stream_options"),
    *("max_tokens", "max_completion_tokens", "user", "safety_identifier"),
}
_IDLE: dict[str, Sequence[object]] = {
    "n": [1],
    "tools": [[]],
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "logprobs": [False],
    "top_logprobs": [0],
    "logit_bias": [{}],
    "modalities": [["text"]],
    "audio": [],
    "web_search_options": [],
}


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[neutral.Part] | None = None
    name: object = None
    tool_calls: object = None
    function_call: object = None


_MESSAGES = Decoder(list[_Message])


def read_conversation(body: Body) -> Conversation:
    dropped = neutral.leftovers(body, _READ, _IDLE)
    given = body.require("messages", _MESSAGES)
    if any(message.name for message in given):
        dropped.append("messages.name")
    messages = [_message(message, f"messages[{i}]") for i, message in enumerate(given)]
    stop = neutral.read_stop(body, "stop")
    return Conversation(messages, neutral.read_sampling(body), stop, dropped)


def _message(message: _Message, path: str) -> Message:
    role = message.role
    if role == "tool" or role == "function" or message.tool_calls or message.function_call:
        raise neutral.cannot_carry(path, "tool calls or their results")
    if message.content is None:
        raise invalid_request(f"`{path}` needs `content`.", path)
    text = neutral.read_text(message.content, f"{path}.content")
    return Message("system" if role == "developer" else role, text)


class ChatWriter(neutral.Writer):
    def event(self, event: Event) -> bytes:
        match event:
            case Started():
                return self._delta({"role": "assistant", "content": ""})
            case TextDelta(text):
                return self._delta({"content": text})
            case Finished():
                usage = self._object("chat.completion.chunk", choices=[], usage=_usage(event))
                return self._delta({}, _reason(event)) + write_event(usage) + b"data: [DONE]\n\n"

    def whole(self, text: str, end: Finished) -> bytes:
        message = {"role": "assistant", "content": text, "refusal": None}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": _reason(end)}
        return msgspec.json.encode(
            self._object("chat.completion", choices=[choice], usage=_usage(end))
        )

    def _delta(self, delta: dict[str, str], reason: str | None = None) -> bytes:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": reason}
        return write_event(self._object("chat.completion.chunk", choices=[choice]))

    def _object(self, kind: str, **parts: object) -> dict[str, object]:
        head = {"id": f"chatcmpl-{self._request_id}", "object": kind, "created": self._created_s}
        return {**head, "model": self._model, **parts}


def _reason(end: Finished) -> str:
    return "length" if end.reason == "length" else "stop"


def _usage(end: Finished) -> dict[str, int]:
    return {
        "prompt_tokens": end.input_tokens,
        "completion_tokens": end.output_tokens,
        "total_tokens": end.input_tokens + end.output_tokens,
    }
