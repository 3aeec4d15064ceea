"""What the attempts of one call share, and the say that a lever has in them."""

from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from gateway.catalog.usage import Usage
from gateway.config.loader import Target
from gateway.dialects.base import UsageTracker
from gateway.ledger.row import LeverName, Row


class Ending(NamedTuple):
    row: Row
    target: Target
    tracker: UsageTracker


@dataclass(slots=True)
class Trail:
    attempts: int = 0
    rate_counted: bool = False
    """Whether the call has been counted as a request by the rate limits."""
    extra_nanos: int = 0
    """What levers have spent on attempts whose answers the client does not get."""
    last: Ending | None = None

    def set_aside(self) -> None:
        """The last attempt, if there was one, is not the call's answer."""
        if self.last:
            self.extra_nanos += self.last.row.cost_nanos or 0
        self.last = None


class Lever:
    """By default its attempts are a cost, which the call would not have had without it."""

    def __init__(self, name: LeverName) -> None:
        self.name = name

    async def review(self, reply: bytes) -> None:
        """It sees an unstreamed reply before the attempt's row is written."""

    def mark(self, row: Row, usage: Usage) -> Row:
        return replace(row, lever=self.name)
