"""Spend and holds, counted in this process.

Every team is counted for every period, budget or none, so a budget that is set in the middle of a
month meets a counter that is already right.
"""

import asyncio
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime, tzinfo

from gateway.budgets.budget import Amount, Budget, Standing
from gateway.periods import Period, Window, window_at

_NOTHING = Amount()


@dataclass
class _Counter:
    window: Window
    spent: Amount = _NOTHING
    held: Amount = _NOTHING


@dataclass
class Hold:
    """It is settled into the periods in which it began, as its ledger row is."""

    team: str
    amount: Amount
    counters: list[_Counter]


class MemoryStore:
    def __init__(self, zone: tzinfo) -> None:
        self._zone = zone
        self._counters: dict[tuple[str, Period], _Counter] = {}
        self._settled: dict[str, asyncio.Event] = {}

    def restore(self, period: Period, window: Window, spent: Mapping[str, Amount]) -> None:
        """Start from what the ledger has for each team."""
        for team, amount in spent.items():
            self._counters[team, period] = _Counter(window, amount)

    def standings(self, budgets: Iterable[Budget], now: datetime) -> list[Standing]:
        standings = []
        for budget in budgets:
            counter = self._counter(budget.team, budget.period, now)
            spent, held = counter.spent.of(budget.unit), counter.held.of(budget.unit)
            standings.append(Standing(budget, counter.window, spent, held))
        return standings

    def reserve(
        self, team: str, amount: Amount, budgets: Iterable[Budget], now: datetime
    ) -> Hold | Standing:
        """Hold `amount` on all hard budgets, or on none and return one that lacks the room."""
        for standing in self.standings(budgets, now):
            if standing.budget.hard and amount.of(standing.budget.unit) > standing.free:
                return standing
        counters = [self._counter(team, period, now) for period in Period]
        for counter in counters:
            counter.held = counter.held.plus(amount)
        return Hold(team, amount, counters)

    def settle(self, hold: Hold, spent: Amount) -> None:
        """End a hold. `spent` counts in full, even past the hold. A second call does nothing."""
        while hold.counters:
            counter = hold.counters.pop()
            counter.held = counter.held.plus(hold.amount, -1)
            counter.spent = counter.spent.plus(spent)
        if waiting := self._settled.pop(hold.team, None):
            waiting.set()

    async def next_settlement(self, team: str) -> None:
        await self._settled.setdefault(team, asyncio.Event()).wait()

    def _counter(self, team: str, period: Period, now: datetime) -> _Counter:
        counter = self._counters.get((team, period))
        if counter is None or now >= counter.window.end:
            counter = self._counters[team, period] = _Counter(window_at(now, period, self._zone))
        return counter
