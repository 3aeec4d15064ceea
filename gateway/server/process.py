"""Starts a gateway's parts in order, and stops them in reverse with nothing lost."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field

from aiohttp import web
from aiohttp.http import HttpProcessingError

from gateway.admin.config_warnings import advice
from gateway.batches.settling import Settler
from gateway.budgets.accounting import open_accounting
from gateway.cache.responses import open_cache
from gateway.catalog.counting import TokenCounter
from gateway.catalog.models import Catalog
from gateway.catalog.shared_prices import current_prices
from gateway.config.loader import Config
from gateway.config.settings import Settings
from gateway.console.app import open_console
from gateway.lint.inspector import inspecting
from gateway.lint.targets import TargetWatch
from gateway.periodic import PeriodicTask, running
from gateway.providers.router import Router
from gateway.proxy.background import Background
from gateway.proxy.byte_budget import ByteBudget
from gateway.proxy.directory import Directory
from gateway.proxy.ownership import Ownership
from gateway.proxy.services import Services
from gateway.server.background_corrections import Corrections
from gateway.server.connections import accept
from gateway.server.listener import Listener
from gateway.server.metrics import Publisher
from gateway.server.price_refresh import PriceRefresher
from gateway.server.reloading import Reloader, make_providers
from gateway.server.routes import make_app
from gateway.storage.database import Database
from gateway.storage.instance_lock import InstanceConflict, InstanceLock
from gateway.storage.schema import open_database
from gateway.telemetry.recorder import Recorder
from gateway.telemetry.shared_metrics import SharedMetrics

log = logging.getLogger(__name__)


@dataclass
class Server:
    database: Database
    reload: Callable[[], None]
    stop: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when the gateway should stop. Whoever runs it waits for this."""
    hurry: asyncio.Event = field(default_factory=asyncio.Event)
    """Set this to stop waiting for the calls that a shutdown is draining."""
    evicted: InstanceConflict | None = None


@asynccontextmanager
async def serving(
    settings: Settings,
    config: Config,
    listener: Listener,
    shared_metrics: SharedMetrics | None = None,
) -> AsyncIterator[Server]:
    async with AsyncExitStack() as stack:
        database = await stack.enter_async_context(open_database(settings))
        instance_lock = InstanceLock(database, shared=settings.redis_url is not None)
        await stack.enter_async_context(instance_lock)
        reloader = await _start_services(stack, settings, config, database)
        server, services = Server(database, reloader.ask), reloader.services
        keeping = PeriodicTask(
            "Keeping the database's lock", lambda: _keep(instance_lock, services, server), 0.5
        )
        periodic_tasks = [
            keeping,
            services.directory.task,
            reloader.task,
            Corrections(reloader).task,
        ]
        periodic_tasks += Settler(reloader).task, PriceRefresher(settings, reloader).task
        targets = TargetWatch(
            database, services.accounting.outbox, lambda: reloader.services.config
        )
        await stack.enter_async_context(running([*periodic_tasks, targets.task]))

        publisher = Publisher(settings, reloader, shared_metrics)
        await stack.enter_async_context(publisher.running())

        console = await stack.enter_async_context(
            open_console(settings, lambda: (reloader.services.config, reloader.services.catalog))
        )
        app = make_app(reloader, console, publisher)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=1)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        accepting = await accept(
            runner, listener.open(), lambda: reloader.services.config.timeouts, _http_log()
        )
        with suppress(OSError):
            settings.url_file.write_text(listener.url)
        try:
            yield server
        finally:
            accepting.close()
            grace_s = reloader.services.config.timeouts.shutdown
            if services.calls:
                log.info("Stopping. Calls under way have %gs to finish.", grace_s)
            await services.calls.drain(grace_s, server.hurry)
    if server.evicted:
        raise server.evicted


async def _start_services(
    stack: AsyncExitStack, settings: Settings, config: Config, database: Database
) -> Reloader:
    prices = await current_prices(database)
    catalog = Catalog(config, prices)
    directory = Directory(database)
    await directory.refresh()
    accounting = await stack.enter_async_context(
        open_accounting(settings, config, database, lambda: directory.budgets.all)
    )
    counter = TokenCounter(config.allowances)
    parts = Router(config, catalog.listed), make_providers(config), catalog, counter
    ownership, background = Ownership(database, directory), Background(database)
    shared = accounting.kv if settings.redis_url else None
    inspector = await stack.enter_async_context(inspecting(database, config.lint.memory, shared))
    cache = await stack.enter_async_context(
        open_cache(settings, config, database, lambda: accounting.store_down)
    )
    core = config, database, directory, accounting, *parts
    memory = ByteBudget(config.limits.memory_bytes, "request bodies")
    services = Services(*core, ownership, background, inspector, cache, Recorder(), memory)
    reloader = Reloader(settings, services, prices)
    stack.push_async_callback(reloader.close)
    stack.push_async_callback(background.close)
    for warning in advice(config, catalog, services.router):
        log.warning("%s", warning)
    return reloader


async def _keep(instance_lock: InstanceLock, services: Services, server: Server) -> None:
    """PostgreSQL forgets locks when it restarts. If another gateway gets there first, leave."""
    try:
        if services.accounting.peers.taken_for_dead:
            raise InstanceConflict(
                "A copy of this gateway's journal was recovered while it ran, so its spend would "
                "no longer be counted. Start it again, then run `tallygate ledger verify --repair`."
            )
        if not server.evicted:
            await instance_lock.keep()
    except InstanceConflict as error:
        server.evicted = error
        server.stop.set()


def _http_log() -> logging.Logger:
    """aiohttp answers broken HTTP with a 400, and would also log it, quoting its headers."""
    logger = logging.getLogger("gateway.http")
    logger.addFilter(_is_our_fault)
    return logger


def _is_our_fault(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError | ConnectionError)
