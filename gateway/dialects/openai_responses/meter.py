"""Reads usage from a response, with the fees of the tools that the provider ran."""

import msgspec
from msgspec.json import Decoder

from gateway.catalog.usage import SubCall, Terms, Tokens, Usage
from gateway.dialects.base import Meter, Request, tolerant
from gateway.dialects.fields import Reported
from gateway.dialects.openai_chat.meter import stated_nanos

_NULL = msgspec.Raw(b"null")
_UNFINISHED = ("queued", "in_progress")
_LAST_EVENTS = (
    "response.completed",
    "response.incomplete",
    "response.failed",
    "response.cancelled",
)
_USUAL_IMAGE_MODEL = "gpt-image-1"


class _Details(msgspec.Struct):
    cached_tokens: Reported = None
    cache_write_tokens: Reported = None
    cache_write_tokens_details: "_Details | None" = None
    ttl_12h_tokens: Reported = None
    reasoning_tokens: Reported = None
    num_requests: Reported = None


class _Usage(msgspec.Struct):
    input_tokens: Reported = None
    output_tokens: Reported = None
    input_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None
    cost: msgspec.Raw = _NULL  # OpenRouter, as is the next
    is_byok: bool | None = None


class _ToolUsage(msgspec.Struct):
    web_search: _Details | None = None
    image_gen: _Usage | None = None


class _Item(msgspec.Struct):
    """An item of the output, a part of one, or a tool."""

    type: str = ""
    model: str | None = None
    action: "_Item | None" = None
    text: str | None = None
    content: "list[_Item] | str | None" = None
    arguments: object = None

    def characters(self) -> int:
        parts = self.content if isinstance(self.content, list) else []
        return len(self.text or str(self.arguments or "")) + sum(p.characters() for p in parts)


class _Response(msgspec.Struct):
    """The parts are read apart, so that an odd one spoils no other."""

    id: object = None
    model: str | None = None
    status: str | None = None
    store: bool | None = None
    background: bool | None = None
    service_tier: str | None = None
    error: object = None
    incomplete_details: dict[str, object] | None = None
    output: msgspec.Raw = _NULL
    tools: msgspec.Raw = _NULL
    usage: msgspec.Raw = _NULL
    tool_usage: msgspec.Raw = _NULL


class _Event(msgspec.Struct):
    type: str = ""
    delta: object = None
    response: msgspec.Raw = _NULL
    error: object = None


_EVENT, _RESPONSE, _ITEMS = Decoder(_Event), Decoder(_Response), Decoder(list[_Item])
_USAGE, _TOOL_USAGE = Decoder(_Usage, strict=False), Decoder(_ToolUsage, strict=False)


class ResponsesMeter(Meter):
    def __init__(self, request: Request | None = None) -> None:
        super().__init__()
        self._background = request is not None and request.background

    def read_reply(self, content: bytes) -> bool:
        if (response := tolerant(_RESPONSE, content)) is None:
            return False
        self._read(response)
        if not self.pending and self.usage is None:
            self._pieces = self._characters = 0  # A stream may have shown some of it already.
            for item in tolerant(_ITEMS, response.output) or []:
                self._saw_output(item.characters())
        return True

    def read_event(self, data: bytes) -> bool:
        if (event := tolerant(_EVENT, data)) is None:
            return True
        if isinstance(event.delta, str):
            self._saw_output(len(event.delta))
        elif response := tolerant(_RESPONSE, event.response):
            self._read(response)
        self.failed |= event.type in ("error", "response.failed") or bool(event.error)
        self.ended |= event.type in _LAST_EVENTS
        return True

    def _read(self, response: _Response) -> None:
        if self.pending and response.status is None:
            return
        self.reply_id = str(response.id or self.reply_id)
        self._background |= bool(response.background)
        self.stored = bool(self.reply_id) and (response.store is not False or self._background)
        self.pending = self._background and self.stored and response.status in _UNFINISHED
        if response.status in _UNFINISHED:
            return
        self.failed = bool(response.error) or response.status == "failed"
        self.cancelled = response.status == "cancelled"
        self.hit_cap = (response.incomplete_details or {}).get("reason") == "max_output_tokens"
        usage = tolerant(_USAGE, response.usage)
        if usage and (usage.input_tokens or usage.output_tokens):
            self.usage, self.final = _whole_usage(response, usage), True


def _whole_usage(response: _Response, usage: _Usage) -> Usage:
    items = tolerant(_ITEMS, response.output) or []
    tools = tolerant(_TOOL_USAGE, response.tool_usage) or _ToolUsage()
    searches = (tools.web_search or _Details()).num_requests
    if searches is None:  # Opening a page that a search found is free.
        calls = (item.action or _Item("search") for item in items if item.type == "web_search_call")
        searches = sum(action.type == "search" for action in calls)
    files = sum(item.type == "file_search_call" for item in items)
    sub_calls = []
    if tools.image_gen and tools.image_gen.output_tokens:
        declared = tolerant(_ITEMS, response.tools) or []
        model = next((tool.model for tool in declared if tool.type == "image_generation"), None)
        sub_calls.append(SubCall(model or _USUAL_IMAGE_MODEL, _tokens(tools.image_gen)))
    return Usage(
        _tokens(usage) + Tokens(web_searches=searches, file_searches=files),
        response.model or "",
        terms=Terms(response.service_tier),
        sub_calls=tuple(sub_calls),
        stated_nanos=stated_nanos(usage.cost, usage.is_byok),
    )


def _tokens(usage: _Usage) -> Tokens:
    read = usage.input_tokens_details or _Details()
    return Tokens(
        input=usage.input_tokens or 0,
        cache_read=read.cached_tokens or 0,
        cache_write=read.cache_write_tokens or 0,
        cache_write_12h=(read.cache_write_tokens_details or _Details()).ttl_12h_tokens or 0,
        output=usage.output_tokens or 0,
        reasoning=(usage.output_tokens_details or _Details()).reasoning_tokens or 0,
    )
