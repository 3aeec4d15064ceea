"""Rate limits for the calls that reach a provider and cost nothing: counts, files and lookups."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import UTC, datetime

from gateway.access.keys import Key
from gateway.budgets.budget import Amount
from gateway.budgets.enforcer import HoldRequest
from gateway.budgets.rate_limit import Rate
from gateway.proxy.directory import key_attribution
from gateway.proxy.downstream import Downstream
from gateway.proxy.services import Services
from gateway.proxy.waiting import Waiter


@asynccontextmanager
async def rate_limited(services: Services, key: Key, downstream: Downstream) -> AsyncIterator[None]:
    """The block is one request, and one call in flight. Raises a 429 past either limit."""
    attribution, enforcer = key_attribution(key), services.accounting.enforcer
    wanted = {
        each: 1
        for each in services.directory.limits_for(attribution)
        if each.rate is not Rate.TOKENS
    }
    if not wanted:
        yield
        return
    with Waiter(services, downstream.dialect) as waiter:
        granted = False
        while not granted:  # A refusal that does not raise was by a limit that has room again.
            granted, hold = await waiter.ask(
                HoldRequest(attribution, [], Amount(), wanted), datetime.now(UTC)
            )
    try:
        yield
    finally:
        enforcer.let_go(hold)
        await enforcer.released(hold)
