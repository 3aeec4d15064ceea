"""Carries a provider's reply to the client, past the meter."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from gateway.dialects.base import Meter
from gateway.dialects.sse import EventSplitter, data_of
from gateway.errors import ProviderError
from gateway.providers.base import Reply, bad_reply
from gateway.proxy.client import Client

MAX_EVENT_BYTES = 32 * 2**20
_WAIT_FOR_CLOSE_S = 0.25
_WAIT_FOR_USAGE_S = 2


class Relay:
    def __init__(
        self, client: Client, meter: Meter, before_last_byte: Callable[[], Awaitable[None]]
    ) -> None:
        self.first_event_at: float | None = None
        self._delivered = False
        self._client = client
        self._meter = meter
        self._before_last_byte = before_last_byte

    async def run(self, reply: Reply, stream_wanted: bool) -> None:
        self._client.headers |= reply.headers
        if reply.streamed and stream_wanted:
            await self._stream(reply)
        else:
            await self._whole(reply, stream_wanted)

    @property
    def abandoned(self) -> bool:
        """Whether the client left before it had the whole answer."""
        return self._client.gone and not self._delivered

    async def _whole(self, reply: Reply, stream_wanted: bool) -> None:
        content = await reply.read_all()
        if not self._meter.read_reply(content):
            raise bad_reply("a reply that is not the JSON of this API")
        if stream_wanted:
            raise bad_reply("a whole reply where a stream was asked for")
        await self._before_last_byte()
        self._client.reply(reply.redact(content) if self._meter.failed else content)

    async def _stream(self, reply: Reply) -> None:
        splitter, meter = EventSplitter(), self._meter
        shown = b""
        while data := await reply.read():
            shown = self._read(splitter.feed(data), reply)
            if meter.ended or meter.failed:
                break
            if splitter.pending_bytes > MAX_EVENT_BYTES:
                raise bad_reply(f"an event of more than {MAX_EVENT_BYTES // 2**20} MB")
            if meter.answer_finished and not self._client.gone:
                # Many clients hang up at the finish reason, a moment before the usage comes.
                self._delivered = True
                self._client.linger_s = max(self._client.linger_s, _WAIT_FOR_USAGE_S)
            if shown:
                await self._client.send(shown)
        else:
            shown = self._last_words(splitter.rest(), reply)
        if meter.failed and not meter.ended:
            shown += await self._after_error(splitter, reply)
        await self._before_last_byte()
        await self._client.send(shown)
        await self._client.end_stream()
        # A connection can serve another call only if its body was read to the end.
        with suppress(TimeoutError, ProviderError):
            async with asyncio.timeout(_WAIT_FOR_CLOSE_S):
                await reply.read()

    def _read(self, events: list[bytes], reply: Reply) -> bytes:
        shown = []
        for event in events:
            if data := data_of(event):
                self.first_event_at = self.first_event_at or time.monotonic()
                if not self._meter.read_event(data):
                    continue
            shown.append(reply.redact(event) if self._meter.failed else event)
        return b"".join(shown)

    def _last_words(self, rest: bytes, reply: Reply) -> bytes:
        """The body has ended. A closing event may lack its blank line; half of another is lost."""
        shown = self._read([rest], reply)
        if self._meter.ended or self._meter.failed:
            return shown if rest.endswith(b"\r\r") else shown + b"\n\n"
        if self._meter.whole:
            return b""
        message = "The provider's stream ended before its answer did."
        raise ProviderError(502, "provider_disconnected", message, may_bill=True)

    async def _after_error(self, splitter: EventSplitter, reply: Reply) -> bytes:
        """Some servers follow an error with usage or `[DONE]`, some close, and some just hang."""
        shown = b""
        with suppress(TimeoutError, ProviderError):
            async with asyncio.timeout(_WAIT_FOR_CLOSE_S):
                while not self._meter.ended and (data := await reply.read()):
                    shown += self._read(splitter.feed(data), reply)
        return shown
