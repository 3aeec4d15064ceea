"""Corrects the estimate for a background response whose gateway stopped before it finished."""

import asyncio
from datetime import UTC, datetime, timedelta

from gateway.catalog.usage import Usage
from gateway.config.loader import Target
from gateway.dialects.base import UsageTracker
from gateway.dialects.openai.responses.usage import ResponsesUsageTracker
from gateway.ledger.adjustments import to_usage
from gateway.ledger.responses import claim_background, due_background, postpone_background
from gateway.ledger.row import Row
from gateway.periodic import PeriodicTask
from gateway.providers.hosted import HostedProvider
from gateway.proxy.background import look_up, pause_at
from gateway.proxy.services import Services
from gateway.server.reloading import Reloader

GIVEN_UP_AFTER = timedelta(days=30)
LOST_AFTER = timedelta(days=1)
_AT_A_TIME = 100


class Corrections:
    def __init__(self, reloader: Reloader) -> None:
        self._reloader = reloader
        self.task = PeriodicTask("Charging background responses", self._poll, 1)

    @property
    def _services(self) -> Services:
        return self._reloader.services

    async def _poll(self) -> None:
        if self._services.calls.draining:
            return
        now, database = datetime.now(UTC), self._services.database
        async with database.read() as connection:
            rows = await due_background(connection, now, _AT_A_TIME)
        meters = await asyncio.gather(*(self._look_up(row, now) for row in rows))
        for row, tracker in zip(rows, meters, strict=True):
            waits = (tracker and tracker.pending) or self._services.accounting.journal.failing
            async with database.write() as connection:
                if waits:
                    pause = timedelta(seconds=pause_at((now - row.started_at).total_seconds()))
                    await postpone_background(connection, row.id, now + pause)
                # Claimed first: a crash here leaves the estimate, and can never refund it twice.
                claimed = not waits and await claim_background(connection, row)
            if claimed and tracker:
                self._correct(row, tracker)

    async def _look_up(self, row: Row, now: datetime) -> UsageTracker | None:
        """None if there is nothing to correct, or no hope of it."""
        if row.status != "interrupted" or now - row.started_at > GIVEN_UP_AFTER:
            return None
        tracker, provider = (
            ResponsesUsageTracker(asked_tier=row.service_tier),
            self._services.providers.get(row.provider),
        )
        tracker.pending = True
        # Another gateway may have a provider that this one lacks.
        gone = isinstance(provider, HostedProvider) and not await look_up(provider, row, tracker)
        return None if gone and now - row.started_at > LOST_AFTER else tracker

    def _correct(self, row: Row, tracker: UsageTracker) -> None:
        """With no usage, a response is free if it failed, and otherwise its estimate stands."""
        if tracker.usage is None and not tracker.failed:
            return
        catalog, usage = self._services.catalog, tracker.usage or Usage()
        model = catalog.model(Target(row.provider, row.model))
        bill = catalog.price(model, usage, row.started_at).bill
        if bill.cost_nanos is not None or row.cost_nanos is None:
            correction = to_usage(row, usage.total, bill, catalog.price_version)
            self._services.accounting.enforcer.settle(correction)
