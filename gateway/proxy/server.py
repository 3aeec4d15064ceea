"""Starts a gateway's parts in order, and stops them in reverse with nothing lost."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime

from aiohttp import web
from aiohttp.http import HttpProcessingError

from gateway.budgets.memory import MemoryStore
from gateway.catalog.counting import TokenCounter
from gateway.catalog.models import Catalog
from gateway.catalog.price_list import PriceList
from gateway.config.endpoints import HostedEndpoint
from gateway.config.loader import Config
from gateway.config.settings import Settings
from gateway.database.connection import Database
from gateway.database.schema import open_database
from gateway.errors import OperatorError
from gateway.ledger.flusher import Flusher
from gateway.ledger.journal import Journal
from gateway.ledger.ownership import own_data_folder
from gateway.ledger.storage import recover
from gateway.periods import Period, window_at
from gateway.providers.base import Provider
from gateway.providers.hosted import HostedProvider
from gateway.providers.local import LocalProvider
from gateway.proxy.chores import Chore
from gateway.proxy.directory import REFRESH_EVERY_S, Directory
from gateway.proxy.in_flight import InFlight
from gateway.proxy.routes import make_app
from gateway.proxy.routing import Router
from gateway.proxy.services import Services
from gateway.reports.spend import spend_by_team

log = logging.getLogger(__name__)

FLUSH_EVERY_S = 0.2
SYNC_EVERY_S = 0.5


@dataclass(frozen=True)
class Server:
    url: str
    database: Database
    hurry: asyncio.Event = field(default_factory=asyncio.Event)
    """Set this to stop waiting for the calls that a shutdown is draining."""


@asynccontextmanager
async def serving(
    settings: Settings, config: Config, host: str, port: int
) -> AsyncIterator[Server]:
    if settings.redis_url:
        raise OperatorError(
            "TALLYGATE_REDIS_URL is set, but this version counts budgets in one process only. "
            "Unset it, and run one gateway on a database."
        )
    async with AsyncExitStack() as stack:
        stack.enter_context(own_data_folder(settings))
        database = await stack.enter_async_context(open_database(settings))
        services = await _start_services(stack, settings, config, database)
        runner = web.AppRunner(
            make_app(services),
            handler_cancellation=True,
            shutdown_timeout=1,
            access_log=None,
            logger=_http_log(),
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        site = await _listen(runner, host, port)
        shown_host = f"[{host}]" if ":" in host else host
        server = Server(f"http://{shown_host}:{runner.addresses[0][1]}", database)
        try:
            yield server
        finally:
            await site.stop()
            if services.calls:
                log.info("Stopping. Calls under way have %gs to finish.", config.timeouts.shutdown)
            await services.calls.drain(config.timeouts.shutdown, server.hurry)


async def _start_services(
    stack: AsyncExitStack, settings: Settings, config: Config, database: Database
) -> Services:
    settings.journal_dir.mkdir(exist_ok=True)
    if recovered := await recover(database, settings.journal_dir):
        log.info("Recovered %d rows from the journal.", recovered)
    store = await _restore_counters(database, config)
    directory = Directory(database)
    await directory.refresh()

    journal = Journal(settings.journal_dir)
    flusher = Flusher(journal, database)
    stack.callback(_close_journal, journal, flusher)
    database_chores = [
        Chore("Storing ledger rows", flusher.flush, FLUSH_EVERY_S),
        Chore("Reading keys and budgets", directory.refresh, REFRESH_EVERY_S),
    ]
    for chore in (*database_chores, Chore("Syncing the journal", journal.sync, SYNC_EVERY_S)):
        await stack.enter_async_context(chore)

    catalog = Catalog(config, PriceList(settings.prices_file))
    counter = TokenCounter(config.allowances)
    stack.callback(counter.close)
    providers = _make_providers(config)
    for provider in providers.values():
        stack.push_async_callback(provider.close)
    router = Router(config, providers, catalog.listed)
    return Services(
        config,
        directory,
        router,
        providers,
        catalog,
        counter,
        store,
        journal,
        InFlight(),
        database_chores,
    )


async def _restore_counters(database: Database, config: Config) -> MemoryStore:
    store, now = MemoryStore(config.timezone), datetime.now(UTC)
    async with database.read() as connection:
        for period in Period:
            window = window_at(now, period, config.timezone)
            store.restore(period, window, await spend_by_team(connection, window))
    return store


def _make_providers(config: Config) -> dict[str, Provider]:
    """A gateway that has hosted models downloads no local one until it is called."""
    only_local = not any(isinstance(e, HostedEndpoint) for e in config.providers.values())
    return {
        name: HostedProvider(endpoint, config.timeouts)
        if isinstance(endpoint, HostedEndpoint)
        else LocalProvider(endpoint, only_local if endpoint.preload is None else endpoint.preload)
        for name, endpoint in config.providers.items()
    }


def _close_journal(journal: Journal, flusher: Flusher) -> None:
    journal.close()
    if journal.all_settled and flusher.caught_up:
        journal.segments.pop().unlink()
    else:
        log.warning("Some rows are only in the journal. The next start will store them.")


async def _listen(runner: web.AppRunner, host: str, port: int) -> web.TCPSite:
    site = web.TCPSite(runner, host, port, backlog=2048)
    try:
        await site.start()
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise OperatorError(
            f"Cannot listen on {host}:{port}: {cause}. Choose another --host or --port."
        ) from error
    return site


def _http_log() -> logging.Logger:
    """aiohttp answers broken HTTP with a 400, and would also log it, quoting its headers."""
    logger = logging.getLogger("gateway.http")
    logger.addFilter(_is_our_fault)
    return logger


def _is_our_fault(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError | ConnectionError)
