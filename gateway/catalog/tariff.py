"""One model's rates at any date, tier and prompt length: the list's, under the config's."""

from bisect import bisect_left
from collections.abc import Sequence
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import lru_cache

from gateway.catalog.price_list import DollarRates, Listing
from gateway.catalog.pricing import FEES, LISTED, Rates
from gateway.catalog.usage import BATCH, Terms
from gateway.config.schema import Discount, Price, RateCard
from gateway.money import to_nanos

_REGION_FACTORS = {"us": Decimal("1.1")}  # Anthropic's `inference_geo`.
_STANDARD = Terms()
_WRITTEN = ("output", "reasoning", "output_audio")


class Tariff:
    def __init__(
        self,
        listing: Listing | None,
        prices: Sequence[Price],
        usual: DollarRates,
        discounts: Sequence[Discount] = (),
    ) -> None:
        """`usual` gives the proportions of a configured price where there is no listing."""
        self._usual = usual
        self._discounts = sorted(discounts, key=lambda discount: discount.since or date.min)
        self._listing = listing
        self._prices = sorted(prices, key=lambda price: price.since or date.min)
        self._bands = lru_cache(maxsize=8)(self._resolve_bands)

    def rates(self, at: datetime, terms: Terms, input_tokens: int) -> Rates:
        """Empty if the model has no price. A prompt exactly at a threshold is not past it."""
        thresholds, rates = self._bands(int(at.timestamp()) // 60, terms)
        return rates[bisect_left(thresholds, input_tokens)]

    def highest(
        self, at: datetime, terms: Terms, most_tokens: int, in_batch: bool = False
    ) -> Rates:
        """A call may be served at the standard tier whatever it asks, and be shorter than held."""
        minute, choices = int(at.timestamp()) // 60, list[Rates]()
        for each in {Terms(BATCH, region=terms.region)} if in_batch else {_STANDARD, terms}:
            thresholds, rates = self._bands(minute, each)
            choices += rates[: bisect_left(thresholds, most_tokens) + 1]
        if len(choices) == 1:
            return choices[0]
        return {name: max(c.get(name, 0) for c in choices) for name in choices[0]}

    def is_configured(self, at: datetime) -> bool:
        return self._configured(at) is not None

    def _configured(self, at: datetime) -> Price | None:
        started = [price for price in self._prices if (price.since or date.min) <= at.date()]
        return started[-1] if started else None

    def _resolve_bands(self, minute: int, terms: Terms) -> tuple[list[int], list[Rates]]:
        """Prices change on a whole minute at the finest, so this is done once a minute."""
        at = datetime.fromtimestamp(minute * 60, UTC)
        starts = self._listing.thresholds(at, terms) if self._listing else set()
        if (price := self._configured(at)) and price.long_context:
            starts.add(price.long_context.above)
        thresholds = sorted(starts)
        lengths = [0, *(threshold + 1 for threshold in thresholds)]
        factor = _REGION_FACTORS.get(terms.region or "", Decimal(1))
        bands = [self._dollars(at, terms, length) for length in lengths]
        return thresholds, [self._discounted(dollars, factor, at.date()) for dollars in bands]

    def _discounted(self, dollars: DollarRates, factor: Decimal, day: date) -> Rates:
        full = _in_nanos(dollars, factor)
        started = [each.percent for each in self._discounts if (each.since or date.min) <= day]
        if not (started and started[-1]):
            return full
        net = {name: round(rate * (100 - started[-1]) / 100) for name, rate in full.items()}
        return net | {LISTED + name: rate for name, rate in full.items()}

    def _dollars(self, at: datetime, terms: Terms, length: int) -> DollarRates:
        """Tokens in a batch are half price, where neither the list nor the config says more."""
        rates = self._stated(at, terms, length)
        if terms.tier != BATCH or rates != self._stated(at, _STANDARD, length):
            return rates
        if (price := self._configured(at)) and BATCH in price.service_tiers:
            return rates
        return {name: rate if name in FEES else rate / 2 for name, rate in rates.items()}

    def _stated(self, at: datetime, terms: Terms, length: int) -> DollarRates:
        """What a configured price leaves out keeps the proportions of the list price."""

        def listed(terms: Terms, length: int) -> DollarRates:
            return _with_cache(self._listing.rates(at, terms, length) if self._listing else {})

        if (price := self._configured(at)) is None:
            return listed(terms, length)
        list_standard = listed(Terms(), 0)
        standard = _with_cache(_filled(price, list_standard or self._usual))
        if price.long_context is None:
            rates = _scaled(standard, listed(Terms(), length), list_standard)
        elif length > price.long_context.above:
            rates = _with_cache(_filled(price.long_context, standard))
        else:
            rates = standard
        if tier := price.service_tiers.get(terms.tier or ""):
            return _scaled(rates, _filled(tier, standard), standard)
        return _scaled(rates, listed(terms, 0), list_standard)


def _filled(card: RateCard, like: DollarRates) -> DollarRates:
    """A card's rates, and for those that it lacks, `like`'s in proportion."""
    given = {n: rate for n in RateCard.model_fields if (rate := getattr(card, n)) is not None}
    filled = {}
    for name, rate in like.items():
        anchor = "output" if name in _WRITTEN and "output" in given else "input"
        if name in FEES:
            filled[name] = rate
        elif like.get(anchor):
            filled[name] = rate * given[anchor] / like[anchor]
    if not any(given.values()):  # Priced at zero means free, fees and all.
        filled = dict.fromkeys(RateCard.model_fields.keys() & {"output", *FEES}, Decimal(0))
    return filled | given


def _scaled(rates: DollarRates, to: DollarRates, base: DollarRates) -> DollarRates:
    """`rates`, each changed by the factor that leads from `base` to `to`."""
    return {
        name: rate * to[name] / base[name] if name in to and base.get(name) else rate
        for name, rate in rates.items()
    }


def _with_cache(rates: DollarRates) -> DollarRates:
    """With no rate of their own, cached tokens cost what fresh ones do."""
    if not rates:
        return rates
    write = rates.get("cache_write", rates["input"])
    # The list has no rate for OpenAI's 12 hours: twice the input, wherever a write costs extra.
    for_12h = 2 * rates["input"] if write > rates["input"] else write
    usual = {"cache_write": write, "cache_write_1h": write, "cache_write_12h": for_12h}
    return {"cache_read": rates["input"], **usual, **rates}


def _in_nanos(rates: DollarRates, factor: Decimal) -> Rates:
    return {
        name: to_nanos(rate) * 1000 if name in FEES else to_nanos(rate * factor)
        for name, rate in rates.items()
    }
