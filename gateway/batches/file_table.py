"""Whose each file at a provider is. The gateway keeps its description, and never its content."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple

import msgspec
from sqlalchemy.ext.asyncio import AsyncConnection

from gateway.storage.database import upsert
from gateway.storage.tables import provider_files
from gateway.text import as_label

NOBODY = ""
"""The team of the gateway's own files."""


class File(NamedTuple):
    id: str
    team: str
    provider: str
    batch_id: str | None
    """Of the batch whose results it has."""
    pages: int | None = None
    """If it is a PDF."""


async def add_file(connection: AsyncConnection, file: File, said: Mapping[str, Any]) -> None:
    expires_s = said.get("expires_at")
    expires = isinstance(expires_s, int) and 0 < expires_s < 2**33
    insert = upsert(connection, provider_files).values(
        **file._asdict(),
        purpose=as_label(str(said.get("purpose"))),
        description=msgspec.json.encode(said).decode(),
        created_at=datetime.now(UTC),
        expires_at=datetime.fromtimestamp(said["expires_at"], UTC) if expires else None,
    )
    await connection.execute(insert.on_conflict_do_nothing())


async def drop_file(connection: AsyncConnection, file_id: str) -> None:
    await connection.execute(provider_files.delete().filter_by(id=file_id))
