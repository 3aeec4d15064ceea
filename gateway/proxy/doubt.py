"""The one rule for an attempt whose bill the provider did not report.

It is charged the most that it can have cost, given what the gateway saw of it. When a gateway
stops, all its calls fall under the rule at once, and their caps would add up to many times the
bill. Those are charged about twice what such calls usually cost. The rest of the most that they
can have cost stays on their budgets, as doubt, until the provider's bill settles it.
"""

import math
from typing import Any

from msgspec.structs import replace

from gateway.budgets.budget import Unit
from gateway.catalog.counting import ESTIMATE_MARGIN
from gateway.catalog.models import Catalog, Priced
from gateway.catalog.pricing import Bill
from gateway.catalog.usage import Terms, Tokens, Usage
from gateway.dialects.base import Request, UsageTracker
from gateway.errors import Work
from gateway.ledger.row import usage_fields
from gateway.proxy.call import Call
from gateway.proxy.reserve import Quoter, Reservation
from gateway.proxy.services import Services
from gateway.text import as_label

TOKENS_PER_S = 300
"""How fast a model is taken to write while nothing shows."""
UNKNOWN_ANSWER_TOKENS = 2_048
"""For an answer that a crash cuts, where there are too few earlier ones to go by."""
GROWTH = 3
"""An interrupted answer is charged at least this many times what was seen of it."""

_HIDE_REASONING = ("openai", "anthropic", "gemini")


class Doubt:
    def __init__(
        self,
        services: Services,
        call: Call,
        request: Request,
        quoter: Quoter,
        reservation: Reservation,
        tracker: UsageTracker,
    ) -> None:
        self._services = services
        self._call = call
        self._request = request
        self._quoter = quoter
        self._reservation = reservation
        self._tracker = tracker
        self._model = reservation.sizing.model
        self._most_output = reservation.cap * request.answers
        self._usual = services.recent.usual(call.team, self._model.target)

    def most(self, work: Work, elapsed_s: float, all_shown: bool) -> dict[str, Any]:
        """The row's usage. `all_shown` says that the answer's text came as it was written."""
        tracker, request, model = self._tracker, self._request, self._model
        output = self._most_output if work is Work.MAY_GO_ON else 0
        if work is Work.STOPPED:
            output = math.ceil(tracker.output_seen * ESTIMATE_MARGIN * model.family.token_ratio)
            reasons = request.reasoning or model.reasoning
            if not all_shown or (reasons and model.family.vendor in _HIDE_REASONING):
                output += math.ceil(elapsed_s * TOKENS_PER_S)
        output = min(output, self._most_output)
        if output and not self._reservation.quote.is_one_pass:
            at, tokens = self._reservation.hold.started_at, self._reservation.sizing.high_estimate()
            quote = self._quoter.quote(self._reservation.quote.features, at, tokens)
            worst = quote.worst(-(-output // request.answers))
            if worst[1].cost_nanos is not None:
                return self._fields(*worst, quote.terms_in_doubt())
        usage = self._reported(output) or self._unreported(
            self._reservation.sizing.high_estimate(), 0, output
        )
        return self._fields(usage.total, self._price(usage), usage.terms)

    def at_shutdown(self) -> dict[str, Any]:
        return self.if_killed() if self._usual else self.most(Work.MAY_GO_ON, 0, all_shown=False)

    def if_killed(self) -> dict[str, Any]:
        """It is worked out for every call, so it reads nothing of the prompt."""
        tracker, reservation, usual = self._tracker, self._reservation, self._usual
        output = self._most_output
        if usual or tracker.usage or tracker.output_seen:
            expected = 2 * usual.output if usual else UNKNOWN_ANSWER_TOKENS
            output = min(output, max(expected, GROWTH * tracker.output_seen))
        usage = self._reported(output) or self._unreported(*self._likely_input(), output)
        if reservation.quote.added_tokens:  # As if its tools ran twice.
            added = 2 * (usage.tokens.input + self._services.config.allowances.provider_tool)
            usage = replace(usage, tokens=usage.tokens + Tokens(input=added))
        tokens, bill = usage.total, self._price(usage)
        if not reservation.hold.amounts:
            return self._fields(tokens, bill, usage.terms)

        most_tokens, most = reservation.quote.worst(reservation.cap)
        if reservation.quote.is_one_pass and (whole := self._reported(self._most_output)):
            most_tokens, most = whole.total, self._price(whole)
        if (bill.cost_nanos or 0) > (most.cost_nanos or 0):
            tokens, bill = most_tokens, most
        fields = self._fields(tokens, bill, usage.terms)
        if reservation.held(Unit.USD) is not None:
            fields["doubt_nanos"] = (most.cost_nanos or 0) - (bill.cost_nanos or 0)
        if reservation.held(Unit.TOKENS) is not None:
            rest = most_tokens.input + most_tokens.output - tokens.input - tokens.output
            fields["doubt_tokens"] = max(0, rest)
        return fields

    def _likely_input(self) -> tuple[int, int]:
        """Fresh and cached. Twice the usual share is taken to be fresh."""
        sizing, usual, guessed = (
            self._reservation.sizing,
            self._usual,
            self._call.traits.input_tokens,
        )
        if sizing.size.precise:
            tokens = sizing.size.likely
        else:
            ratio = usual.input_ratio if usual else self._model.family.token_ratio
            tokens = min(math.ceil(guessed * ratio * ESTIMATE_MARGIN), sizing.most)
        cached = int(tokens * max(0, 2 * usual.cached_share - 1)) if usual else 0
        return tokens - cached, cached

    def _reported(self, output: int) -> Usage | None:
        if (usage := self._tracker.usage) is None or not usage.tokens.input:
            return None
        quote, terms = self._reservation.quote, usage.terms
        if terms.tier is None or (quote.features.terms.normal().tier and not terms.normal().tier):
            terms = Terms(quote.terms_in_doubt().tier, terms.region)  # It may yet have said so.
        more = quote.in_highest_classes(0, max(0, output - usage.tokens.output))
        return replace(usage, tokens=usage.tokens + more, terms=terms)

    def _unreported(self, fresh: int, cached: int, output: int) -> Usage:
        quote, partial = self._reservation.quote, self._tracker.usage
        tokens = quote.in_highest_classes(
            fresh, max(output, partial.tokens.output if partial else 0)
        )
        if cached:
            tokens = replace(tokens, input=fresh + cached, cache_read=cached)
        terms = quote.terms_in_doubt()
        return Usage(tokens, terms=Terms(self._tracker.tier or terms.tier, terms.region))

    def _price(self, usage: Usage) -> Bill:
        return price_attempt(self._services.catalog, self._reservation, usage).bill

    def _fields(self, tokens: Tokens, bill: Bill, terms: Terms) -> dict[str, Any]:
        return {**usage_fields(tokens, bill), **terms_fields(terms), "estimated": True}


def price_attempt(catalog: Catalog, reservation: Reservation, usage: Usage) -> Priced:
    """Under a hard dollar budget, what has no rate is charged the highest that it could have."""
    model, at = reservation.sizing.model, reservation.hold.started_at
    priced = catalog.price(model, usage, at)
    if priced.bill.cost_nanos is None and reservation.held(Unit.USD) is not None:
        return catalog.price(model, usage, at, reservation.quote.stand_in(usage.tokens.input))
    return priced


def terms_fields(terms: Terms) -> dict[str, Any]:
    return {
        "service_tier": terms.tier and as_label(terms.tier),
        "region": as_label(terms.region or ""),
    }
