"""What the pipeline needs from any provider, hosted or local."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

from gateway.dialects.base import Dialect, Request
from gateway.errors import ProviderError

MAX_REPLY_BYTES = 256 * 2**20


@dataclass(frozen=True)
class Envelope:
    """What came with a request's body."""

    request_id: str
    headers: Mapping[str, str]
    query: Mapping[str, str]


@dataclass(frozen=True)
class ExactSize:
    input_tokens: int
    context_window: int


class Reply(ABC):
    """A successful reply in the caller's dialect."""

    streamed: bool
    headers: Mapping[str, str] = {}
    """Those that the client should see."""
    request_id: str | None = None

    @abstractmethod
    async def read(self) -> bytes:
        """The next bytes, or none at the end. Raises ProviderError."""

    @abstractmethod
    def close(self) -> None:
        """Let go of the reply. If it is unfinished, that cancels the call."""

    def redact(self, error: bytes) -> bytes:
        """An error from inside the reply, less anything that is the operator's secret."""
        return error

    async def read_all(self) -> bytes:
        parts, size = [], 0
        while part := await self.read():
            parts.append(part)
            if (size := size + len(part)) > MAX_REPLY_BYTES:
                raise bad_reply(f"a reply of more than {MAX_REPLY_BYTES // 2**20} MB")
        return b"".join(parts)


class Outbound(ABC):
    """One request, made ready for one model."""

    size: ExactSize | None = None
    """Known when the provider can count the prompt itself, for nothing."""

    @abstractmethod
    def set_cap(self, cap: int | None) -> list[str]:
        """Returns the fields of the request that will not arrive as they were sent."""

    @abstractmethod
    async def send(self) -> Reply:
        """Raises ProviderError, for an HTTP error too."""

    @abstractmethod
    async def count_tokens(self) -> bytes:
        """The reply to the same request as a count of its input."""


class Provider(ABC):
    finish_after_hangup = False

    @abstractmethod
    def speaks(self, dialect: Dialect) -> bool: ...

    @abstractmethod
    async def prepare(self, request: Request, model: str, envelope: Envelope) -> Outbound: ...

    @abstractmethod
    async def list_models(self) -> list[str]: ...

    @abstractmethod
    async def close(self) -> None: ...


def bad_reply(what: str) -> ProviderError:
    return ProviderError(502, "provider_bad_reply", f"The provider sent {what}.", may_bill=True)
