"""The facts about a call that telemetry gets besides its rows. It imports no OpenTelemetry."""

import time
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from opentelemetry.trace import Span


@dataclass(slots=True)
class RequestInfo:
    request_id: str
    method: str
    route: str
    """The route's pattern, with no part that the caller chose."""
    headers: Mapping[str, str]
    at_ns: int = field(default_factory=time.time_ns)
    span: "Span | None" = None


current_request: ContextVar[RequestInfo | None] = ContextVar("current_arrival", default=None)


class UpstreamInfo(NamedTuple):
    """The provider that an attempt went to, and the model and id in its reply."""

    system: str
    address: str = ""
    """The provider's host, or empty if the attempt did not leave this gateway."""
    model: str = ""
    reply_id: str = ""
