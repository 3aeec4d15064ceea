"""Where budgets stand by the ledger, for people to read. It needs no store."""

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, tzinfo

from sqlalchemy.ext.asyncio import AsyncConnection

from gateway.accounting.sums import ledger_sums
from gateway.budgets.budget import Budget, Standing
from gateway.budgets.meter import Counter, Meter
from gateway.budgets.scope import Scope


async def ledger_standings(
    connection: AsyncConnection,
    budgets: Iterable[Budget],
    zone: tzinfo,
    only: Mapping[str, str] | None = None,
) -> list[Standing]:
    """A budget for each user or run is shown for the one that has spent most of it.

    `only` narrows that choice to a team, a user or a run.
    """
    now, standings = datetime.now(UTC), []
    sums: dict[Meter, Mapping[Counter, int]] = {}
    for budget in budgets:
        meter, scope = Meter.of(budget, zone), budget.scope
        narrowed = {name: value for name, value in (only or {}).items() if name in meter.dimensions}
        if meter not in sums:
            sums[meter] = await ledger_sums(connection, meter, now, narrowed)
        if scope.each:
            subjects = [
                (spent, facts)
                for counter, spent in sums[meter].items()
                if scope.fixed.items() <= (facts := counter.facts).items()
            ]
            spent, facts = max(subjects, key=lambda s: s[0], default=(0, scope.fixed | narrowed))
        else:
            facts = scope.fixed
            spent = sums[meter].get(Counter(meter, meter.window(now), tuple(facts.values())), 0)
        standings.append(Standing(budget, Scope(**facts), meter.window(now), spent))
    return standings
