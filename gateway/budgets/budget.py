"""A budget, and the amounts that count against it."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from gateway.money import usd
from gateway.periods import Period, Window


class Unit(StrEnum):
    USD = "usd"
    TOKENS = "tokens"

    def show(self, amount: int) -> str:
        return f"${usd(amount)}" if self is Unit.USD else f"{amount:,} tokens"


class Amount(NamedTuple):
    nanos: int = 0
    tokens: int = 0

    def of(self, unit: Unit) -> int:
        return self.nanos if unit is Unit.USD else self.tokens

    def plus(self, other: "Amount", times: int = 1) -> "Amount":
        return Amount(self.nanos + times * other.nanos, self.tokens + times * other.tokens)


@dataclass(frozen=True)
class Budget:
    team: str
    period: Period
    unit: Unit
    hard: bool
    amount: int
    """In nano-dollars or in tokens."""

    def __str__(self) -> str:
        span = "in total" if self.period is Period.TOTAL else f"a {self.period}"
        kind = "hard" if self.hard else "soft"
        return f"{kind} budget of {self.unit.show(self.amount)} {span} for team {self.team!r}"


class Standing(NamedTuple):
    """Where a budget stands in its current period, in its own unit."""

    budget: Budget
    window: Window
    spent: int
    held: int = 0

    @property
    def left(self) -> int:
        """What is not yet spent. Some of it may be held."""
        return max(0, self.budget.amount - self.spent)

    @property
    def free(self) -> int:
        return max(0, self.left - self.held)
