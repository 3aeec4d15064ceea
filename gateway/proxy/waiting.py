"""Asks for a hold on a call's behalf, and waits in line while only other holds are in its way."""

import time
from datetime import datetime

from gateway.budgets.budget import Amount
from gateway.budgets.enforcer import HoldRequest, HoldResult
from gateway.budgets.hold import Hold
from gateway.dialects.base import Dialect
from gateway.errors import shutting_down
from gateway.proxy import refusals
from gateway.proxy.services import Services

SHORT_WAIT_S = 5
"""For what does not end with the calls under way: a rebuild of the counters, or a batch."""


class Waiter:
    """Keeps one call's place in line for as long as its block runs."""

    def __init__(self, services: Services, dialect: Dialect, most_s: float | None = None) -> None:
        self._enforcer = services.accounting.enforcer
        self._calls = services.calls
        self._dialect = dialect
        self._place = self._enforcer.queue.place()
        self._began = time.monotonic()
        self._patience_s = min(services.config.timeouts.budget_wait, most_s or float("inf"))
        self._not_ready_since: float | None = None

    def __enter__(self) -> "Waiter":
        return self

    def __exit__(self, *_: object) -> None:
        self._place.leave()

    async def ask(self, ask: HoldRequest, now: datetime) -> tuple[bool, Hold]:
        """Whether it is granted. Raises for a refusal that no smaller hold and no wait can mend."""
        while True:
            answer, hold = await self._enforcer.reserve(ask, now, self._place)
            if answer is HoldResult.STORE_DOWN:
                raise refusals.store_down()
            if answer is HoldResult.REFUSED and any(
                rate_status.wait_s for rate_status in hold.rate_statuses
            ):
                raise refusals.rate_limited(hold, self._dialect)
            if answer is not HoldResult.NOT_READY:
                self._not_ready_since = None
                return answer is HoldResult.GRANTED, hold
            self._not_ready_since = self._not_ready_since or time.monotonic()
            left_s = min(self._patience_s, SHORT_WAIT_S) + self._not_ready_since - time.monotonic()
            if left_s <= 0:
                raise refusals.rebuilding()
            await self._place.wait(None, left_s)

    async def wait(self, refused: Hold, amount: Amount) -> None:
        """Returns when it is time to ask again."""
        patience_s = self._patience_s
        if self._batches_block(refused, amount):
            patience_s = min(patience_s, SHORT_WAIT_S)
        left_s = self._began + patience_s - time.monotonic()
        if left_s <= 0 or not await self._place.wait(refused.blocked_on, left_s):
            raise refusals.budget_busy(refused, amount)
        if self._calls.draining:
            raise shutting_down()

    def _batches_block(self, refused: Hold, amount: Amount) -> bool:
        return any(
            each.left - self._enforcer.held_by_batches(refused.counters[each.budget])
            < amount.of(each.budget.unit)
            for each in refused.statuses
            if each.budget.hard
        )
