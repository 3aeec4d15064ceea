"""The parts that every call uses. A reload makes a new set, which shares the long-lived ones."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime

from aiohttp import web
from msgspec.structs import replace
from yarl import URL

from gateway.budgets.accounting import Accounting
from gateway.budgets.hold import Hold
from gateway.cache.responses import ResponseCache
from gateway.catalog.counting import TokenCounter
from gateway.catalog.models import Catalog
from gateway.config.endpoints import HostedEndpoint
from gateway.config.loader import Config, Target
from gateway.errors import CallError
from gateway.ledger.row import Row
from gateway.lint.inspector import Inspector
from gateway.providers.base import Provider
from gateway.providers.router import Router
from gateway.proxy.background import Background
from gateway.proxy.byte_budget import ByteBudget
from gateway.proxy.call import Call
from gateway.proxy.directory import Directory
from gateway.proxy.downstream import Downstream
from gateway.proxy.in_flight import InFlight
from gateway.proxy.name_limit import OTHER, NameLimit
from gateway.proxy.ownership import Ownership
from gateway.proxy.recent_calls import RecentCalls
from gateway.storage.database import Database
from gateway.telemetry.conventions import system_of
from gateway.telemetry.recorder import Recorder
from gateway.telemetry.sources import Answered
from gateway.text import as_label
from policies.health import Health

_SPOOL_BYTES = 5 * 2**28


@dataclass(frozen=True)
class Services:
    config: Config
    database: Database
    directory: Directory
    accounting: Accounting
    router: Router
    providers: dict[str, Provider]
    catalog: Catalog
    counter: TokenCounter
    ownership: Ownership
    background: Background
    inspector: Inspector
    cache: ResponseCache
    recorder: Recorder
    memory: ByteBudget
    """For the bodies of the requests in flight."""
    health: defaultdict[Target, Health] = field(default_factory=lambda: defaultdict(Health))
    recent: RecentCalls = field(default_factory=RecentCalls)
    calls: InFlight = field(default_factory=InFlight)
    usage_readers: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(2))
    """Teams that read their usage must not take the connections that the ledger needs."""
    record_readers: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(3))
    """Nor must those that use files and batches."""
    spools: ByteBudget = field(default_factory=lambda: ByteBudget(_SPOOL_BYTES, "uploads"))
    """For the temporary files of the uploads and batches that are being taken in."""
    arriving: Counter[str] = field(default_factory=Counter)
    """How many large bodies are being read under each limit on calls in flight."""
    features: NameLimit = field(default_factory=lambda: NameLimit("features"))
    failed_models: NameLimit = field(default_factory=lambda: NameLimit("models that failed"))

    def record_refusal(self, call: Call, target: Target | None, error: CallError) -> None:
        row = call.next_row("refused", target, datetime.now(UTC))
        self.settle(replace(row, error=error.code))

    @contextmanager
    def recording_refusal(self, call: Call, target: Target | None = None) -> Iterator[None]:
        """A call that is turned away in this block gets its row in the ledger."""
        try:
            yield
        except CallError as error:
            self.record_refusal(call, target, error)
            raise

    def settle(
        self, row: Row, hold: Hold | None = None, answered_by: str = "", reply_id: str = ""
    ) -> None:
        """Every row of a call goes through here, so telemetry has what the ledger has."""

        def answered() -> Answered:
            endpoint = self.config.providers.get(row.provider)
            address = ""
            if isinstance(endpoint, HostedEndpoint) and row.status != "refused":
                address = URL(endpoint.base_url).host or ""
            return Answered(self.system_of(row.provider), address, answered_by, as_label(reply_id))

        is_free = row.status in ("refused", "error") and not (row.input_tokens or row.cost_nanos)
        if is_free and not self.failed_models.admits(row.team, row.model):
            row = replace(row, model=OTHER)
        if row.response_id or row.made:
            self.ownership.note(row)
        self.accounting.enforcer.settle(row, hold)
        self.recorder.row(row, answered)

    def system_of(self, provider: str) -> str:
        """OpenTelemetry's name for its vendor."""
        endpoint = self.config.providers.get(provider)
        vendor = endpoint.vendor_name if isinstance(endpoint, HostedEndpoint) else None
        return system_of(vendor or provider or "tallygate")


Route = Callable[[Services, web.Request, Downstream], Awaitable[None]]
