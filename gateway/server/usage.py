"""GET /v1/usage: a team's own spend this month, its budgets and its rate limits."""

import asyncio
from collections import defaultdict
from contextlib import suppress
from datetime import UTC, datetime

import msgspec
from aiohttp import web

from gateway.access.roles import Role
from gateway.budgets.budget import Budget, BudgetStatus, in_force
from gateway.budgets.meter import BudgetCounter, Meter
from gateway.budgets.statuses import ledger_statuses
from gateway.budgets.stores.base import Level
from gateway.errors import StoreUnavailable, invalid_request, ledger_unavailable
from gateway.periods import Period, window_at
from gateway.proxy.downstream import Downstream
from gateway.proxy.services import Services
from gateway.reports.formats import as_json
from gateway.reports.spend import parse_groupings, report
from gateway.storage.database import DatabaseUnavailable
from gateway.text import as_label

TIMEOUT_S = 10


async def show_usage(services: Services, http: web.Request, downstream: Downstream) -> None:
    """`by` groups the spend. `user` and `run` narrow the spend and the budgets to one of them."""
    key = await services.directory.authenticate(http.headers, (Role.MEMBER, Role.VIEWER))
    only = {"team": key.team or ""}
    only |= {name: as_label(http.query[name]) for name in ("user", "run") if http.query.get(name)}
    try:
        by = parse_groupings(http.query.get("by", "model"))
    except ValueError as error:
        raise invalid_request(str(error), "by") from None

    zone, directory = services.config.timezone, services.directory
    month = window_at(datetime.now(UTC), Period.MONTH, zone)
    budgets = [budget for budget in directory.budgets.all if _concerns(budget, only)]
    try:
        async with (
            asyncio.timeout(TIMEOUT_S),
            services.usage_readers,
            services.database.read() as connection,
        ):
            spend = await report(connection, by, month, zone, only)
            statuses = await ledger_statuses(
                connection, in_force(budgets) if len(only) > 1 else budgets, zone, only
            )
    except (DatabaseUnavailable, TimeoutError):
        message = "The ledger cannot be read just now. Calls to models are not affected."
        raise ledger_unavailable(message) from None
    usage = {
        "team": key.team,
        "from": month.start,
        "until": month.end,
        "spend": as_json(spend),
        "budgets": await _as_enforced(services, statuses),
        "rate_limits": [
            {"scope": limit.scope.fixed, "rate": limit.rate, "limit": limit.amount}
            for limit in directory.limits.all
            if limit.scope.team == key.team
        ],
    }
    downstream.reply(msgspec.json.encode(usage))


async def _as_enforced(services: Services, statuses: list[BudgetStatus]) -> list[dict[str, object]]:
    """The counters know what is held, and what a dead gateway's calls have left in doubt."""
    now, zone = datetime.now(UTC), services.config.timezone
    counters = [
        Meter.of(each.budget, zone).counter(defaultdict(str, each.subject.fixed), now)
        for each in statuses
    ]
    levels: dict[BudgetCounter, Level] = {}
    if not services.accounting.store_down:
        with suppress(StoreUnavailable):
            levels = await services.accounting.enforcer.read([each for each in counters if each])
    shown = []
    for status, counter in zip(statuses, counters, strict=True):
        held = None
        if counter and (level := levels.get(counter)) is not None:
            more = max(0, level.spent + level.doubt - status.spent)
            doubt = status.doubt + min(more, level.doubt)
            status = status._replace(spent=status.spent + more, doubt=doubt)
            held = counter.meter.unit.for_json(level.held)
        shown.append(status.for_json() | {"held": held})
    return shown


def _concerns(budget: Budget, only: dict[str, str]) -> bool:
    fixed = budget.scope.fixed
    return not budget.is_shared and all(fixed.get(n, value) == value for n, value in only.items())
