"""Gives a team a cost centre, without touching a month that is closed."""

from datetime import date, tzinfo

from sqlalchemy.ext.asyncio import AsyncConnection

from gateway.access.cost_centres import Assignment, load_cost_centres, store_assignment
from gateway.access.teams import checked_name, find_team
from gateway.errors import OperatorError
from gateway.ledger.closing import closing_of, open_from
from gateway.periods import FIRST_DAY, Month, today


async def set_cost_centre(
    connection: AsyncConnection, team: str, code: str, since: date | None, zone: tzinfo
) -> Assignment:
    """Assigns a cost centre: by default from today, or a team's first for all open months."""
    team, code = await find_team(connection, team), checked_name(code, "A cost centre")
    closed_until = await open_from(connection)
    if since is None and (await load_cost_centres(connection)).history(team):
        since = today(zone)
    since = since or (closed_until.astimezone(zone).date() if closed_until else FIRST_DAY)
    if closing := await closing_of(connection, Month.of(since)):
        raise OperatorError(f"The ledger is closed through {closing.month}. Choose a later day.")
    await store_assignment(connection, assignment := Assignment(team, since, code))
    return assignment
