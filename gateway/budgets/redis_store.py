"""The store that gateways share, in Redis or Valkey. Its logic is in `store.lua`."""

import hashlib
import logging
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.resources import files
from typing import Any

import msgspec
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import NoScriptError, RedisError, ResponseError

from gateway.budgets.store import (
    MINUTE_MS,
    Build,
    Claim,
    Entry,
    Increment,
    Level,
    MeterState,
    Outcome,
    Settlement,
    Snapshot,
    Store,
    StoreUnavailable,
    Take,
    Verdict,
    View,
)
from gateway.errors import OperatorError

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 64
_BATCH = 1_000

_SCRIPT = files(__package__).joinpath("store.lua").read_text()
_SHA = hashlib.sha1(_SCRIPT.encode(), usedforsecurity=False).hexdigest()


class RedisStore(Store):
    def __init__(self, url: str, namespace: str, timeout_s: float) -> None:
        """`namespace` keeps apart two ledgers that share a server."""
        self._prefix = f"tallygate:{namespace}:"
        try:
            pool = BlockingConnectionPool.from_url(
                url.strip(),
                max_connections=MAX_CONNECTIONS,
                timeout=timeout_s,
                socket_timeout=timeout_s,
                socket_connect_timeout=timeout_s,
                # Every operation can be repeated, so one try more gets past a stale connection.
                retry=Retry(NoBackoff(), 1, (RedisConnectionError,)),
                decode_responses=True,
                protocol=2,
            )
            pool.make_connection()  # type: ignore[no-untyped-call]  # Only to check the options.
        except (ValueError, TypeError):
            raise OperatorError(
                "TALLYGATE_REDIS_URL must look like redis://:password@host:6379/0, or rediss:// "
                "for TLS. Percent-encode special characters in the password."
            ) from None
        self._redis = Redis.from_pool(pool)

    async def warn_of_eviction(self) -> None:
        with suppress(StoreUnavailable), _translated(), suppress(ResponseError):
            memory = await self._redis.info("memory")
            if memory.get("maxmemory") and memory.get("maxmemory_policy") != "noeviction":
                log.warning(
                    "Redis may evict counters, which would reopen their budgets. "
                    "Set its maxmemory-policy to noeviction."
                )

    async def reserve(
        self,
        owner: str,
        hold_id: str,
        generations: Mapping[str, str],
        claims: Sequence[Claim],
        takes: Sequence[Take],
        now_ms: int,
    ) -> Verdict:
        outcome, levels, used = await self._run(
            "reserve",
            owner=owner,
            id=hold_id,
            generations=generations,
            claims=[_claim(claim) for claim in claims],
            takes=takes,
            now=now_ms,
        )
        return Verdict(Outcome(outcome), _levels(levels), [each / MINUTE_MS for each in used])

    async def settle(self, owner: str, settlement: Settlement, now_ms: int) -> bool:
        advances = [
            (meter, generation, str(start), str(end), _increments(increments))
            for meter, generation, start, end, increments in settlement.advances
        ]
        applied = await self._run(
            "settle",
            owner=owner,
            advances=advances,
            releases=[(" ".join(entry), extra) for entry, extra in settlement.releases],
            restores=[(hold_id, _claim(claim)) for hold_id, claim in settlement.restores],
            joins=settlement.joins,
            now=now_ms,
        )
        return bool(applied)

    async def heartbeat(self, owner: str, lease_until_ms: int, now_ms: int) -> None:
        await self._run("heartbeat", owner=owner, lease_until=lease_until_ms, now=now_ms)

    async def view(self, owner: str, meters: Collection[str], now_ms: int) -> View:
        states, entries = await self._run("view", owner=owner, meters=list(meters), now=now_ms)
        return View(
            {name: MeterState(gen, int(at), bool(ready)) for name, gen, at, ready in states},
            {Entry(*entry.split(" ", 1)) for entry in entries},
        )

    async def install(self, build: Build) -> bool:
        for start in range(0, len(build.counters) or 1, _BATCH):
            counters = _increments(build.counters[start : start + _BATCH])
            await self._run("load", generation=build.generation, first=not start, counters=counters)
        installed = await self._run(
            "install",
            meter=build.meter,
            generation=build.generation,
            positions={gateway: str(at) for gateway, at in build.positions.items()},
            awaited=list(build.awaited),
            wait_until=build.wait_until_ms,
        )
        of_any_generation = build.prefix.removesuffix(f"{build.generation}:")
        keys = await self._keys(of_any_generation)
        for start in range(0, len(keys), _BATCH):
            generations = [
                (key, key.removeprefix(of_any_generation).partition(":")[0])
                for key in keys[start : start + _BATCH]
            ]
            await self._run("drop", meter=build.meter, counters=generations)
        return bool(installed)

    async def read(self, keys: Sequence[str]) -> list[Level]:
        return _levels(await self._run("read", keys=keys))

    async def snapshot(self, meter: str, prefix: str, keys: Collection[str]) -> Snapshot | None:
        wanted = list({*keys, *await self._keys(prefix)})
        flat, levels = await self._run("snapshot", meter=meter, keys=wanted)
        if not (state := dict(zip(flat[::2], flat[1::2], strict=True))):
            return None
        positions = {
            name.removeprefix("position:"): int(value)
            for name, value in state.items()
            if name.startswith("position:")
        }
        spent = {key: level.spent for key, level in zip(wanted, _levels(levels), strict=True)}
        return Snapshot(state["generation"], positions, spent)

    async def close(self) -> None:
        await self._redis.aclose()

    async def _run(self, operation: str, **arguments: object) -> Any:
        command = (_SHA, 0, operation, self._prefix, msgspec.json.encode(arguments))
        with _translated():
            try:
                return await self._redis.evalsha(*command)
            except NoScriptError:
                # A restart empties the script cache. Loading the script by way of `wake` means
                # that no operation ever runs on the old data before that has been noticed.
                await self._redis.eval(_SCRIPT, 0, "wake", self._prefix, "{}")
                return await self._redis.evalsha(*command)

    async def _keys(self, prefix: str) -> list[str]:
        pattern = re.sub(r"[\\*?\[\]]", r"\\\g<0>", self._prefix + prefix) + "*"
        with _translated():
            found = [key async for key in self._redis.scan_iter(pattern, count=_BATCH)]
        return [key.removeprefix(self._prefix) for key in found]


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except (RedisError, OSError) as error:
        cause = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        raise StoreUnavailable(
            f"Cannot use Redis: {cause}. Check the server and TALLYGATE_REDIS_URL."
        ) from error


def _claim(claim: Claim) -> tuple[object, ...]:
    key, amount, need, limit, expires_s, forfeits = claim
    return key, str(amount), str(need), str(limit), expires_s, forfeits


def _increments(increments: Sequence[Increment]) -> list[tuple[str, str, int]]:
    return [(key, str(amount), expires_s) for key, amount, expires_s in increments]


def _levels(found: Sequence[Sequence[str]]) -> list[Level]:
    return [Level(*map(int, level)) for level in found]
