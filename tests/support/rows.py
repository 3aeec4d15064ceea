"""Ledger rows made to order."""

import uuid
from datetime import UTC, datetime

import sqlalchemy as sa

from gateway.ledger.row import Row
from gateway.ledger.storage import store_rows
from gateway.ledger.sums import grouped
from gateway.periods import ALL_TIME
from gateway.storage.tables import ledger_rows


def make_row(**fields):
    request_id = uuid.uuid4().hex
    usual = {
        "id": f"{request_id}-1",
        "request_id": request_id,
        "attempt": 1,
        "started_at": datetime.now(UTC),
        "team": "support",
        "key": "app",
        "key_id": "key_1",
        "api": "openai-chat",
        "requested_model": "m",
        "provider": "openai",
        "model": "m",
        "status": "ok",
    }
    return Row(**usual | fields)


async def store(database, rows):
    async with database.write() as connection:
        await store_rows(connection, rows)


async def stored(database):
    """Each row's status by its id, having checked that the rollups agree with the rows."""
    async with database.read() as connection:
        rows = (await connection.execute(sa.select(ledger_rows))).all()
        [(_, rolled_up)] = await grouped(connection, [], ALL_TIME)
    assert rolled_up.cost_nanos == sum(row.cost_nanos for row in rows)
    return {row.id: row.status for row in rows}
