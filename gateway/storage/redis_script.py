"""Runs a Lua script on a Redis server, and tells a silent server from a busy gateway."""

import asyncio
import hashlib
import logging
import re
from collections.abc import AsyncIterator, Awaitable, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar
from urllib.parse import urlsplit

import msgspec
from redis.asyncio import Connection, ConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import NoScriptError, RedisError

from gateway.errors import OperatorError, StoreUnavailable
from gateway.storage.database import Database
from gateway.storage.directory_changes import installation_id

log = logging.getLogger(__name__)

_T = TypeVar("_T")
_SLICES = 10


class Script:
    def __init__(self, url: str, namespace: str, timeout_s: float, source: str) -> None:
        """`namespace` keeps apart two ledgers that share a server."""
        self._source = source
        self._sha = hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()
        self._prefix = f"tallygate:{namespace}:"
        self._timeout_s = timeout_s
        try:
            self._pool = pool = ConnectionPool.from_url(
                _checked(url),
                redis_connect_func=self._on_connect,
                socket_timeout=None,
                # Every operation can be repeated, so one try more gets past a stale connection.
                retry=Retry(NoBackoff(), 1, (RedisConnectionError,)),
                decode_responses=True,
                protocol=2,
            )
            pool.make_connection()  # type: ignore[no-untyped-call]  # Only to check the options.
        except (ValueError, TypeError):
            raise OperatorError(
                "TALLYGATE_REDIS_URL must look like redis://:password@host:6379/0, or rediss:// "
                "for TLS. It ends in the number of a database, if in any. Percent-encode special "
                "characters in the password."
            ) from None
        self._redis = Redis.from_pool(pool)

    async def run(self, operation: str, **arguments: object) -> Any:
        return await self._in_time(self._run(operation, msgspec.json.encode(arguments)))

    async def send_each(self, commands: Iterable[tuple[str | int, ...]]) -> list[Any]:
        """Pipelines plain commands, each with its key as its first argument."""
        pipeline = self._redis.pipeline(transaction=False)
        for name, key, *arguments in commands:
            pipeline.execute_command(name, f"{self._prefix}{key}", *arguments)
        return await self._in_time(pipeline.execute())

    async def keys(self, prefix: str) -> AsyncIterator[list[str]]:
        """Yields the keys with this prefix, a page at a time."""
        pattern, cursor = re.sub(r"[\\*?\[\]]", r"\\\g<0>", self._prefix + prefix) + "*", 0
        while True:
            cursor, keys = await self._in_time(self._redis.scan(cursor, pattern, count=1_000))
            if keys:
                yield [str(key).removeprefix(self._prefix) for key in keys]
            if not cursor:
                return

    async def warn_of_eviction(self) -> None:
        with suppress(StoreUnavailable):
            memory = await self._in_time(self._redis.info("memory"))
            if memory.get("maxmemory") and memory.get("maxmemory_policy") != "noeviction":
                log.warning(
                    "Redis may evict counters, which would reopen their budgets. "
                    "Set its maxmemory-policy to noeviction."
                )

    async def close(self) -> None:
        await self._redis.aclose()

    async def _on_connect(self, connection: Connection) -> None:
        """Runs `wake` before any operation, since a new connection may reach another server."""
        await connection.on_connect()
        await connection.send_command("EVAL", self._source, 0, "wake", self._prefix, "{}")
        await connection.read_response()

    async def _run(self, operation: str, arguments: bytes) -> Any:
        command = (self._sha, 0, operation, self._prefix, arguments)
        try:
            return await self._redis.evalsha(*command)
        except NoScriptError:
            # A proxy can keep its connection through a failover, which empties the script cache.
            await self._redis.eval(self._source, 0, "wake", self._prefix, "{}")
            return await self._redis.evalsha(*command)

    async def _in_time(self, exchange: Awaitable[_T]) -> _T:
        """Awaits with a timeout in slices, so that a stall of this process uses up only one."""
        task = asyncio.ensure_future(exchange)
        try:
            for _ in range(_SLICES):
                if (await asyncio.wait([task], timeout=self._timeout_s / _SLICES))[0]:
                    return task.result()
            raise TimeoutError(f"no answer in {self._timeout_s:g} s")
        except (RedisError, OSError) as error:
            # Idle connections may lead to a demoted primary. New ones resolve its name again.
            with suppress(RedisError, OSError):
                async with asyncio.timeout(self._timeout_s / _SLICES):
                    await self._pool.disconnect(inuse_connections=False)
            cause = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
            raise StoreUnavailable(
                f"Cannot use Redis: {cause}. Check the server and TALLYGATE_REDIS_URL."
            ) from error
        finally:
            task.cancel()


def _checked(url: str) -> str:
    """Validates the URL, since redis-py would read a non-numeric database as database 0."""
    url = re.sub(r"(?i)^valkey(?=s?://)", "redis", url.strip())
    if (parts := urlsplit(url)).scheme != "unix" and not re.fullmatch(r"(/\d*/?)?", parts.path):
        raise ValueError
    return url


@asynccontextmanager
async def open_script(
    url: str, database: Database, timeout_s: float, source: str
) -> AsyncIterator[Script]:
    """Opens a Script in the namespace of this database's ledger."""
    async with database.read() as connection:
        namespace = await installation_id(connection)
    script = Script(url, namespace, timeout_s, source)
    try:
        yield script
    finally:
        await script.close()
