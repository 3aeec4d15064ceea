"""The relay phase: carries a provider's reply to the client, through its transformer."""

import asyncio
import time
from contextlib import suppress
from typing import Protocol

from gateway.dialects.provider_errors import read_error_body
from gateway.dialects.sse import EventSplitter, data_of
from gateway.dialects.transformers import ResponseTransformer
from gateway.errors import ProviderError, bad_reply
from gateway.providers.base import Reply
from gateway.proxy.downstream import Downstream

_WAIT_FOR_CLOSE_S = 0.25
_WAIT_FOR_USAGE_S = 2


class Observer(Protocol):
    def on_progress(self) -> float:
        """Called once an answer has begun. Returns the output at which to call it again."""

    async def on_stored_id(self) -> None:
        """Called before the client sees the id of a response that the provider stores."""

    def on_commit(self) -> None:
        """Called once the client has the first events of a stream."""


class Relay:
    def __init__(
        self, downstream: Downstream, transformer: ResponseTransformer, stream: bool
    ) -> None:
        self.downstream = downstream
        self.transformer = transformer
        self.first_event_at: float | None = None
        self.content: bytes | None = None
        """An unstreamed reply, as the client is to get it."""
        self._stream = stream
        self._last_events = b""
        self._delivered = False

    @property
    def abandoned(self) -> bool:
        """Whether the client left before it had the whole answer."""
        return self.downstream.gone and not self._delivered

    async def all_but_the_end(
        self, reply: Reply, observer: Observer | None = None, may_fail_over: bool = False
    ) -> None:
        """Reads the whole reply, and holds back the bytes that would tell the client it is over.

        If the call `may_fail_over`, an error that opens a stream is raised and not relayed.
        """
        transformer, tracker = self.transformer, self.transformer.tracker
        self.downstream.headers |= reply.headers
        self.downstream.progress = transformer.progress
        if not (reply.streamed and self._stream):
            self.content = transformer.whole(await reply.read_all())
            if observer and tracker.stored:
                await observer.on_stored_id()
            if self._stream:
                raise bad_reply("a whole reply where a stream was asked for")
            return
        shown = await self._send_events(reply, observer)
        if tracker.failed and not tracker.ended:
            shown += await self._after_error(reply)
        if transformer.failure:
            if shown:
                await self.downstream.send(shown)
            raise transformer.failure
        if may_fail_over and tracker.failed and not self.downstream.committed:
            self._raise_if_transient(shown)
        self._last_events = shown

    async def finish(self, reply: Reply) -> None:
        if self.content is not None:
            self.downstream.reply(self.content)
            return
        await self.downstream.send(self._last_events)
        await self.downstream.end_stream()
        # A connection can serve another call only if its body was read to the end.
        with suppress(TimeoutError, ProviderError):
            async with asyncio.timeout(_WAIT_FOR_CLOSE_S):
                await reply.read()

    async def _send_events(self, reply: Reply, observer: Observer | None) -> bytes:
        """Returns the events that end the stream, unsent."""
        transformer, tracker = self.transformer, self.transformer.tracker
        next_progress, told_of_id, told_of_commit = 0.0, False, False
        while True:
            data = await reply.read()
            shown = transformer.feed(data) if data else transformer.close()
            if transformer.begun and self.first_event_at is None:
                self.first_event_at = time.monotonic()
            is_due = transformer.begun and tracker.output_seen >= next_progress
            if observer and is_due and not transformer.over:
                next_progress = observer.on_progress()
            if observer and tracker.stored and not told_of_id:
                told_of_id = True
                await observer.on_stored_id()
            if transformer.over or not data:
                return shown
            if tracker.answer_finished and not self.downstream.gone:
                # Many clients hang up at the finish reason, a moment before the usage comes.
                self._delivered = True
                self.downstream.linger_s = max(self.downstream.linger_s, _WAIT_FOR_USAGE_S)
            if shown:
                await self.downstream.send(shown)
            if observer and not told_of_commit and transformer.begun:
                told_of_commit = self.downstream.committed or self.downstream.gone
                if told_of_commit:
                    observer.on_commit()

    def _raise_if_transient(self, shown: bytes) -> None:
        tracker = self.transformer.tracker
        errors = (
            data for event in EventSplitter().feed(shown) if b'"error"' in (data := data_of(event))
        )
        body = read_error_body([b"", *errors][-1])
        error = ProviderError(body.status, "provider_error", body.message)
        if error.falls_back and not (tracker.output_seen or tracker.pending):
            raise error

    async def _after_error(self, reply: Reply) -> bytes:
        """Some servers follow an error with usage or `[DONE]`, some close, and some just hang."""
        shown = b""
        with suppress(TimeoutError, ProviderError):
            async with asyncio.timeout(_WAIT_FOR_CLOSE_S):
                while not self.transformer.tracker.ended and (data := await reply.read()):
                    shown += self.transformer.feed(data)
        return shown
