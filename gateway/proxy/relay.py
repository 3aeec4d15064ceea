"""Carries a provider's reply to the client, through its passage."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from gateway.dialects.provider_errors import read_error_body
from gateway.dialects.sse import EventSplitter, data_of
from gateway.dialects.transformers import ResponseTransformer
from gateway.errors import ProviderError, bad_reply
from gateway.providers.base import Reply
from gateway.proxy.downstream import Downstream

_WAIT_FOR_CLOSE_S = 0.25
_WAIT_FOR_USAGE_S = 2

Hook = Callable[[], Awaitable[None]]


async def _nothing() -> None:
    pass


def _never() -> float:
    return math.inf


class Relay:
    def __init__(
        self,
        downstream: Downstream,
        transformer: ResponseTransformer,
        before_stored_id: Hook = _nothing,
        before_last_byte: Hook = _nothing,
        on_progress: Callable[[], float] = _never,
    ) -> None:
        """`on_progress` is called once the answer has begun, and returns the output at which to
        call it again."""
        self.first_event_at: float | None = None
        self.may_fail_over = False
        """Another model could answer, so an error that opens a stream need not be relayed."""
        self.on_commit: Callable[[], None] | None = None
        """Called once the client has the first events of a stream."""
        self.content: bytes | None = None
        """An unstreamed reply, as the client is to get it."""
        self._delivered = False
        self._on_progress = on_progress
        self._next_progress = 0.0
        self.downstream = downstream
        self._transformer = transformer
        self._before_stored_id: Hook | None = before_stored_id
        self._before_last_byte = before_last_byte

    def forget_hooks(self) -> None:
        """They lead back to their owner, and that cycle would keep a call's body in memory."""
        self._before_stored_id = self.on_commit = None
        self._before_last_byte, self._on_progress = _nothing, _never

    async def run(self, reply: Reply, stream_wanted: bool) -> None:
        self.downstream.headers |= reply.headers
        self.downstream.progress = self._transformer.progress
        if reply.streamed and stream_wanted:
            await self._stream(reply)
        else:
            await self._whole(reply, stream_wanted)

    @property
    def abandoned(self) -> bool:
        """Whether the client left before it had the whole answer."""
        return self.downstream.gone and not self._delivered

    async def _whole(self, reply: Reply, stream_wanted: bool) -> None:
        self.content = content = self._transformer.whole(await reply.read_all())
        await self._note_stored_id()
        if stream_wanted:
            raise bad_reply("a whole reply where a stream was asked for")
        await self._before_last_byte()
        self.downstream.reply(content)

    async def _all_but_the_last(self, reply: Reply) -> bytes:
        """Sends a stream's events, and returns those that end it."""
        transformer, tracker = self._transformer, self._transformer.tracker
        while True:
            data = await reply.read()
            shown = transformer.feed(data) if data else transformer.close()
            if transformer.begun and self.first_event_at is None:
                self.first_event_at = time.monotonic()
            if (
                transformer.begun
                and tracker.output_seen >= self._next_progress
                and not transformer.over
            ):
                self._next_progress = self._on_progress()
            if tracker.stored:
                await self._note_stored_id()
            if transformer.over or not data:
                return shown
            if tracker.answer_finished and not self.downstream.gone:
                # Many clients hang up at the finish reason, a moment before the usage comes.
                self._delivered = True
                self.downstream.linger_s = max(self.downstream.linger_s, _WAIT_FOR_USAGE_S)
            if shown:
                await self.downstream.send(shown)
            if (
                self.on_commit
                and transformer.begun
                and (self.downstream.committed or self.downstream.gone)
            ):
                self.on_commit()
                self.on_commit = None

    async def _stream(self, reply: Reply) -> None:
        transformer, tracker = self._transformer, self._transformer.tracker
        shown = await self._all_but_the_last(reply)
        if tracker.failed and not tracker.ended:
            shown += await self._after_error(reply)
        if (
            self.may_fail_over
            and tracker.failed
            and not (transformer.failure or self.downstream.committed)
        ):
            self._raise_if_transient(shown)
        if transformer.failure:
            if shown:
                await self.downstream.send(shown)
            raise transformer.failure
        await self._before_last_byte()
        await self.downstream.send(shown)
        await self.downstream.end_stream()
        # A connection can serve another call only if its body was read to the end.
        with suppress(TimeoutError, ProviderError):
            async with asyncio.timeout(_WAIT_FOR_CLOSE_S):
                await reply.read()

    def _raise_if_transient(self, shown: bytes) -> None:
        tracker = self._transformer.tracker
        errors = (
            data for event in EventSplitter().feed(shown) if b'"error"' in (data := data_of(event))
        )
        complaint = read_error_body([b"", *errors][-1])
        error = ProviderError(complaint.status, "provider_error", complaint.message)
        if error.falls_back and not (tracker.output_seen or tracker.pending):
            raise error

    async def _note_stored_id(self) -> None:
        if self._transformer.tracker.stored and (hook := self._before_stored_id):
            self._before_stored_id = None
            await hook()

    async def _after_error(self, reply: Reply) -> bytes:
        """Some servers follow an error with usage or `[DONE]`, some close, and some just hang."""
        shown = b""
        with suppress(TimeoutError, ProviderError):
            async with asyncio.timeout(_WAIT_FOR_CLOSE_S):
                while not self._transformer.tracker.ended and (data := await reply.read()):
                    shown += self._transformer.feed(data)
        return shown
