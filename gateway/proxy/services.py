"""The parts that every call uses. A reload makes a new set, which shares the long-lived ones."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime

from msgspec.structs import replace

from gateway.accounting.books import Books
from gateway.catalog.counting import TokenCounter
from gateway.catalog.models import Catalog
from gateway.config.loader import Config, Target
from gateway.database.connection import Database
from gateway.errors import CallError
from gateway.lint.inspector import Inspector
from gateway.providers.base import Provider
from gateway.proxy.background import Background
from gateway.proxy.call import Call
from gateway.proxy.directory import Directory
from gateway.proxy.in_flight import InFlight
from gateway.proxy.routing import Router
from gateway.proxy.stored import StoredResponses
from policies.health import Health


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
    inspector: Inspector
    health: defaultdict[Target, Health] = field(default_factory=lambda: defaultdict(Health))
    calls: InFlight = field(default_factory=InFlight)
    usage_readers: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(2))
    """Teams that read their usage must not take the connections that the ledger needs."""

    def record_refusal(self, call: Call, target: Target | None, error: CallError) -> None:
        row = call.next_row("refused", target, datetime.now(UTC))
        self.books.accountant.settle(replace(row, error=error.code))
