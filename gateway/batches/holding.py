"""Holds a batch's worst case against its budgets, from its check until the database has it."""

from collections import Counter
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager
from datetime import datetime

from gateway.budgets.budget import Amount
from gateway.budgets.enforcer import HoldRequest
from gateway.budgets.hold import Hold
from gateway.budgets.meter import BudgetCounter, Meter
from gateway.budgets.rate_limit import one_request
from gateway.budgets.scope import Attribution, attribution_in
from gateway.dialects.base import Dialect
from gateway.proxy import refusals
from gateway.proxy.services import Services
from gateway.proxy.waiting import SHORT_WAIT_S, Waiter


class Worst:
    """Sums of the lines' worst cases. Lines that budgets cannot tell apart share one."""

    def __init__(self) -> None:
        self._amounts: dict[tuple[str, ...], Amount] = {}

    def add(self, attribution: Attribution, amount: Amount) -> None:
        key = tuple(attribution.values())
        self._amounts[key] = _sum(self._amounts.get(key, Amount()), amount)

    def __iter__(self) -> Iterator[tuple[Attribution, Amount]]:
        return ((attribution_in(*values), amount) for values, amount in self._amounts.items())


@asynccontextmanager
async def held(
    services: Services, worst: Worst, at: datetime, dialect: Dialect
) -> AsyncIterator[None]:
    """All of it or none. To a rate limit the batch is one request."""
    asks, totals = _asks(services, worst, at)
    holds: list[Hold] = []
    try:
        for ask in asks:
            holds.append(await _reserve(services, ask, at, totals, dialect))
        yield
    finally:
        for hold in holds:
            services.accounting.enforcer.let_go(hold)


def _asks(
    services: Services, worst: Iterable[tuple[Attribution, Amount]], at: datetime
) -> tuple[list[HoldRequest], Counter[BudgetCounter]]:
    """One for each set of counters, and what each counter is asked for in all."""
    asks: dict[frozenset[BudgetCounter], HoldRequest] = {}
    totals: Counter[BudgetCounter] = Counter()
    directory, zone = services.directory, services.config.timezone
    for attribution, amount in worst:
        hard = [budget for budget in directory.budgets_for(attribution) if budget.hard]
        counters = frozenset(c for b in hard if (c := Meter.of(b, zone).counter(attribution, at)))
        totals.update({counter: amount.of(counter.meter.unit) for counter in counters})
        limits = [] if asks else directory.limits_for(attribution)
        ask = asks.get(counters) or HoldRequest(attribution, hard, Amount(), one_request(limits))
        asks[counters] = ask._replace(amount=_sum(ask.amount, amount))
    return list(asks.values()), totals


async def _reserve(
    services: Services,
    ask: HoldRequest,
    at: datetime,
    totals: Counter[BudgetCounter],
    dialect: Dialect,
) -> Hold:
    """It waits only briefly, since it may already hold what the calls before it wait for."""
    with Waiter(services, dialect, SHORT_WAIT_S) as waiter:
        while True:
            granted, hold = await waiter.ask(ask, at)
            if granted:
                return hold
            for status in hold.statuses:
                if status.left < (needed := totals[hold.counters[status.budget]]):
                    raise refusals.batch_too_expensive(hold, status, needed)
            await waiter.wait(hold, ask.amount)


def _sum(one: Amount, other: Amount) -> Amount:
    return Amount(*(a + b for a, b in zip(one, other, strict=True)))
