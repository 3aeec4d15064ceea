"""Parses the message and kind of any provider's error body."""

import re
from dataclasses import dataclass
from typing import Any

import msgspec

MAX_MESSAGE_CHARS = 2_000

_STATUSES = {
    400: r"invalid|validation|context_length|failed_precondition|policy",
    429: r"rate_limit|throttling|resource_exhausted|quota",
    503: r"unavailable",
    529: r"overloaded",
}
_OVERFLOW = re.compile(
    r"context_length_exceeded|prompt is too long|input is too long|maximum context length"
    r"|exceeds the context window|input token count.{0,20} exceeds|too many input tokens",
    re.IGNORECASE,
)
_RETRY_DELAY = re.compile(rb'"retryDelay"\s*:\s*"(\d{1,6})')


@dataclass(frozen=True)
class ErrorBody:
    message: str
    status: int
    """The HTTP status that the error's kind implies, for an error that came after a 200."""
    overflow: bool
    retry_after_s: int | None


def read_error_body(content: bytes) -> ErrorBody:
    try:
        error = _innermost(msgspec.json.decode(content))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        error = {}
    words = (error.get(name) for name in ("message", "Message", "finishMessage", "detail"))
    message = next((each for each in words if each), content.decode(errors="replace"))
    if isinstance(metadata := error.get("metadata"), dict) and "raw" in metadata:
        message = f"{message}: {metadata['raw']}"  # OpenRouter quotes the model's host there.
    kind = " ".join(str(error.get(name, "")) for name in ("type", "code", "status")).lower()
    stated = (error.get(name) for name in ("code", "status_code"))
    named = (status for status, words in _STATUSES.items() if re.search(words, kind))
    delay = _RETRY_DELAY.search(content)
    return ErrorBody(
        str(message)[:MAX_MESSAGE_CHARS],
        next((n for n in (*stated, *named) if isinstance(n, int) and 400 <= n < 600), 502),
        bool(_OVERFLOW.search(f"{kind} {message}")),
        int(delay[1]) + 1 if delay else None,
    )


def _innermost(value: Any) -> dict[str, Any]:
    match value:
        case [first, *_] | {"response": first} | {"error": dict(first)} | {"candidates": first}:
            return _innermost(first)
        case {"messageStop": stop}:
            return _innermost(stop)
        case {"error": str(message)}:
            return {"message": message}
        case {"finishReason": str(reason)} | {"stopReason": str(reason)}:
            return {"message": f"{reason}: {value.get('finishMessage', 'no usable answer')}"}
    return value if isinstance(value, dict) else {}
