"""The pipeline's two questions to the budgets: may this attempt go, and here is what it cost."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime, tzinfo
from enum import Enum, auto
from itertools import count
from typing import NamedTuple

from gateway.budgets.budget import Amount, Budget, BudgetStatus, Unit
from gateway.budgets.counter_sync import CounterSync
from gateway.budgets.hold import Hold
from gateway.budgets.meter import BudgetCounter, Meter
from gateway.budgets.queue import QueuePosition
from gateway.budgets.rate_limit import Rate, RateLimit, RateLimitStatus
from gateway.budgets.scope import Attribution
from gateway.budgets.stores.base import Claim, Level, ReserveReply, ReserveStatus, Store
from gateway.budgets.sums import Spend
from gateway.config.schema import RedisOptions
from gateway.errors import StoreUnavailable
from gateway.ledger.journal.writer import Journal
from gateway.ledger.row import Row


class HoldRequest(NamedTuple):
    attribution: Attribution
    budgets: Sequence[Budget]
    amount: Amount
    wanted: dict[RateLimit, int]
    spare: int = 1
    """Grant it only if this many such amounts would fit."""


class HoldResult(Enum):
    GRANTED = auto()
    REFUSED = auto()
    NOT_READY = auto()
    STORE_DOWN = auto()


class BudgetEnforcer:
    def __init__(
        self, journal: Journal, store: Store, sync: CounterSync, zone: tzinfo, options: RedisOptions
    ) -> None:
        self._journal = journal
        self._store = store
        self.is_remote = store.is_remote
        self._sync = sync
        self._zone = zone
        self._options = options
        self._ids = count(1)
        self.queue = sync.queue

    async def reserve(
        self, request: HoldRequest, now: datetime, place: QueuePosition
    ) -> tuple[HoldResult, Hold]:
        """One round trip at most. A hold that is not granted only tells where things stand."""
        counters = {
            budget: counter
            for budget in request.budgets
            if (counter := Meter.of(budget, self._zone).counter(request.attribution, now))
        }
        amounts = {c: n for b, c in counters.items() if b.hard and (n := request.amount.of(b.unit))}
        if behind := place.behind_on(amounts):
            return await self._look(
                Hold("", now, counters, {}, {}, blocked_on=behind), request, place
            )
        hold = Hold(str(next(self._ids)), now, counters, amounts, request.wanted)
        is_limited = counters or request.wanted
        answer = await self._ask_store(hold, request, place) if is_limited else HoldResult.GRANTED
        # Only a hard budget is worth refusing a call for want of the store.
        if answer in (HoldResult.NOT_READY, HoldResult.STORE_DOWN) and (
            not amounts or (self._options.fail_open and answer is HoldResult.STORE_DOWN)
        ):
            answer = HoldResult.GRANTED
        if answer is HoldResult.GRANTED:
            self._sync.live[hold.id] = hold
        return answer, hold

    def settle(self, row: Row, hold: Hold | None = None) -> None:
        """Record a row and end its hold, with no await, so that no cancellation can split it."""
        if numbered := self._journal.settle(row):
            self._sync.add(Spend.of(numbered), hold)
        elif hold:
            self.let_go(hold)

    def let_go(self, hold: Hold) -> None:
        """End a hold that has no row."""
        self._sync.let_go(hold)

    async def released(self, hold: Hold) -> None:
        """Wait for the store to know, so that the next attempt or call does not meet this hold."""
        if (hold.counters or hold.wanted) and not self._sync.store_down:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._options.timeout):
                    await hold.released.wait()

    def held_by_batches(self, counter: BudgetCounter) -> int:
        generation = self._sync.joined.get(counter.meter, "")
        return self._sync.batch_holds.held_on(counter.key(generation), self._sync.states)

    async def read(self, counters: Sequence[BudgetCounter]) -> dict[BudgetCounter, Level]:
        """Those whose meter is not built are left out."""
        joined = self._sync.joined
        keys = {c: c.key(joined[c.meter]) for c in counters if c.meter in joined}
        levels = await self._store.read(list(keys.values())) if keys else []
        return dict(zip(keys, levels, strict=True))

    async def _look(
        self, hold: Hold, request: HoldRequest, place: QueuePosition
    ) -> tuple[HoldResult, Hold]:
        """It is not this call's turn. It takes nothing, and learns if waiting is any use."""
        await self._ask_store(hold, request, place)
        return HoldResult.REFUSED, hold

    async def _ask_store(
        self, hold: Hold, request: HoldRequest, place: QueuePosition
    ) -> HoldResult:
        sync, joined = self._sync, self._sync.joined
        if sync.store_down:
            return HoldResult.STORE_DOWN
        generations = {counter.meter: joined.get(counter.meter, "") for counter in hold.amounts}
        if not all(generations.values()):
            return HoldResult.NOT_READY
        claims = _claims(hold, joined, request.spare, place)
        sync.reserving.add(hold.id)
        try:
            verdict = await self._store.reserve(
                self._journal.gateway_id,
                hold.id,
                {meter.name: generation for meter, generation in generations.items()},
                [*claims.values(), *hold.places()],
                hold.takes(),
                int(hold.started_at.timestamp() * 1000),
            )
        except StoreUnavailable:
            sync.look_soon()
            return HoldResult.STORE_DOWN
        finally:
            sync.reserving.discard(hold.id)
        # If a meter was rebuilt meanwhile, this gateway has joined it without this hold.
        rebuilt = not generations.items() <= sync.joined.items()
        if rebuilt or verdict.outcome is ReserveStatus.NOT_READY:
            return HoldResult.NOT_READY
        _note_statuses(hold, list(claims), verdict)
        if verdict.outcome is ReserveStatus.GRANTED:
            return HoldResult.GRANTED
        full = [
            counter
            for (counter, claim), level in zip(claims.items(), verdict.levels, strict=False)
            if claim.amount and sum(level) + claim.need > claim.limit
        ]
        hold.blocked_on = place.counter if place.counter in full else next(iter(full), None)
        return HoldResult.REFUSED


def _claims(
    hold: Hold, joined: Mapping[Meter, str], spare: int, place: QueuePosition
) -> dict[BudgetCounter, Claim]:
    """Budgets can share a counter. The tightest hard one then sets its limit."""
    claims = {}
    for budget, counter in sorted(hold.counters.items(), key=lambda p: (p[0].hard, -p[0].amount)):
        if generation := joined.get(counter.meter):
            amount = hold.amounts.get(counter, 0)
            need = amount if budget.unit is Unit.STEPS else amount * spare
            expires_s = counter.expires_s(hold.started_at)
            claims[counter] = Claim(
                *(counter.key(generation), amount, need, budget.amount, expires_s),
                arrived_ms=place.arrived_ms,
                queues=bool(amount) and counter == place.counter,
            )
    return claims


def _note_statuses(hold: Hold, counters: list[BudgetCounter], verdict: ReserveReply) -> None:
    levels = dict(zip(counters, verdict.levels, strict=False))
    for budget, counter in hold.counters.items():
        if (level := levels.get(counter)) is not None:
            subject, spent = counter.subject, level.spent + level.doubt
            hold.statuses.append(
                BudgetStatus(budget, subject, counter.window, spent, level.held, level.doubt)
            )
    if not hold.wanted:
        return
    places, buckets = iter(verdict.levels[len(counters) :]), iter(verdict.used)
    for limit, wanted in hold.wanted.items():
        used = next(places).held if limit.rate is Rate.IN_FLIGHT else next(buckets)
        hold.rate_statuses.append(RateLimitStatus(limit, used, wanted))
