"""The long-lived parts that every call uses."""

from dataclasses import dataclass

from gateway.budgets.memory import MemoryStore
from gateway.catalog.counting import TokenCounter
from gateway.catalog.models import Catalog
from gateway.config.loader import Config
from gateway.ledger.journal import Journal
from gateway.providers.base import Provider
from gateway.proxy.chores import Chore
from gateway.proxy.directory import Directory
from gateway.proxy.in_flight import InFlight
from gateway.proxy.routing import Router


@dataclass(frozen=True)
class Services:
    config: Config
    directory: Directory
    router: Router
    providers: dict[str, Provider]
    catalog: Catalog
    counter: TokenCounter
    store: MemoryStore
    journal: Journal
    calls: InFlight
    database_chores: list[Chore]
