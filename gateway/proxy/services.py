"""The long-lived parts that every call uses."""

import asyncio
from dataclasses import dataclass, field

from gateway.accounting.books import Books
from gateway.catalog.counting import TokenCounter
from gateway.catalog.models import Catalog
from gateway.config.loader import Config
from gateway.database.connection import Database
from gateway.providers.base import Provider
from gateway.proxy.background import Background
from gateway.proxy.directory import Directory
from gateway.proxy.in_flight import InFlight
from gateway.proxy.routing import Router
from gateway.proxy.stored import StoredResponses


@dataclass(frozen=True)
class Services:
    config: Config
    database: Database
    directory: Directory
    books: Books
    router: Router
    providers: dict[str, Provider]
    catalog: Catalog
    counter: TokenCounter
    stored: StoredResponses
    background: Background
    calls: InFlight = field(default_factory=InFlight)
    usage_readers: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(2))
    """Teams that read their usage must not take the connections that the ledger needs."""
