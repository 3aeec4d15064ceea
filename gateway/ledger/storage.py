"""Stores rows in the database. Storing one twice is harmless, so any step can be repeated."""

from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from gateway.database.connection import Database, upsert
from gateway.database.tables import ledger_rows
from gateway.ledger.rollups import add_to_rollups
from gateway.ledger.row import Row
from gateway.ledger.segments import list_segments, read_batches


async def store_rows(database: Database, rows: Iterable[Row]) -> int:
    """Insert the rows that are new, with their rollups. Returns how many those were."""
    by_id = {row.id: row for row in rows}
    if not by_id:
        return 0
    recorded = {"recorded_at": datetime.now(UTC)}
    values = [msgspec.to_builtins(r, builtin_types=[datetime]) | recorded for r in by_id.values()]
    async with database.write() as connection:
        insert = upsert(connection, ledger_rows).on_conflict_do_nothing()
        new_ids = (await connection.scalars(insert.returning(ledger_rows.c.id), values)).all()
        await add_to_rollups(connection, (by_id[row_id] for row_id in new_ids))
    return len(new_ids)


async def recover(database: Database, folder: Path) -> int:
    """Store what a stopped gateway left in its journal, and empty it. Returns the rows added."""
    added, unsettled = 0, dict[str, Row]()
    segments = list_segments(folder)
    for segment in segments:
        for records in read_batches(segment):
            for record in records:
                if record.step == "open":
                    unsettled[record.row.id] = record.row
                else:
                    unsettled.pop(record.row.id, None)
            added += await store_rows(database, (r.row for r in records if r.step == "settle"))
    added += await store_rows(database, unsettled.values())
    for segment in segments:
        segment.unlink()
    return added
