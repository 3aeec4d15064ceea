"""Decides an attempt's output cap, and holds its worst case against every budget that applies."""

import time
from collections.abc import Sequence
from datetime import UTC, datetime

import msgspec
from msgspec.structs import replace

from gateway.accounting.accountant import Answer, Ask
from gateway.accounting.hold import Hold
from gateway.budgets.budget import Amount, Budget, Standing, Unit, share_used
from gateway.budgets.rate_limit import Rate, RateLimit, one_request
from gateway.catalog.counting import PromptSize
from gateway.catalog.models import ModelFacts
from gateway.config.loader import Target
from gateway.providers.base import Outbound
from gateway.proxy import refusals
from gateway.proxy.call import Call
from gateway.proxy.quote import Quote
from gateway.proxy.services import Services
from gateway.proxy.sizing import Sizing
from policies.caps import Cap, fit_cap

_SPARE = 10
"""A byte bound is good enough while this many such holds would fit in what is free."""


class Ticket(msgspec.Struct, frozen=True):
    """Leave to send one attempt. Whoever has it must settle its hold."""

    hold: Hold
    cap: int
    size: PromptSize
    worst: Quote
    """What was held under a hard budget, and what is charged if the gateway dies."""


async def admit_for_nothing(services: Services, call: Call, target: Target) -> Hold:
    """An answer that costs nothing is still a request, and a step of its run."""
    facts, directory = call.facts(target), services.directory
    limits = [] if call.trail.paced else directory.limits_for(facts)
    ask = Ask(facts, directory.budgets_for(facts), Amount(steps=1), one_request(limits))
    answer, hold = await services.books.accountant.reserve(ask, datetime.now(UTC))
    if answer is Answer.GRANTED:
        return hold
    if answer is not Answer.REFUSED:
        raise refusals.store_down() if answer is Answer.STORE_DOWN else refusals.rebuilding()
    if any(pace.wait_s for pace in hold.paces):
        raise refusals.rate_limited(hold, call.request.dialect)
    for standing in hold.standings:
        if standing.budget.hard and standing.budget.unit is Unit.STEPS and standing.left < 1:
            services.books.watch.refused(hold, standing, 1)
            raise refusals.budget_exceeded(hold, standing, 1, 0)
    raise refusals.budget_busy(hold, ask.amount)


class Admission:
    def __init__(self, services: Services, call: Call, model: ModelFacts, outbound: Outbound):
        self._services = services
        self._call = call
        self._facts = call.facts(model.target)
        self._request = outbound.request
        self._sizing = Sizing(
            services.counter,
            services.config.max_tokens,
            call,
            model,
            outbound.request,
            outbound.size,
        )
        self.model = self._sizing.model

    async def reserve(self, ceiling: int | None = None) -> Ticket:
        """`ceiling` is a cap that the provider has turned down anything above.

        Far from any limit this asks the store once. Near one, each refusal says where the budgets
        stand, and the next try has a counted prompt, a fitted cap, or fewer holds in its way.
        """
        services, sizing, accountant = self._services, self._sizing, self._services.books.accountant
        began, patience_s = time.monotonic(), services.config.timeouts.budget_wait
        refused: Hold | None = None
        await sizing.check_window(ceiling)
        while True:
            now, budgets = datetime.now(UTC), services.directory.budgets_for(self._facts)
            quote = self._quote(budgets, now)
            cap = self._fit(sizing.cap(ceiling), quote, refused)
            spare = 1 if sizing.counted else _SPARE
            ask = Ask(self._facts, budgets, quote.amount(cap), self._wanted(), spare)
            answer, hold = await accountant.reserve(ask, now)
            if answer is Answer.GRANTED:
                self._call.trail.paced = True
                self._note_budget_used(hold)
                return Ticket(hold, cap, sizing.size, quote)
            if answer is Answer.STORE_DOWN:
                raise refusals.store_down()
            if answer is Answer.REFUSED:
                refused = hold
                if any(pace.wait_s for pace in hold.paces):
                    raise refusals.rate_limited(hold, self._call.request.dialect)
                if not sizing.counted:
                    await sizing.count()
                    continue
                if self._fit(sizing.cap(ceiling), quote, hold) < cap:
                    continue
            waited_s = time.monotonic() - began
            if waited_s >= patience_s or not await accountant.pause(waited_s):
                busy = answer is Answer.REFUSED
                raise refusals.budget_busy(hold, ask.amount) if busy else refusals.rebuilding()

    def _note_budget_used(self, hold: Hold) -> None:
        """The policy in force may not ask for it, but one that is replayed later may."""
        traits = self._call.traits
        if traits.budget_used is None and not traits.outage:
            used = share_used((standing.budget, standing.spent) for standing in hold.standings)
            self._call.traits = replace(traits, budget_used=used)

    def _quote(self, budgets: Sequence[Budget], now: datetime) -> Quote:
        hard = [budget for budget in budgets if budget.hard]
        # With no ceiling to keep, an attempt in doubt is better charged its likely input.
        tokens = self._sizing.most if hard else self._sizing.size.likely
        quote = Quote(self._request, self.model, tokens, self._services.config.allowances, now)
        for budget in hard:
            if budget.unit is Unit.USD and not quote.priced:
                raise refusals.model_unpriced(self.model.target, budget)
        return quote

    def _wanted(self) -> dict[RateLimit, int]:
        """A retry or a fallback is not a second request."""
        wanted = {
            Rate.REQUESTS: int(not self._call.trail.paced),
            Rate.TOKENS: self._sizing.size.likely,
            Rate.IN_FLIGHT: 1,
        }
        limits = self._services.directory.limits_for(self._facts)
        return {limit: wanted[limit.rate] for limit in limits if wanted[limit.rate]}

    def _fit(self, cap: Cap, quote: Quote, refused: Hold | None) -> int:
        """Against settled spend only: one caller's load never shortens another's answer."""
        if refused is None:
            return cap.tokens
        hard = (standing for standing in refused.standings if standing.budget.hard)
        return min((self._fit_to(each, cap, quote, refused) for each in hard), default=cap.tokens)

    def _fit_to(self, standing: Standing, cap: Cap, quote: Quote, refused: Hold) -> int:
        def cost(tokens: int) -> int:
            return quote.amount(tokens).of(standing.budget.unit)

        if (fitted := fit_cap(cap, cost, standing.left)) is None:
            self._services.books.watch.refused(refused, standing, cost(cap.floor))
            allowed = self._sizing.size.allowed
            raise refusals.budget_exceeded(refused, standing, cost(cap.floor), allowed)
        return fitted
