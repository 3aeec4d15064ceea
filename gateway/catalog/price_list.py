"""The list prices of the genai-prices package, or a newer copy that the operator fetched."""

import json
import logging
import re
import urllib.request
from datetime import datetime
from decimal import Decimal
from functools import cached_property
from http.client import HTTPException
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gateway.catalog.usage import BATCH, Terms
from gateway.errors import OperatorError

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider

log = logging.getLogger(__name__)

MAX_FEED_BYTES = 64 * 2**20

DollarRates = dict[str, Decimal]
"""Dollars per million tokens, or per thousand uses for a fee."""

_CLASSES = {
    "input_mtok": "input",
    "cache_read_mtok": "cache_read",
    "cache_write_mtok": "cache_write",
    "cache_write_1h_mtok": "cache_write_1h",
    "input_audio_mtok": "input_audio",
    "output_mtok": "output",
    "output_reasoning_mtok": "reasoning",
    "output_audio_mtok": "output_audio",
    "web_searches_kcount": "web_search",
    "storage_searches_kcount": "file_search",
}


class Listing:
    """One model in the list."""

    def __init__(self, model: "ModelInfo") -> None:
        self._model = model
        self.id = model.id
        self.context_window = model.context_window

    def rates(self, at: datetime, terms: Terms, input_tokens: int) -> DollarRates:
        """Empty if the model is not priced by the token."""
        listed = self._listed(at, terms)
        if not listed:  # This is how the list says "free".
            return {"input": Decimal(0), "output": Decimal(0)}
        rates = {}
        for key, name in _CLASSES.items():
            if isinstance(price := listed.get(key), Decimal):
                rates[name] = price
            elif price is not None:
                passed = [tier.price for tier in price.tiers if input_tokens > tier.start]
                rates[name] = passed[-1] if passed else price.base
        return rates if "input" in rates else {}

    def thresholds(self, at: datetime, terms: Terms) -> set[int]:
        """The prompt lengths past which the rates change."""
        prices = self._listed(at, terms).values()
        return {tier.start for price in prices for tier in getattr(price, "tiers", ())}

    def _listed(self, at: datetime, terms: Terms) -> dict[str, Any]:
        asked_as = "processing" if terms.service_tier == BATCH else "service_tier"
        context = {asked_as: terms.service_tier, "speed": terms.speed}
        prices = self._model.get_prices(at, {key: word for key, word in context.items() if word})
        return {key: price for key, price in vars(prices).items() if price is not None}


class PriceList:
    def __init__(self, fetched_file: Path) -> None:
        self._fetched_file = fetched_file

    def find(self, vendor_id: str, model: str) -> Listing | None:
        vendor = self._vendors.get(vendor_id)
        found = vendor and vendor.find_model(model, all_providers=list(self._vendors.values()))
        return Listing(found) if found else None

    def model_names(self, vendor_id: str) -> list[str]:
        vendor = self._vendors.get(vendor_id)
        return [model.id for model in vendor.models] if vendor else []

    def vendor_at(self, base_url: str) -> str | None:
        matching = (v.id for v in self._vendors.values() if re.match(v.api_pattern, base_url))
        return next(matching, None)

    @cached_property
    def _vendors(self) -> "dict[str, Provider]":
        """Loading takes most of a second, which a gateway with only local models is spared."""
        from genai_prices.data_snapshot import get_snapshot

        return {vendor.id: vendor for vendor in self._fetched() or get_snapshot().providers}

    def _fetched(self) -> "list[Provider] | None":
        try:
            saved = json.loads(self._fetched_file.read_bytes())
            if saved["fetched_with"] == version("genai-prices"):
                return _parse(saved["feed"])
            reason = "an upgrade brought a list of its own"
        except FileNotFoundError:
            return None
        except (OSError, ValueError, LookupError, TypeError):
            reason = "it is damaged"
        log.warning("Ignoring %s: %s. Run `tallygate prices update`.", self._fetched_file, reason)
        return None


def fetch_prices(url: str | None, destination: Path) -> int:
    """Replace the saved list, if the new one can be read. Returns the number of models in it."""
    from genai_prices.update_prices import DEFAULT_UPDATE_URL

    url = url or DEFAULT_UPDATE_URL
    try:
        with urllib.request.urlopen(url, timeout=60) as reply:
            content = reply.read(MAX_FEED_BYTES)
    except (OSError, ValueError, HTTPException) as error:
        raise OperatorError(
            f"Cannot fetch {url}: {error}. The prices in use are unchanged. "
            "On a closed network, pass a copy with --url file:///path/to/prices.json."
        ) from error
    try:
        feed = json.loads(content)
        vendors = _parse(feed)
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise OperatorError(
            f"{url} is not a genai-prices list. The prices in use are unchanged."
        ) from error
    draft = destination.with_suffix(".draft")
    draft.write_text(json.dumps({"fetched_with": version("genai-prices"), "feed": feed}))
    draft.replace(destination)
    return sum(len(vendor.models) for vendor in vendors)


def _parse(feed: Any) -> "list[Provider]":
    from genai_prices.types import _providers_from_raw
    from genai_prices.units import UnitRegistry

    if isinstance(feed, list):
        vendors = _providers_from_raw(feed)
    else:
        vendors = _providers_from_raw(feed["providers"], UnitRegistry(feed["units"]))
    if not vendors:
        raise ValueError("The list is empty.")
    return vendors
