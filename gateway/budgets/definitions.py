"""The budgets that are set, as the database keeps them."""

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncConnection

from gateway.budgets.budget import Budget, Unit
from gateway.database.tables import budgets
from gateway.periods import Period


async def set_budget(connection: AsyncConnection, budget: Budget) -> None:
    """A soft budget stands beside a hard one, so that adding a warning never lifts a ceiling."""
    await remove_budget(connection, budget)
    await connection.execute(budgets.insert().values(vars(budget)))


async def remove_budget(connection: AsyncConnection, budget: Budget) -> None:
    same = [column == getattr(budget, column.name) for column in budgets.primary_key]
    await connection.execute(budgets.delete().where(*same))


async def list_budgets(connection: AsyncConnection, team: str | None = None) -> list[Budget]:
    query = sa.select(budgets).order_by(*budgets.primary_key)
    rows = await connection.execute(query if team is None else query.where(budgets.c.team == team))
    return [Budget(r.team, Period(r.period), Unit(r.unit), r.hard, r.amount) for r in rows]
