"""The worst that an attempt can cost, as a function of its output cap."""

from datetime import datetime

from gateway.budgets.budget import Amount
from gateway.catalog.models import ModelFacts
from gateway.catalog.pricing import Bill, Item, Rates, price
from gateway.catalog.usage import Tokens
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
        self._rates = rates = model.tariff.highest(now, survey.terms, input_tokens, survey.in_batch)
        self._worst: dict[int, tuple[Tokens, Bill]] = {}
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

    def worst(self, cap: int) -> tuple[Tokens, Bill]:
        if cap not in self._worst:
            output = cap * self._answers
            tokens = Tokens(**self._counts, **{"output": output, self._writing: output})
            self._worst[cap] = tokens, price([Item(self._model, tokens, self._rates)])
        return self._worst[cap]

    def amount(self, cap: int) -> Amount:
        tokens, bill = self.worst(cap)
        return Amount(bill.cost_nanos or 0, tokens.input + tokens.output, 1)


def _dearest(rates: Rates, dearest: str, **possible: bool) -> str:
    for name, can_apply in possible.items():
        if can_apply and rates.get(name, 0) > rates.get(dearest, 0):
            dearest = name
    return dearest
