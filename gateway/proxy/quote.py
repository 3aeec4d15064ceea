"""The worst that an attempt can cost, as a function of its output cap."""

from datetime import datetime

from gateway.budgets.budget import Amount
from gateway.catalog.models import ModelFacts
from gateway.catalog.pricing import Bill, Item, Rates, price
from gateway.catalog.usage import Terms, Tokens
from gateway.config.schema import Allowances
from gateway.dialects.base import Request


class Quote:
    """All input in the dearest class that it can fall in, and all output likewise."""

    def __init__(
        self,
        request: Request,
        model: ModelFacts,
        input_tokens: int,
        allowances: Allowances,
        now: datetime,
    ) -> None:
        survey = request.survey
        self._model = model.target.model
        self._answers = request.answers
        # It may be served at the standard tier whatever it asks, and be shorter than its bound.
        choices = [
            model.tariff.rates(now, terms, length)
            for terms in {Terms(), survey.terms}
            for length in (0, input_tokens)
        ]
        self._rates = rates = {name: max(c.get(name, 0) for c in choices) for name in choices[0]}
        self.priced = "output" in rates or (bool(rates) and not request.answers)

        reading = _dearest(
            rates,
            "input",
            cache_read=True,
            cache_write=survey.writes_cache,
            cache_write_1h=survey.writes_cache_1h,
            cache_write_12h=survey.writes_cache_12h,
            input_audio=survey.audio_in,
        )
        self._writing = _dearest(rates, "output", reasoning=True, output_audio=survey.audio_out)
        self._counts = {"input": input_tokens, reading: input_tokens}
        if reading in ("cache_write_1h", "cache_write_12h"):
            self._counts["cache_write"] = input_tokens
        if survey.web_search:
            searches = survey.max_web_searches
            self._counts["web_searches"] = allowances.web_searches if searches is None else searches
        if survey.file_search:
            self._counts["file_searches"] = allowances.web_searches

    def tokens(self, cap: int) -> Tokens:
        output = cap * self._answers
        return Tokens(**self._counts, **{"output": output, self._writing: output})

    def bill(self, cap: int) -> Bill:
        return price([Item(self._model, self.tokens(cap), self._rates)])

    def amount(self, cap: int) -> Amount:
        tokens = self._counts["input"] + cap * self._answers
        return Amount(self.bill(cap).cost_nanos or 0, tokens, steps=1)


def _dearest(rates: Rates, plain: str, **possible: bool) -> str:
    names = [plain, *(name for name, can_apply in possible.items() if can_apply)]
    return max(names, key=lambda name: rates.get(name, 0))
