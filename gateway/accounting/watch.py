"""Notices when a budget reaches a threshold.

It looks at levels, not at the call that crossed, so a crash or an outage only delays an alert.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime, tzinfo
from itertools import islice

from gateway.accounting.accountant import Accountant
from gateway.accounting.hold import Hold
from gateway.accounting.sums import Spend
from gateway.budgets.budget import Budget, Standing, in_force
from gateway.budgets.meter import Counter, Meter
from gateway.budgets.scope import ScopeIndex
from gateway.telemetry.alerts import Alert, Outbox

SWEEP_EVERY_S = 60
MAX_WATCHED = 50_000
_BATCH = 1_000


class Watch:
    def __init__(
        self,
        accountant: Accountant,
        outbox: Outbox,
        budgets: Callable[[], Sequence[Budget]],
        thresholds: Sequence[int],
        zone: tzinfo,
    ) -> None:
        self._accountant = accountant
        self._outbox = outbox
        self._budgets = budgets
        self._thresholds = thresholds
        self._zone = zone
        self._touched: dict[tuple[Budget, Counter], Hold | None] = {}
        self._refusing: set[tuple[Budget, Counter]] = set()
        self._raised: set[str] = set()
        self._swept: Sequence[Budget] = ()
        self._sweep_at = 0.0

    def spent(self, hold: Hold) -> None:
        if len(self._touched) < MAX_WATCHED:
            self._touched.update(dict.fromkeys(hold.counters.items(), hold))

    def refused(self, hold: Hold, standing: Standing, needed: int) -> None:
        """A hard budget stops just short of 100%, so its first refusal stands for that.

        Not so while most of it is left, since then it is the call that is too large, nor when
        what is in the way is a dead gateway's hold, which may yet be given back.
        """
        spent = standing.spent - standing.doubt
        left = standing.budget.amount - spent
        if left < needed and left <= spent and len(self._touched) < MAX_WATCHED:
            pair = standing.budget, hold.counters[standing.budget]
            self._touched.setdefault(pair, None)
            self._refusing.add(pair)

    def recovered(self, spends: Iterable[Spend]) -> None:
        """A gateway has ended, maybe before it had looked at what these rows did."""
        index = ScopeIndex(self._budgets())
        for spend in spends:
            for budget in in_force(index.matching(spend.facts)):
                counter = Meter.of(budget, self._zone).counter(spend.facts, spend.started_at)
                if counter and len(self._touched) < MAX_WATCHED:
                    self._touched.setdefault((budget, counter), None)

    async def look(self) -> None:
        self._sweep()
        touched = iter(list(self._touched.items()))
        while batch := dict(islice(touched, _BATCH)):
            # A level is final only once the store has had the call's settlement.
            final = {pair for pair, hold in batch.items() if not hold or hold.released.is_set()}
            refusing = self._refusing & batch.keys()
            levels = await self._accountant.read([counter for _, counter in batch])
            alerts = [
                alert
                for budget, counter in batch
                if counter in levels
                for alert in self._due(
                    budget, counter, levels[counter].spent, (budget, counter) in refusing
                )
            ]
            await self._outbox.raise_once(alerts)
            if len(self._raised) > MAX_WATCHED:
                self._raised.clear()  # The database remembers.
            self._raised.update(alert.id for alert in alerts)
            self._refusing -= refusing
            for pair in final - self._refusing:
                if pair[1] in levels and self._touched.get(pair) is batch[pair]:
                    del self._touched[pair]

    def _due(self, budget: Budget, counter: Counter, spent: int, refusing: bool) -> list[Alert]:
        standing = Standing(budget, counter.subject, counter.window, spent)
        alerts = [
            Alert(standing, percent)
            for percent in (self._thresholds if budget.thresholds is None else budget.thresholds)
            if (spent and 100 * spent >= percent * budget.amount) or (refusing and percent == 100)
        ]
        return [alert for alert in alerts if alert.id not in self._raised]

    def _sweep(self) -> None:
        """A budget can also reach a threshold by being set."""
        budgets = self._budgets()
        if budgets is self._swept and time.monotonic() < self._sweep_at:
            return
        self._swept, self._sweep_at = budgets, time.monotonic() + SWEEP_EVERY_S
        current, now = set(budgets), datetime.now(UTC)
        self._touched = {pair: hold for pair, hold in self._touched.items() if pair[0] in current}
        self._refusing &= self._touched.keys()
        for budget in budgets:
            if not budget.scope.each and (
                counter := Meter.of(budget, self._zone).counter(budget.scope.fixed, now)
            ):
                self._touched.setdefault((budget, counter), None)
