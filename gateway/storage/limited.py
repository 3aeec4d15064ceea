"""Database access for what teams ask, which must leave the ledger the connections it needs."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from sqlalchemy.ext.asyncio import AsyncConnection

from gateway.errors import ledger_unavailable
from gateway.storage.database import Database, DatabaseUnavailable


class LimitedDatabase:
    def __init__(self, database: Database, connections: int, within_s: float | None) -> None:
        self._database = database
        self._turns = asyncio.Semaphore(connections)
        self._within_s = within_s

    def read(self) -> AbstractAsyncContextManager[AsyncConnection]:
        return self._connect(writes=False)

    def write(self) -> AbstractAsyncContextManager[AsyncConnection]:
        return self._connect(writes=True)

    @asynccontextmanager
    async def _connect(self, writes: bool) -> AsyncIterator[AsyncConnection]:
        """Raises a 503 if the database fails, or takes too long."""
        connect = self._database.write if writes else self._database.read
        try:
            async with asyncio.timeout(self._within_s), self._turns, connect() as connection:
                yield connection
        except (DatabaseUnavailable, TimeoutError):
            message = "This request needs the gateway's database, which does not answer. Try again."
            raise ledger_unavailable(message) from None
