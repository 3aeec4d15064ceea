"""How a change to teams, keys, budgets or limits announces itself to running gateways."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncConnection

from gateway.storage.audit_log import THE_GATEWAY, Actor, acting_as
from gateway.storage.database import Database
from gateway.storage.tables import installation


@asynccontextmanager
async def changing_directory(
    database: Database, actor: Actor = THE_GATEWAY
) -> AsyncIterator[AsyncConnection]:
    """A transaction that raises the directory's version first, which serialises such changes."""
    async with database.write() as connection:
        await acting_as(connection, actor)
        raised = installation.c.version + 1
        await connection.execute(installation.update().values(version=raised))
        yield connection


async def current_version(connection: AsyncConnection) -> int:
    return int((await connection.execute(sa.select(installation.c.version))).scalar_one())


async def installation_id(connection: AsyncConnection) -> str:
    """The id that distinguishes this database from any other."""
    return str((await connection.execute(sa.select(installation.c.id))).scalar_one())
