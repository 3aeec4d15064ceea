"""The instance lock: a database serves one standalone gateway, or any number that share Redis."""

import asyncio
import fcntl
import secrets
from contextlib import AsyncExitStack, suppress
from typing import Self

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncConnection

from gateway.errors import OperatorError
from gateway.storage.database import Database, DatabaseUnavailable
from gateway.storage.postgres import CONNECT_FAULTS, Postgres

_LOCK = 0x7467_0002
_TRIES, _TRY_EVERY_S = 15, 0.1  # A server takes a moment to notice that a holder has died.
_SILENT_S = 1.5
_IS_READ_ONLY = sa.text("SHOW transaction_read_only")
_END_SESSION = sa.text(
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = :name"
)
# So that the server frees the lock of a machine that has vanished within half a minute.
_KEEP_ALIVES = {
    "tcp_keepalives_idle": "10",
    "tcp_keepalives_interval": "5",
    "tcp_keepalives_count": "3",
}


class InstanceConflict(OperatorError):
    """Another gateway is there, and the two would not share their counters."""


class InstanceLock:
    """A lock that ends with its holder: on a file for SQLite, an advisory one for PostgreSQL."""

    def __init__(self, database: Database, shared: bool) -> None:
        self._database = database
        self._shared = shared
        self._held = AsyncExitStack()
        self._session: AsyncConnection | None = None
        self._name = f"tallygate-{secrets.token_hex(8)}"

    async def __aenter__(self) -> Self:
        await self._take()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._let_go()

    async def keep(self) -> None:
        """Retakes a lock that PostgreSQL lost. Raises InstanceConflict if another has it."""
        if (server := self._database.server) is None:
            return
        if self._session:
            try:
                if await _is_on_the_primary(self._session, server):
                    return
            except (sa.exc.SQLAlchemyError, OSError):
                server.cut_connections()  # The pool's connections went to the same server.
        await self._let_go()
        await self._take()

    async def _take(self) -> None:
        for _ in range(_TRIES):
            if self._lock_file() if self._database.file else await self._lock_session():
                return
            await asyncio.sleep(_TRY_EVERY_S)
        raise InstanceConflict(
            f"Another gateway is using {self._database.name}. Without one Redis between them, "
            "each would allow the whole of every budget. Stop the other one, or give both the "
            "same TALLYGATE_REDIS_URL."
        )

    async def _let_go(self) -> None:
        self._session = None
        with suppress(DatabaseUnavailable, sa.exc.SQLAlchemyError):
            await self._held.aclose()

    def _lock_file(self) -> bool:
        file = self._held.enter_context(open(f"{self._database.file}.gateways", "a"))  # noqa: SIM115
        try:
            fcntl.flock(file, (fcntl.LOCK_SH if self._shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
        return not file.closed

    async def _lock_session(self) -> bool:
        async with AsyncExitStack() as stack:
            session = await stack.enter_async_context(self._database.session())
            # Our own last session may live on in the server, if it was the network that broke.
            await session.execute(_END_SESSION, {"name": self._name})
            for name, value in {"application_name": self._name, **_KEEP_ALIVES}.items():
                await session.execute(sa.select(sa.func.set_config(name, value, False)))
            take = f"pg_try_advisory_lock{'_shared' if self._shared else ''}"
            if not await session.scalar(sa.select(getattr(sa.func, take)(_LOCK))):
                return False
            self._session, self._held = session, stack.pop_all()
            return True


async def _is_on_the_primary(session: AsyncConnection, server: Postgres) -> bool:
    """Checks the session. A silent one is cut only if a new connection is answered."""
    asking = asyncio.ensure_future(session.scalar(_IS_READ_ONLY))
    try:
        while not (await asyncio.wait([asking], timeout=_SILENT_S))[0]:
            with suppress(*CONNECT_FAULTS):
                (await server.connect()).terminate()
                if not (await asyncio.wait([asking], timeout=_SILENT_S / 3))[0]:
                    server.cut_connections()
        return bool(asking.result() == "off")
    finally:
        asking.cancel()
