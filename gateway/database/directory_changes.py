"""How a change to teams, keys or budgets announces itself to running gateways."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncConnection

from gateway.database.connection import Database
from gateway.database.tables import directory_version


@asynccontextmanager
async def changing_directory(database: Database) -> AsyncIterator[AsyncConnection]:
    """Raising the version first also locks it, so these changes happen one at a time."""
    async with database.write() as connection:
        raised = directory_version.c.version + 1
        await connection.execute(directory_version.update().values(version=raised))
        yield connection


async def current_version(connection: AsyncConnection) -> int:
    return int((await connection.execute(sa.select(directory_version.c.version))).scalar_one())
