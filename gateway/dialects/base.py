"""What every dialect provides: reading a request, metering a reply, and wording an error."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from gateway.catalog.media import FileSize
from gateway.catalog.prompt import Prompt, RequestFeatures
from gateway.catalog.usage import Usage
from gateway.config.vendors import Vendor
from gateway.dialects.body import Body
from gateway.dialects.neutral.conversation import Conversation
from gateway.dialects.neutral.writer import ReplyMetadata, Writer
from gateway.dialects.references import Reference, references_in
from gateway.dialects.sse import write_event
from gateway.errors import CallError, Work
from gateway.text import is_label

_T = TypeVar("_T")

MAX_IDS = 10_000
"""In one request, and in one reply."""


@dataclass(frozen=True)
class Previous:
    """The stored reply that a request continues."""

    id: str
    elsewhere: CallError
    """The error for a model whose provider does not store it."""
    alone: bool = True
    """The request refers to nothing else that is stored."""


class Request(msgspec.Struct, frozen=True):
    """The parts of a request that the gateway decides on. `body` still has all of it."""

    dialect: "Dialect"
    body: Body
    model: str
    features: RequestFeatures
    stream: bool = False
    stream_usage: bool = True
    """Whether the client expects to see usage in a stream."""
    cap: int | None = None
    cap_field: str | None = None
    least_cap: int = 0
    """The provider refuses any cap below this."""
    answers: int = 1
    """Each answer may use the whole cap. An embedding has none."""
    thinking_budget: int = 0
    reasoning: bool = False
    effort: str = ""
    tools: bool = False
    user: str = ""
    may_outgrow_window: bool = False
    """It asks the provider to shorten its history, or for a longer window than the usual one."""
    previous: Previous | None = None
    background: bool = False
    """The provider goes on with it after the connection has closed."""

    def edited(self, changes: Mapping[str, object], headers: Mapping[str, str]) -> "Request":
        request = self.dialect.read(Body(self.body.rewrite(changes)), headers)
        return request.after(self.features.stored_tokens).with_files(self.features.files)

    def with_files(self, files: Mapping[str, FileSize]) -> "Request":
        return replace(self, features=replace(self.features, files=files)) if files else self

    def after(self, tokens: int | None) -> "Request":
        """With the size of the reply that it continues, if that is all that it hides."""
        if self.previous is None or not self.previous.alone:
            return self
        return replace(self, features=replace(self.features, stored_tokens=tokens))


class Outgoing(msgspec.Struct, frozen=True):
    """A request as it goes to a provider of the same dialect."""

    fields: dict[str, object]
    """Those to set, or to remove where the value is None."""
    changed: list[str] = []


@dataclass
class StreamProgress:
    """How far a stream has come, for a dialect whose events must say so."""

    reply_id: str = ""
    events: int = 0


class UsageTracker(ABC):
    """Watches one reply go by. A reply that it cannot read leaves `usage` at None."""

    def __init__(self) -> None:
        self.usage: Usage | None = None
        self.final = False
        """Whether `usage` is the provider's last word."""
        self.ended = False
        """The stream's closing event, or an error, has come."""
        self.failed = False
        self.hit_cap = False
        self.reply_id = ""
        self.stored = False
        """The provider keeps the reply under `reply_id`."""
        self.made: dict[str, str] = {}
        """The kinds, by id, of the other objects that the provider made for this reply."""
        self.pending = False
        """The provider is still at work on it, and will be whatever becomes of this connection."""
        self.cancelled = False
        self.thinks = False
        """The model is at work, whether or not any output shows."""
        self.tier: str | None = None
        """The service tier that the reply names, which may come before its usage."""
        self._pieces = 0
        self._characters = 0

    @abstractmethod
    def read_reply(self, content: bytes) -> bool:
        """Read an unstreamed reply. False if it is no reply of this dialect."""

    def read_event(self, data: bytes) -> bool:
        """Read one event's data. False if the client should not see the event."""
        return True

    @property
    def answer_finished(self) -> bool:
        """Whether nothing but usage and a closing event is still to come."""
        return self.final

    @property
    def whole(self) -> bool:
        """Whether a stream that stops here has said all that it had to."""
        return self.ended

    @property
    def output_seen(self) -> int:
        """An estimate of the output so far. Each piece of a stream is at least one token."""
        return max(self._pieces, -(-self._characters // 4))

    @property
    def work(self) -> Work:
        """How far the provider had come when it reported an error."""
        return Work.STOPPED if self.output_seen or self.thinks else Work.NOT_BEGUN

    def _saw_made(self, kind: str, made_id: object) -> None:
        if isinstance(made_id, str) and made_id and is_label(made_id) and len(self.made) < MAX_IDS:
            self.made[made_id] = kind

    def _saw_output(self, characters: int) -> None:
        self._pieces += characters > 0
        self._characters += characters


def tolerant(decoder: "msgspec.json.Decoder[_T]", data: bytes | msgspec.Raw) -> _T | None:
    """A provider's odd reply is still relayed, so failing to read it is no error."""
    try:
        return decoder.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


class Dialect(ABC):
    api: str
    """Its name in the ledger."""
    path: str
    """What its SDK adds to the base URL."""
    keep_alive = b": keep-alive\n\n"
    overflow_lead = ""
    """The words by which its clients know that a prompt was too long, if not by the code."""
    passed_up: tuple[str, ...] = ()
    """How the names begin of the headers that a provider of this dialect gets from the client."""
    id_places: Mapping[str, str] = {}
    """See `references_in`."""

    @abstractmethod
    def read(self, body: Body, headers: Mapping[str, str]) -> Request: ...

    @abstractmethod
    def prompt(self, body: Body) -> Prompt: ...

    def references(self, body: Body, headers: Mapping[str, str]) -> Iterator[Reference]:
        """The stored objects that a request names."""
        return references_in(body, self.id_places)

    def pass_through(
        self, request: Request, model: str, cap: int | None, vendor: Vendor
    ) -> Outgoing:
        return Outgoing({"model": model})

    def limits(self, request: Request, limited: RequestFeatures) -> Outgoing:
        """The fields that hold the request's tools and other models to what `limited` has."""
        return Outgoing({})

    @abstractmethod
    def tracker(self, request: Request) -> UsageTracker: ...

    @abstractmethod
    def error_body(self, error: CallError, request_id: str) -> object: ...

    def error_event(self, error: CallError, request_id: str, progress: StreamProgress) -> bytes:
        return write_event(self.error_body(error, request_id))

    @abstractmethod
    def rate_headers(
        self, kind: str, limit: int, remaining: int, now: datetime, reset_s: float
    ) -> dict[str, str]:
        """`kind` is `requests` or `tokens`, and `reset_s` is when the whole limit is back."""

    @abstractmethod
    def overflow(self, tokens: int, window: int) -> CallError:
        """Worded as the vendor words it, because clients match on that to shorten a history."""


class ConversationDialect(Dialect):
    """A dialect that can be carried through the neutral form."""

    @abstractmethod
    def conversation(self, request: Request) -> Conversation:
        """Raises a CallError that names any part whose loss would change the meaning."""

    @abstractmethod
    def writer(self, request: Request, reply_metadata: ReplyMetadata) -> Writer: ...
