"""Decides an attempt's output cap, and holds its worst case against every budget that applies."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

import msgspec
from msgspec.structs import replace

from gateway.budgets.budget import Amount, Budget, BudgetStatus, Unit, share_used
from gateway.budgets.enforcer import HoldRequest
from gateway.budgets.hold import Hold
from gateway.budgets.rate_limit import Rate, RateLimit, one_request
from gateway.catalog.models import Catalog, ModelInfo
from gateway.catalog.prompt import RequestFeatures
from gateway.config.loader import Target
from gateway.config.schema import Allowances
from gateway.dialects.base import Request
from gateway.providers.base import Outbound
from gateway.proxy import refusals, request_limits
from gateway.proxy.call import Call
from gateway.proxy.quote import Quote
from gateway.proxy.services import Services
from gateway.proxy.sizing import Sizing
from gateway.proxy.waiting import Waiter
from policies.caps import DEFAULT_CAP, Cap, fit_cap

_SPARE = 10
"""A byte bound is good enough while this many such holds would fit in what is free."""


class Reservation(msgspec.Struct, frozen=True):
    """A granted reservation for one attempt. Whoever has it must settle its hold."""

    hold: Hold
    cap: int
    sizing: Sizing
    quote: Quote

    def held(self, unit: Unit) -> int | None:
        """None if no hard budget counts in this unit."""
        is_held = any(budget.hard and budget.unit is unit for budget in self.hold.counters)
        return self.quote.amount(self.cap).of(unit) if is_held else None


async def admit_for_nothing(services: Services, call: Call, target: Target) -> Hold:
    """An answer that costs nothing is still a request, and a step of its run."""
    attribution, directory = call.attribution(target), services.directory
    limits = [] if call.trail.rate_counted else directory.limits_for(attribution)
    ask = HoldRequest(
        attribution, directory.budgets_for(attribution), Amount(steps=1), one_request(limits)
    )
    with Waiter(services, call.request.dialect) as waiter:
        while True:
            granted, hold = await waiter.ask(ask, datetime.now(UTC))
            if granted:
                return hold
            for status in hold.statuses:
                if status.budget.hard and status.left < ask.amount.of(status.budget.unit):
                    services.accounting.monitor.refused(hold, status, 1)
                    raise refusals.budget_exceeded(hold, status, 1, 0)
            await waiter.wait(hold, ask.amount)


class Quoter:
    """Makes the quotes of one request at one model. Calls, batches and dry runs all use it."""

    def __init__(
        self, catalog: Catalog, allowances: Allowances, request: Request, sizing: Sizing
    ) -> None:
        self._catalog = catalog
        self._allowances = allowances
        self._request = request
        self._sizing = sizing

    def limited(self, is_held: bool, now: datetime) -> RequestFeatures:
        """The request's survey, with the limits that go with it."""
        model = self._sizing.model
        features = request_limits.within_cap(self._request.features, self._sizing.rule.limit)
        if not is_held:
            return features
        if model.resold and not model.tariff.is_configured(now) and self._request.answers:
            others = (self._catalog.beside(model, name) for name in features.other_models)
            features = request_limits.with_max_price(features, [model, *others], now)
        return request_limits.bounded(features, self._allowances)

    def quote(
        self, features: RequestFeatures, now: datetime, input_tokens: int | None = None
    ) -> Quote:
        tokens = self._sizing.most if input_tokens is None else input_tokens
        model, answers = self._sizing.model, self._request.answers
        return Quote(self._catalog, self._allowances, model, features, answers, tokens, now)


def require_price(quote: Quote, cap: int, budgets: Sequence[Budget]) -> None:
    in_dollars = next((each for each in budgets if each.hard and each.unit is Unit.USD), None)
    if in_dollars and (unpriced := quote.unpriced(cap)):
        raise refusals.model_unpriced(unpriced, in_dollars)


