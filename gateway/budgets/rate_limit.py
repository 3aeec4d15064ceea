"""A limit on how fast a team or a key may call."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from gateway.budgets.scope import Scope

MAX_RATE = 10**9
"""This limit keeps a bucket's arithmetic exact in a Lua number."""


class Rate(StrEnum):
    REQUESTS = "requests"
    TOKENS = "tokens"
    IN_FLIGHT = "in_flight"


@dataclass(frozen=True)
class RateLimit:
    scope: Scope
    rate: Rate
    amount: int

    @property
    def key(self) -> str:
        return f"rate:{self.rate}:{self.scope.key_id}:{self.scope.team}"

    def __str__(self) -> str:
        what = "calls in flight" if self.rate is Rate.IN_FLIGHT else f"{self.rate} a minute"
        return f"limit of {self.amount:,} {what} for {self.scope}"


def one_request(limits: Iterable[RateLimit]) -> dict[RateLimit, int]:
    """Returns what a request with no tokens, and no place in flight, takes from the limits."""
    return {limit: 1 for limit in limits if limit.rate is Rate.REQUESTS}


class RateLimitStatus(NamedTuple):
    """Where a rate limit stands. What is `used` of a minute's worth drains away evenly."""

    limit: RateLimit
    used: float
    wanted: int = 0

    @property
    def remaining(self) -> int:
        return max(0, math.floor(self.limit.amount - self.used))

    @property
    def reset_s(self) -> float:
        return 60 * self.used / self.limit.amount

    @property
    def wait_s(self) -> float:
        """The time until `wanted` fits. A call larger than the limit fits when none is used."""
        excess = self.used + min(self.wanted, self.limit.amount) - self.limit.amount
        if self.limit.rate is Rate.IN_FLIGHT:
            return float(excess > 0)
        return max(0.0, 60 * excess / self.limit.amount)
