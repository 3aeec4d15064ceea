"""How each run ended, as its team reports it."""

from datetime import UTC, datetime

from sqlalchemy.ext.asyncio import AsyncConnection

from gateway.storage.database import upsert
from gateway.storage.tables import run_outcomes

RESOLVED = "resolved"


async def set_outcome(connection: AsyncConnection, team: str, run: str, outcome: str) -> None:
    """The last word stands: a ticket may be reopened."""
    said = {"outcome": outcome, "posted_at": datetime.now(UTC)}
    insert = upsert(connection, run_outcomes).values(team=team, run=run, **said)
    await connection.execute(
        insert.on_conflict_do_update(index_elements=["team", "run"], set_=said)
    )
