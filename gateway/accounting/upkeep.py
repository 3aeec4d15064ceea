"""The work that falls to whichever gateway sees it first: meters to build, and the dead to bury."""

import logging
import secrets
from collections.abc import Collection
from datetime import UTC, datetime, timedelta
from pathlib import Path

from gateway.accounting.catch_up import Outdated, advances, apply, catch_up, now_ms
from gateway.accounting.sums import as_increments, ledger_sums
from gateway.budgets.meter import Meter
from gateway.budgets.store import Build, Settlement, Store
from gateway.database.connection import Database
from gateway.ledger.folders import if_abandoned, journal_folders
from gateway.ledger.recovery import recover
from gateway.ledger.roster import Gateway, list_gateways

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


async def recover_neighbours(database: Database, place: Path, known: Collection[str]) -> None:
    """Store the journals here whose gateways have died. One of another database is left alone."""
    for folder in journal_folders(place):
        with if_abandoned(folder) as abandoned:
            if abandoned and folder.name in known:
                added = await recover(database, folder)
                log.info("Recovered %d rows from the journal of gateway %s.", added, folder.name)


def how_to_recover(gateway: Gateway) -> str:
    return (
        f"If it will not return, run `tallygate ledger recover {gateway.journal}` there, or "
        f"`tallygate ledger forget {gateway.id}` if its disk is lost."
    )