class Admission:
    def __init__(self, services: Services, call: Call, model: ModelInfo, outbound: Outbound):
        self._services = services
        self._call = call
        self._attribution = call.attribution(model.target)
        self._request = request = outbound.request
        accounting, config = services.accounting, services.config
        kv = None if accounting.store_down else accounting.kv
        self._sizing = Sizing(
            services.counter, config.max_tokens, call, model, request, outbound.size, kv
        )
        self.quoter = Quoter(services.catalog, config.allowances, request, self._sizing)

    async def reserve(self, ceiling: int | None = None) -> Reservation:
        """`ceiling` is a cap that the provider has turned down anything above.

        Far from any limit this asks the store once. Near one, each refusal says where the budgets
        stand, and the next try has a counted prompt, lower limits, or fewer holds in its way.
        """
        sizing, refused = self._sizing, None
        with Waiter(self._services, self._call.request.dialect) as waiter:
            await sizing.check_window(ceiling)
            while True:
                now, budgets = (
                    datetime.now(UTC),
                    self._services.directory.budgets_for(self._attribution),
                )
                quote, cap = self._fit(sizing.cap(ceiling), budgets, now, refused)
                amount, spare = quote.amount(cap), 1 if sizing.counted else _SPARE
                ask = HoldRequest(self._attribution, budgets, amount, self._wanted(), spare)
                granted, hold = await waiter.ask(ask, now)
                if granted:
                    self._call.trail.rate_counted = True
                    self._note_budget_used(hold)
                    return Reservation(hold, cap, sizing, quote)
                refused = hold
                if not sizing.counted:
                    await sizing.count()
                elif not any(each.left < amount.of(each.budget.unit) for each in _hard(hold)):
                    await waiter.wait(hold, amount)

    def _note_budget_used(self, hold: Hold) -> None:
        """The policy in force may not ask for it, but one that is replayed later may."""
        traits = self._call.traits
        if traits.budget_used is None and not traits.outage:
            used = share_used((status.budget, status.spent) for status in hold.statuses)
            self._call.traits = replace(traits, budget_used=used)

    def _wanted(self) -> dict[RateLimit, int]:
        """A retry or a fallback is not a second request."""
        wanted = {
            Rate.REQUESTS: int(not self._call.trail.rate_counted),
            Rate.TOKENS: self._sizing.size.likely,
            Rate.IN_FLIGHT: 1,
        }
        limits = self._services.directory.limits_for(self._attribution)
        return {limit: wanted[limit.rate] for limit in limits if wanted[limit.rate]}

    def _fit(
        self, cap: Cap, budgets: Sequence[Budget], now: datetime, refused: Hold | None
    ) -> tuple[Quote, int]:
        """Against settled spend only: one caller's load never shortens another's answer."""
        is_held = any(budget.hard and budget.unit is not Unit.STEPS for budget in budgets)
        quote = self.quoter.quote(self.quoter.limited(is_held, now), now)
        require_price(quote, cap.tokens, budgets)
        if refused is None or _fitted(quote, cap, refused) == cap.tokens:
            return quote, cap.tokens
        for quote in self._cheaper(quote, cap, now):  # noqa: B020
            fitted = _fitted(quote, cap, refused)
            if fitted is not None and fitted >= min(cap.tokens, DEFAULT_CAP):
                break
        if fitted is not None:
            return quote, fitted
        least = quote.amount(cap.floor)
        status = next(each for each in _hard(refused) if each.left < least.of(each.budget.unit))
        needed, allowed = (
            least.of(status.budget.unit),
            quote.added_tokens + self._sizing.size.allowed,
        )
        self._services.accounting.monitor.refused(refused, status, needed)
        raise refusals.budget_exceeded(refused, status, needed, allowed)

    def _cheaper(self, quote: Quote, cap: Cap, now: datetime) -> Iterator[Quote]:
        model = self._sizing.model
        standard = self.quoter.quote(request_limits.in_standard_tier(quote.features, model), now)
        yield (
            quote := standard if standard.amount(cap.tokens) < quote.amount(cap.tokens) else quote
        )
        for features in request_limits.tighter(quote.features, self._request, model):
            yield self.quoter.quote(features, now)


def _hard(hold: Hold) -> list[BudgetStatus]:
    return [status for status in hold.statuses if status.budget.hard]


def _fitted(quote: Quote, cap: Cap, refused: Hold) -> int | None:
    """None if not even the floor fits one of the budgets."""
    fitted = cap.tokens
    for status in _hard(refused):

        def cost(tokens: int, unit: Unit = status.budget.unit) -> int:
            return quote.amount(tokens).of(unit)

        if (most := fit_cap(cap, cost, status.left)) is None:
            return None
        fitted = min(fitted, most)
    return fitted
