"""Brings together what the config, the price list and the family table say about a model."""

from dataclasses import dataclass, replace
from datetime import datetime
from functools import lru_cache

import msgspec

from gateway.catalog.abilities import USUAL_EFFORTS, Abilities, abilities_of
from gateway.catalog.families import Family, family_of, plain_name, undated
from gateway.catalog.price_list import Listing, PriceList
from gateway.catalog.pricing import Bill, Item, price, restate
from gateway.catalog.tariff import Tariff
from gateway.catalog.usage import Tokens, Usage
from gateway.config.endpoints import HostedEndpoint
from gateway.config.loader import Config, Target
from gateway.config.schema import CatalogEntry, Price
from gateway.text import as_label
from policies.lint.caches import BUILT_IN, Cache, cache_of

_LISTED_WINDOW_SLACK = 1.05  # The list rounds some windows down: 1,047,576 to a million.


@dataclass(frozen=True)
class ModelFacts:
    target: Target
    family: Family
    abilities: Abilities
    tariff: Tariff
    price_id: str | None
    """The same for a model's dated and undated names. None if nothing prices it."""
    context_window: int | None
    max_output_tokens: int | None
    reasoning: bool
    overflows_past: int | None
    """A prompt longer than this is sure not to fit."""
    cache: Cache | None


class Priced(msgspec.Struct, frozen=True):
    model: str
    """The model that answered."""
    bill: Bill
    guessed: bool
    """Some of the usage had no rate of its own."""


class Catalog:
    def __init__(self, config: Config, price_list: PriceList) -> None:
        self._price_list = price_list
        self._entries = {str(target).lower(): entry for target, entry in config.catalog.items()}
        self._hosted = {n: e for n, e in config.providers.items() if isinstance(e, HostedEndpoint)}
        self._local = config.providers.keys() - self._hosted.keys()
        self._discounts = config.discounts
        self._vendor_ids = {
            name: endpoint.vendor.price_list or price_list.vendor_at(endpoint.base_url)
            for name, endpoint in self._hosted.items()
        }
        self.facts = lru_cache(maxsize=4096)(self._gather)
        # Naming the models loads the price list now, rather than under the first call.
        self.listed = {
            name: price_list.model_names(vendor_id)
            for name, vendor_id in self._vendor_ids.items()
            if vendor_id
        }

    def price(self, asked: ModelFacts, usage: Usage, at: datetime) -> Priced:
        """The bill for an attempt that started at `at`."""

        def item(facts: ModelFacts, tokens: Tokens) -> Item:
            rates = facts.tariff.rates(at, usage.terms, tokens.input)
            return Item(as_label(facts.target.model), tokens, rates)

        answered = self._answering(asked, usage, at)
        items, guessed = [item(answered, usage.tokens)], False
        if usage.waived:
            items[0] = items[0]._replace(rates=dict.fromkeys(items[0].rates, 0))
        for call in usage.sub_calls:
            model = call.model or answered.target.model
            own = item(self.facts(Target(asked.target.provider, model)), call.tokens)
            guessed |= not own.rates
            stand_in = item(answered, call.tokens)._replace(model=own.model)
            items.append(own if own.rates else stand_in)

        bill = price(items)
        endpoint = self._hosted.get(asked.target.provider)
        stated = usage.stated_nanos if endpoint and endpoint.vendor.states_cost else None
        if stated is not None and not asked.tariff.is_configured(at):
            return Priced(answered.target.model, restate(bill, items[0].model, stated), False)
        guessed |= any(charge.rate is None for charge in bill.charges)
        return Priced(answered.target.model, bill, guessed and bill.cost_nanos is not None)

    def _answering(self, asked: ModelFacts, usage: Usage, at: datetime) -> ModelFacts:
        """A reply may name another model than was asked for, and is then priced as that one."""
        if not usage.model or usage.model == asked.target.model:
            return asked
        other = self.facts(Target(asked.target.provider, usage.model))
        if other.price_id in (None, asked.price_id):
            return asked
        # The operator's price for a name stands, whatever the provider has that name point to.
        return asked if asked.tariff.is_configured(at) and not usage.rerouted else other

    def _listing(self, target: Target) -> Listing | None:
        vendor_id = self._vendor_ids.get(target.provider)
        return self._price_list.find(vendor_id, target.model) if vendor_id else None

    def _entry(self, target: Target, listing: Listing | None) -> CatalogEntry:
        """A dated name shares its model's entry, unless the list prices the two apart."""
        if entry := self._entries.get(str(target).lower()):
            return entry
        plain = Target(target.provider, undated(target.model))
        if entry := self._entries.get(str(plain)):
            theirs = self._listing(plain)
            if listing is None or theirs is None or listing.id == theirs.id:
                return entry
        return CatalogEntry()

    def _gather(self, target: Target) -> ModelFacts:
        listing = self._listing(target)
        entry = self._entry(target, listing)
        if entry.base_model:
            listing = self._listing(Target(target.provider, entry.base_model))
        name = entry.base_model or target.model
        family = family_of(name)
        reasoning = family.reasoning if entry.reasoning is None else entry.reasoning
        listed_window = listing.context_window if listing else None
        prices = entry.prices
        if target.provider not in self._hosted and all(price.since for price in prices):
            prices = [Price.model_validate({"input": 0}), *prices]
        return ModelFacts(
            target=target,
            family=family,
            abilities=_configured(abilities_of(name), entry, reasoning),
            tariff=Tariff(
                listing, prices, family.usual_rates, self._discounts.get(target.provider, ())
            ),
            price_id=listing.id if listing else str(target) if prices else None,
            context_window=entry.context_window or listed_window,
            max_output_tokens=entry.max_output_tokens or family.max_output_tokens,
            reasoning=reasoning,
            overflows_past=entry.context_window
            or (listed_window and int(listed_window * _LISTED_WINDOW_SLACK)),
            cache=self._cache(target, name),
        )

    def _cache(self, target: Target, name: str) -> Cache | None:
        cache, endpoint = cache_of(plain_name(name)), self._hosted.get(target.provider)
        if target.provider in self._local:
            return BUILT_IN
        is_anthropics = endpoint is not None and endpoint.vendor.kind == "anthropic"
        return cache if is_anthropics or not cache else replace(cache, skips_billing_header=False)


def _configured(known: Abilities, entry: CatalogEntry, reasoning: bool) -> Abilities:
    if reasoning and not known.efforts and not known.budgets:
        known = replace(known, efforts=USUAL_EFFORTS)
    return known if entry.images is None else replace(known, images=entry.images)
