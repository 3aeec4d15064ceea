"""Response transformers, which relay a reply to the client unchanged or translated."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

import msgspec

from gateway.catalog.usage import Tokens
from gateway.dialects.base import StreamProgress, UsageTracker
from gateway.dialects.neutral import events
from gateway.dialects.neutral.writer import Writer
from gateway.dialects.sse import EventSplitter, Splitter
from gateway.dialects.wire import Reader
from gateway.errors import ProviderError, Work, bad_reply

MAX_EVENT_BYTES = 32 * 2**20


class ResponseTransformer(ABC):
    """Transforms one reply. Usage is read from the provider's bytes, before any translation."""

    def __init__(self, tracker: UsageTracker, splitter: Splitter) -> None:
        self.tracker = tracker
        self.progress = StreamProgress()
        self.begun = False
        self.failure: ProviderError | None = None
        """An error that the client has yet to be told of."""
        self._splitter = splitter

    @property
    def changed(self) -> list[str]:
        """The parts of the reply that were dropped."""
        return []

    @property
    def over(self) -> bool:
        return self.tracker.ended or self.tracker.failed or self.failure is not None

    def whole(self, content: bytes) -> bytes:
        if not self.tracker.read_reply(content):
            raise bad_reply("a reply that is not the JSON of this API")
        return self._whole(content)

    def feed(self, data: bytes) -> bytes:
        """What the client gets for these bytes of a stream: whole events, or nothing."""
        if frames := self._splitter.feed(data):
            return b"".join(map(self._frame, frames))
        if self._splitter.pending_bytes > MAX_EVENT_BYTES:
            raise bad_reply(f"an event of more than {MAX_EVENT_BYTES // 2**20} MB")
        return b""

    def close(self) -> bytes:
        """Ends the stream. A last event may lack its blank line, but a partial one is dropped."""
        shown = self._last(self._splitter.rest())
        if not (self.tracker.whole or self.tracker.failed):
            message = "The provider's stream ended before its answer did."
            self.failure = ProviderError(502, "provider_disconnected", message, work=Work.MAY_GO_ON)
        return shown

    @abstractmethod
    def _whole(self, content: bytes) -> bytes: ...

    @abstractmethod
    def _frame(self, frame: bytes) -> bytes: ...

    @abstractmethod
    def _last(self, rest: bytes) -> bytes: ...


class PassThrough(ResponseTransformer):
    def __init__(self, tracker: UsageTracker, redact: Callable[[bytes], bytes] = bytes) -> None:
        super().__init__(tracker, EventSplitter())
        self._redact = redact

    def _whole(self, content: bytes) -> bytes:
        return self._redact(content) if self.tracker.failed else content

    def _frame(self, frame: bytes) -> bytes:
        if data := self._splitter.data(frame):
            self.begun = True
            if not self.tracker.read_event(data):
                return b""
            self.progress.reply_id = self.tracker.reply_id
            self.progress.events += 1
        return self._redact(frame) if self.tracker.failed else frame

    def _last(self, rest: bytes) -> bytes:
        shown = self._frame(rest)
        if not self.over:
            return b""
        return shown if rest.endswith(b"\r\r") else shown + b"\n\n"


class Translation(ResponseTransformer):
    def __init__(
        self,
        tracker: UsageTracker,
        splitter: Splitter,
        reader: Reader,
        writer: Writer,
        *,
        shows_reasoning: bool,
        likely_input: int,
        explain: Callable[[bytes], ProviderError],
    ) -> None:
        """`explain` turns an error that the provider sent inside its reply into a ProviderError."""
        super().__init__(tracker, splitter)
        self._reader = reader
        self._writer = writer
        self._sequencer = events.Sequencer()
        self._filter = None if shows_reasoning else events.ReasoningFilter()
        self._likely_input = likely_input
        self._explain = explain
        self._finished = False

    @property
    def changed(self) -> list[str]:
        return [f"reply.{name[:40]}" for name in dict.fromkeys(self._reader.skipped)]

    def _whole(self, content: bytes) -> bytes:
        self._translate(self._reader.whole, content)
        if self.failure:
            raise self.failure
        self._finish()
        return self._writer.whole()

    def _frame(self, frame: bytes) -> bytes:
        if self._finished or not (data := self._splitter.data(frame)):
            return b""
        self.tracker.read_event(data)
        if self.failure:  # Usage may follow an error.
            return b""
        shown = self._translate(self._reader.event, data)
        return shown + self._finish() if self.tracker.ended and not self.failure else shown

    def _last(self, rest: bytes) -> bytes:
        if rest.lstrip().startswith(b"{"):  # Google ends a failed stream with bare JSON.
            rest = b"data: " + b" ".join(rest.splitlines())
        shown = self._frame(rest)
        if not self.tracker.whole:
            return b""
        return shown if self._finished or self.failure else shown + self._finish()

    def _translate(self, read: Callable[[bytes], Iterable[events.Piece]], data: bytes) -> bytes:
        if self.tracker.failed:
            self.failure = self._explain(data)
            self.failure.work = self.tracker.work
            return b""
        try:
            pieces = list(read(data))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            self.failure = bad_reply("an answer that is broken or cannot be read")
            return b""
        opening = [] if self.begun else [events.Started()]
        self.begun = True
        return self._write([*opening, *self._in_order(pieces)])

    def _finish(self) -> bytes:
        self._finished = True
        tracker, reader = self.tracker, self._reader
        tokens = tracker.usage.total if tracker.usage else Tokens(input=self._likely_input)
        if not tracker.final:
            tokens = msgspec.structs.replace(tokens, output=max(tokens.output, tracker.output_seen))
        end = events.Finished(reader.reason, tokens, reader.stop_sequence)
        return self._write([*self._in_order(reader.end()), *self._sequencer.flush(), end])

    def _in_order(self, pieces: Iterable[events.Piece]) -> list[events.Piece]:
        if self._filter:
            pieces = [shown for piece in pieces for shown in self._filter.feed(piece)]
        return [ready for piece in pieces for ready in self._sequencer.feed(piece)]

    def _write(self, happened: Iterable[events.Event]) -> bytes:
        written = b"".join(map(self._writer.write, happened))
        self.progress.events += written.count(b"\n\n")
        return written
