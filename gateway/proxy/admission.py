"""Decides an attempt's output cap, and holds its worst case against the team's budgets."""

import asyncio
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from gateway.budgets.budget import Amount, Standing, Unit
from gateway.budgets.memory import Hold
from gateway.catalog.counting import PromptSize
from gateway.config.loader import Target
from gateway.errors import CallError
from gateway.providers.base import ExactSize
from gateway.proxy import refusals
from gateway.proxy.call import Call
from gateway.proxy.quote import Quote
from gateway.proxy.services import Services
from policies.caps import Cap, CapAsk, CapRule, CapTooLow, choose_cap, fit_cap

_SPARE = 10
"""A byte bound is good enough while this many such holds would fit in what is free."""


@dataclass(frozen=True)
class Ticket:
    """Leave to send one attempt. Whoever has it must settle its hold."""

    started_at: datetime
    cap: int
    size: PromptSize
    if_interrupted: Quote
    """What is charged if the gateway dies before it knows better."""
    hold: Hold
    bounded: bool
    """Whether a hard budget depends on the hold."""


class Admission:
    def __init__(self, services: Services, call: Call, target: Target, exact: ExactSize | None):
        self._services = services
        self._call = call
        self._request = call.request
        self._exact = exact is not None
        self.model = model = services.catalog.facts(target)
        if exact:
            window = min(exact.context_window, model.context_window or exact.context_window)
            self.model = replace(model, context_window=window, overflows_past=window - 1)
            self._size = PromptSize.exact(exact.input_tokens)
        else:
            self._size = services.counter.bound(self._request.survey, model)
            if self._request.may_outgrow_window:
                self.model = replace(model, context_window=None, overflows_past=None)

    async def reserve(self, ceiling: int | None = None) -> Ticket:
        """`ceiling` is a cap that the provider has turned down anything above."""
        services, team = self._services, self._call.team
        deadline = asyncio.get_running_loop().time() + services.config.timeouts.budget_wait
        while True:
            now = datetime.now(UTC)
            budgets = [budget for budget in services.directory.budgets_of(team) if budget.hard]
            standings = services.store.standings(budgets, now)
            quote = self._quote(self._most(), now)
            self._require_price(quote, standings)
            if self._size.counted is None and self._near_a_limit(quote, standings, ceiling):
                await self._count()
                continue
            self._refuse_overflow()
            cap = self._fit(self._choose_cap(ceiling, self._room()), quote, standings)
            held = services.store.reserve(team, quote.amount(cap), budgets, now)
            if isinstance(held, Hold):
                # With no ceiling to keep, an attempt in doubt is better charged its likely input.
                doubt = quote if budgets else self._quote(self._size.likely, now)
                return Ticket(now, cap, self._size, doubt, held, bool(budgets))
            try:
                async with asyncio.timeout_at(deadline):
                    await services.store.next_settlement(team)
            except TimeoutError:
                raise refusals.budget_busy(held) from None

    def _quote(self, input_tokens: int, now: datetime) -> Quote:
        allowances = self._services.config.allowances
        return Quote(self._request, self.model, input_tokens, allowances, now)

    def _most(self) -> int:
        """One pass of a model reads no more than its window. Tools and batches take several."""
        one_pass = self._request.answers and not self._request.survey.provider_tools
        limit = self.model.overflows_past if one_pass else None
        return min(self._size.most, limit or self._size.most)

    def _room(self) -> int | None:
        window = self.model.context_window
        # An allowance is a worst case for money, and would shorten answers for nothing here.
        size = self._size.likely if self._request.survey.hides_input else self._size.most
        return window and window - size

    def _near_a_limit(self, quote: Quote, standings: list[Standing], ceiling: int | None) -> bool:
        cap = self._choose_cap(ceiling, room=None).tokens
        window = self.model.context_window
        if window and self._size.most + cap > window:
            return True
        amount = quote.amount(cap) if standings else Amount()
        return any(_SPARE * amount.of(each.budget.unit) > each.free for each in standings)

    async def _count(self) -> None:
        survey, call = self._request.survey, self._call
        self._size = await self._services.counter.count(lambda: call.prompt, survey, self.model)

    def _refuse_overflow(self) -> None:
        limit, window = self.model.overflows_past, self.model.context_window
        if limit is not None and window and self._size.least > limit:
            tokens = max(self._size.least, self._size.likely)
            raise self._request.dialect.overflow(tokens, window)

    def _require_price(self, quote: Quote, standings: list[Standing]) -> None:
        for standing in standings:
            if standing.budget.unit is Unit.USD and not quote.priced:
                raise refusals.model_unpriced(self.model.target, standing.budget)

    def _choose_cap(self, ceiling: int | None, room: int | None) -> Cap:
        request, model, configured = self._request, self.model, self._services.config.max_tokens
        if not request.answers:
            return Cap(0, 0)
        ask = CapAsk(
            asked=request.cap,
            thinking_budget=0 if self._exact else request.thinking_budget,
            reasoning=request.reasoning or model.reasoning,
            output_limit=ceiling or model.max_output_tokens,
            room=room,
            room_is_exact=self._exact,
        )
        try:
            return choose_cap(ask, CapRule(configured.default, configured.limit, configured.floor))
        except CapTooLow:
            message = (
                f"This gateway limits max_tokens to {configured.limit}, which leaves no room after "
                f"a thinking budget of {request.thinking_budget}. Lower thinking.budget_tokens."
            )
            raise CallError(400, "max_tokens_limit", message, param="thinking") from None

    def _fit(self, cap: Cap, quote: Quote, standings: list[Standing]) -> int:
        """Against settled spend only: one caller's load never shortens another's answer."""
        return min((_fit_to(each, cap, quote) for each in standings), default=cap.tokens)


def _fit_to(standing: Standing, cap: Cap, quote: Quote) -> int:
    def cost(tokens: int) -> int:
        return quote.amount(tokens).of(standing.budget.unit)

    if (fitted := fit_cap(cap, cost, standing.left)) is None:
        raise refusals.budget_exceeded(standing, cost(cap.floor))
    return fitted
