"""Holds a batch's worst case against its budgets, from its check until the database has it."""

from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager
from datetime import datetime

from gateway.budgets.budget import Amount
from gateway.budgets.enforcer import HoldRequest
from gateway.budgets.hold import Hold
from gateway.budgets.meter import BudgetCounter
from gateway.budgets.rate_limit import one_request
from gateway.budgets.scope import Attribution, attribution_in
from gateway.dialects.base import Dialect
from gateway.proxy import refusals
from gateway.proxy.reserve import SHORT_WAIT_S, Admission, FixedDemand


class WorstCases:
    """Sums of the lines' worst cases. Lines that budgets cannot tell apart share a sum."""

    def __init__(self) -> None:
        self._amounts: dict[tuple[str, ...], Amount] = {}

    def add(self, attribution: Attribution, amount: Amount) -> None:
        key = tuple(attribution.values())
        self._amounts[key] = _sum(self._amounts.get(key, Amount()), amount)

    def __iter__(self) -> Iterator[tuple[Attribution, Amount]]:
        return ((attribution_in(*values), amount) for values, amount in self._amounts.items())


@asynccontextmanager
async def held(
    admission: Admission, worst: WorstCases, at: datetime, dialect: Dialect
) -> AsyncIterator[None]:
    """Holds all of it or none, with one hold for each set of counters."""
    requests: dict[frozenset[BudgetCounter], HoldRequest] = {}
    totals: Counter[BudgetCounter] = Counter()
    for attribution, amount in worst:
        hard = [budget for budget in admission.directory.budgets_for(attribution) if budget.hard]
        # To a rate limit the batch is one request.
        limits = [] if requests else admission.directory.limits_for(attribution)
        request = HoldRequest(attribution, hard, Amount(), one_request(limits), at)
        counters = frozenset(admission.enforcer.counters(request, at).values())
        totals.update({counter: amount.of(counter.meter.unit) for counter in counters})
        request = requests.get(counters, request)
        requests[counters] = request._replace(amount=_sum(request.amount, amount))

    def check(refused: Hold) -> None:
        for status in refused.hard:
            if status.left < (needed := totals[refused.counters[status.budget]]):
                raise refusals.batch_too_expensive(refused, status, needed)

    with ExitStack() as holds:
        for request in requests.values():
            # It waits only briefly, since it may already hold what the calls before it wait for.
            hold = await admission.hold(FixedDemand(request, check), dialect, SHORT_WAIT_S)
            holds.callback(admission.enforcer.release, hold)
        yield


def _sum(one: Amount, other: Amount) -> Amount:
    return Amount(*(a + b for a, b in zip(one, other, strict=True)))
