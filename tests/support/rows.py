"""Ledger rows made to order."""

import uuid
from datetime import UTC, datetime

from gateway.ledger.row import Row
from gateway.ledger.storage import store_rows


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
