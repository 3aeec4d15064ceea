"""The gateways that write to the ledger, and how much of each one's journal the database has."""

import socket
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncConnection

from gateway.database.connection import upsert
from gateway.database.tables import gateways
from gateway.text import as_label

SEEN_EVERY_S = 1
ALIVE_WITHIN = timedelta(seconds=3)
SILENT_AFTER = timedelta(seconds=20)
CLOSED_KEPT = timedelta(days=2)
"""Longer than a store keeps a meter that nobody uses, which may yet need these gateways' rows."""


@dataclass(frozen=True)
class Gateway:
    id: str
    host: str
    journal: str
    timezone: str
    seen_at: datetime
    closed_at: datetime | None
    """Set once its whole journal is stored."""
    stored_sequence: int
    audit: dict[str, Any] | None

    @property
    def may_be_alive(self) -> bool:
        return not self.closed_at and datetime.now(UTC) - self.seen_at < ALIVE_WITHIN

    def wrote(self, folder: Path) -> bool:
        """Whether this is its journal where it left it, and not a copy or a moved disk."""
        return (self.host, self.journal) == (_host(), as_label(str(folder)))

    @property
    def silent(self) -> bool:
        return not self.closed_at and datetime.now(UTC) - self.seen_at > SILENT_AFTER

    def __str__(self) -> str:
        return f"gateway {self.id} on {self.host}"


async def check_in(connection: AsyncConnection, journal: Path, timezone: str = "") -> None:
    """Enrol the gateway that writes this journal, or note that it is still there."""
    now = datetime.now(UTC)
    insert = upsert(connection, gateways).values(
        id=journal.name,
        host=_host(),
        journal=as_label(str(journal)),
        timezone=timezone,
        seen_at=now,
        stored_sequence=0,
    )
    again = {"seen_at": now, "closed_at": None}
    await connection.execute(insert.on_conflict_do_update(index_elements=["id"], set_=again))


async def close_gateway(connection: AsyncConnection, gateway_id: str) -> None:
    now = datetime.now(UTC)
    await connection.execute(gateways.update().filter_by(id=gateway_id).values(closed_at=now))
    await connection.execute(gateways.delete().where(gateways.c.closed_at < now - CLOSED_KEPT))


async def list_gateways(connection: AsyncConnection) -> dict[str, Gateway]:
    rows = (await connection.execute(sa.select(gateways).order_by(gateways.c.id))).mappings()
    return {row["id"]: Gateway(**row) for row in rows}


def _host() -> str:
    return as_label(socket.gethostname())
