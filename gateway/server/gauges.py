"""How a gateway's parts stand right now, for /readyz and for its metrics."""

import heapq
from collections.abc import Iterator
from datetime import UTC, datetime

from gateway.budgets.budget import Budget, share_used
from gateway.budgets.meter import Meter
from gateway.errors import StoreUnavailable
from gateway.providers.local.provider import LocalProvider
from gateway.proxy.services import Services
from gateway.server.reloading import Reloader
from gateway.telemetry import conventions as names
from gateway.telemetry.metrics import Sample

MAX_BUDGETS = 200
_READ_AT_ONCE = 500


def parts_of(reloader: Reloader) -> dict[str, str]:
    """Each is `ok`, or says what is the matter."""
    services, accounting = reloader.services, reloader.services.accounting
    database_failing = accounting.database_failing or services.directory.task.failing
    return {
        "journal": "failing" if accounting.journal.failing else "ok",
        "database": "failing" if database_failing else "ok",
        "counters": accounting.counters,
        "config": "stale" if reloader.stale else "ok",
    }


def process_gauges(reloader: Reloader) -> Iterator[Sample]:
    services, flusher = reloader.services, reloader.services.accounting.flusher
    yield Sample(names.IN_FLIGHT.name, {}, len(services.calls))
    yield Sample(names.JOURNAL_LAG.name, {}, flusher.lag_s)
    yield Sample(names.UNSTORED.name, {}, flusher.unstored)
    for part, state in parts_of(reloader).items():
        yield Sample(names.FAILING.name, {"part": part}, int(state != "ok"))
    status = reloader.price_status
    yield Sample(names.PRICES_FAILING.name, {}, int(bool(status and status.failure)))
    if status and status.version_in_use and status.fetched_at:
        age_s = (datetime.now(UTC) - status.fetched_at).total_seconds()
        yield Sample(names.PRICES_AGE.name, {}, age_s)
    yield from _breakers(services)
    for name, provider in services.providers.items():
        if isinstance(provider, LocalProvider) and (load := provider.load):
            for instrument, counts in (names.KV_PAGES, load.pages), (names.ANSWERS, load.answers):
                for state, count in counts.items():
                    yield Sample(instrument.name, {"provider": name, "state": state}, count)


async def budget_gauges(services: Services) -> list[Sample]:
    """The fullest. Those of users and runs are left out, and all while the store is down."""
    now, zone, enforcer = datetime.now(UTC), services.config.timezone, services.accounting.enforcer
    counters = [
        (budget, counter)
        for budget in services.directory.budgets.all
        if {"user", "run"}.isdisjoint(budget.scope.dimensions)
        and (counter := Meter.of(budget, zone).counter(budget.scope.fixed, now))
    ]
    shares: dict[Budget, float] = {}
    for start in range(0, 0 if services.accounting.store_down else len(counters), _READ_AT_ONCE):
        batch = counters[start : start + _READ_AT_ONCE]
        try:
            levels = await enforcer.read([counter for _, counter in batch])
        except StoreUnavailable:
            return []
        for budget, counter in batch:
            if (level := levels.get(counter)) is not None:
                shares[budget] = share_used([(budget, level.spent + level.doubt)])
    fullest = heapq.nlargest(MAX_BUDGETS, shares, shares.__getitem__)
    return [Sample(names.BUDGET_USED.name, _labels(each), shares[each]) for each in fullest]


def _labels(budget: Budget) -> dict[str, str]:
    whose = {"team": budget.scope.team, "scope": str(budget.scope)}
    kind = "hard" if budget.hard else "soft"
    return whose | {"period": str(budget.period), "unit": str(budget.unit), "kind": kind}


def _breakers(services: Services) -> Iterator[Sample]:
    """Of the deployments that an alias has a choice of, since only those have one."""
    with_a_choice = {
        target
        for name, route in services.config.aliases.items()
        if route.fallback or len(route.deployments) > 1
        for each in (name, *route.fallback)
        for target in services.router.deployments(each)
    }
    for target in with_a_choice:
        labels = {"provider": target.provider, names.MODEL: target.model}
        yield Sample(names.BREAKER_OPEN.name, labels, int(services.health[target].is_open))
