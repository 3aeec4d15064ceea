"""What telemetry is told of a call, besides its rows. Loading this loads no OpenTelemetry."""

import time
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from opentelemetry.trace import Span


@dataclass(slots=True)
class Arrival:
    request_id: str
    method: str
    route: str
    """Its pattern, with no part that the caller chose."""
    headers: Mapping[str, str]
    at_ns: int = field(default_factory=time.time_ns)
    span: "Span | None" = None


current_arrival: ContextVar[Arrival | None] = ContextVar("current_arrival", default=None)


class Answered(NamedTuple):
    """Who was asked, and what its reply said of itself."""

    system: str
    address: str = ""
    """Empty if the attempt did not leave this gateway."""
    model: str = ""
    reply_id: str = ""
