"""The work that falls to whichever gateway sees it first: meters to build, and the dead to bury."""

import asyncio
import logging
import secrets
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from gateway.accounting.catch_up import Outdated, advances, apply, catch_up, now_ms
from gateway.accounting.sums import as_increments, ledger_sums
from gateway.budgets.meter import Meter
from gateway.budgets.store import Build, Settlement, Store, StoreUnavailable
from gateway.database.connection import Database
from gateway.database.tenancy import Occupied
from gateway.ledger.folders import if_abandoned, journal_folders
from gateway.ledger.recovery import recover
from gateway.ledger.roster import ALIVE_WITHIN, Gateway, list_gateways

log = logging.getLogger(__name__)

GIVEN_UP_AFTER = timedelta(hours=1)
"""A gateway that has been silent this long is not waited for."""


async def build_meter(store: Store, database: Database, meter: Meter, wait_s: float) -> None:
    """Load a meter from the ledger. It then waits up to `wait_s` for every gateway's own work."""
    now, generation = datetime.now(UTC), secrets.token_hex(4)
    async with database.read() as connection:
        gateways = (await list_gateways(connection)).values()
        sums = await ledger_sums(connection, meter, now)
    awaited = [g for g in gateways if not g.closed_at and now - g.seen_at < GIVEN_UP_AFTER]
    build = Build(
        meter.name,
        generation,
        meter.prefix(generation),
        as_increments(sums, generation, now),
        {gateway.id: gateway.stored_sequence for gateway in gateways},
        [gateway.id for gateway in awaited],
        now_ms() + int(wait_s * 1000),
    )
    if await store.install(build) and wait_s:
        log.info("Built the counters of %s from the ledger.", meter.name)
        for gateway in awaited:
            if gateway.silent:
                log.warning(
                    "Waiting up to %gs for %s. %s", wait_s, gateway, how_to_recover(gateway)
                )


async def retire(
    store: Store, database: Database, gateway: Gateway, meters: Collection[Meter]
) -> None:
    """Count the last rows of a gateway whose journal is stored, and end what it held."""
    by_name = {meter.name: meter for meter in meters}
    while True:
        view = await store.view(gateway.id, by_name, now_ms())
        states = {by_name[name]: state for name, state in view.meters.items()}
        try:
            await catch_up(store, database, gateway.id, states, gateway.stored_sequence)
            releases = [(entry, 0) for entry in view.entries]
            last = Settlement(advances(states, [], 0), releases, joins=True)
            return await apply(store, gateway.id, states, last)
        except Outdated:
            continue  # Another gateway is doing the same.


async def recover_neighbours(
    database: Database, place: Path, known: Mapping[str, Gateway], alone: bool
) -> None:
    """Store the journals here whose gateways have died. One of another database is left alone.

    This disk may be a clone of a live gateway's, unless the caller has the database `alone`.
    """
    for folder in journal_folders(place):
        gateway = known.get(folder.name)
        if gateway is None or not (alone or gateway.wrote(folder) or not gateway.may_be_alive):
            continue
        with if_abandoned(folder) as abandoned:
            if abandoned:
                added = await recover(database, folder)
                log.info("Recovered %d rows from the journal of gateway %s.", added, folder.name)


async def require_same_books(store: Store, database: Database, own_id: str, timezone: str) -> None:
    """Gateways with two Redis servers, or two time zones, would each count a budget apart."""
    deadline = time.monotonic() + ALIVE_WITHIN.total_seconds() + 1
    while True:
        async with database.read() as connection:
            others = [g for g in (await list_gateways(connection)).values() if g.id != own_id]
        problem = None
        for other in (gateway for gateway in others if gateway.may_be_alive):
            if other.timezone not in ("", timezone):
                problem = f"{other} has the time zone {other.timezone}, and this one {timezone}"
            with suppress(StoreUnavailable):
                if not (await store.view(other.id, [], now_ms())).leased:
                    problem = f"{other} is not using this Redis"
        if problem is None:
            return
        if time.monotonic() > deadline:  # By now, one that had just died would have gone quiet.
            raise Occupied(
                f"The running {problem}, so each would allow the whole of every budget. Give both "
                "the same TALLYGATE_REDIS_URL and timezone. To change those, stop all gateways."
            )
        await asyncio.sleep(0.2)


def how_to_recover(gateway: Gateway) -> str:
    return (
        f"If it will not return, run `tallygate ledger recover {gateway.journal}` there, or "
        f"`tallygate ledger forget {gateway.id}` if its disk is lost."
    )
