"""Stores rows in the database. Storing one twice is harmless, so any step can be repeated."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec
from sqlalchemy.ext.asyncio import AsyncConnection

from gateway.database.connection import upsert
from gateway.database.tables import gateways, ledger_rows
from gateway.ledger.closing import CLOSES_AFTER, open_from
from gateway.ledger.rollups import add_to_rollups
from gateway.ledger.row import Row


async def store_rows(connection: AsyncConnection, rows: Sequence[Row]) -> int:
    """Insert one gateway's rows, in order, with their rollups. Returns how many were new."""
    if not rows:
        return 0
    by_id, last, recorded = {row.id: row for row in rows}, rows[-1], datetime.now(UTC)
    may_be_late = min(row.started_at for row in rows) < recorded - CLOSES_AFTER / 2
    opens = await open_from(connection) if may_be_late else None
    values = [stored_form(row, recorded, opens) for row in by_id.values()]
    insert = upsert(connection, ledger_rows).on_conflict_do_nothing()
    new_ids = (await connection.scalars(insert.returning(ledger_rows.c.id), values)).all()
    await add_to_rollups(connection, (by_id[row_id] for row_id in new_ids), opens)
    behind = gateways.c.id == last.gateway_id, gateways.c.stored_sequence < last.sequence
    await connection.execute(gateways.update().where(*behind).values(stored_sequence=last.sequence))
    return len(new_ids)


def stored_form(row: Row, recorded: datetime, opens: datetime | None = None) -> dict[str, Any]:
    """`opens` is the start of the first month that is not closed."""
    booked = opens if opens and row.started_at < opens else None
    values: dict[str, Any] = msgspec.to_builtins(row, builtin_types=[datetime])
    return values | {"recorded_at": recorded, "booked_at": booked}
