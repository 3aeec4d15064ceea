"""From the name that a client sends to the models that may answer, in the order to try them."""

import random
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gateway.catalog.families import family_of, is_bedrock_id
from gateway.config.endpoints import HostedEndpoint
from gateway.config.loader import Config, Route, Target
from gateway.dialects.base import Dialect
from gateway.errors import CallError
from gateway.providers.base import Provider
from gateway.text import is_label, suggest

MAX_TARGETS = 8

_RESOLD_AS = {"mistral": "mistralai", "gemini": "google"}
_ON_VERTEX = ("gemini", "anthropic")


class Targets(NamedTuple):
    deployments: list[Target]
    """In weighted random order."""
    fallbacks: list[Target]


class Router:
    def __init__(
        self, config: Config, providers: Mapping[str, Provider], listed: Mapping[str, Sequence[str]]
    ) -> None:
        """`listed` has the models that the price list knows at each provider."""
        self._config = config
        self._providers = providers
        self._listed = listed
        self._hosted = {n: e for n, e in config.providers.items() if isinstance(e, HostedEndpoint)}
        self._by_model = {target.model.lower(): target for target in reversed(config.targets)}

    def targets(self, name: str, dialect: Dialect) -> Targets:
        """Those without this API are left out."""
        route = self.route(name)
        # A fallback is for a failure. It never stands in for a model that cannot be called at all.
        if not any(self._providers[t.provider].speaks(dialect) for t in route.deployments):
            message = (
                f"The model {name!r} is served by provider {route.deployments[0].provider}, which "
                f"does not take the {dialect.api} API. Call another model."
            )
            raise CallError(400, "unsupported_api", message, param="model")
        found = dict.fromkeys(self._expand(route, {name.lower()}))
        able = [t for t in found if self._providers[t.provider].speaks(dialect)][:MAX_TARGETS]
        first = sum(target in route.deployments for target in able)
        return Targets(able[:first], able[first:])

    def route(self, name: str) -> Route:
        if alias := self._config.aliases.get(name.lower()):
            return alias
        if is_label(name) and (target := self._qualified(name) or self._bare(name)):
            return Route([target], [1], [])
        raise self._unknown(name)

    def _expand(self, route: Route, seen: set[str]) -> list[Target]:
        # Each deployment draws a waiting time at its own rate, and the earliest goes first.
        draws = zip(map(random.expovariate, route.weights), route.deployments, strict=True)
        targets = [target for _, target in sorted(draws)]
        for name in route.fallback:
            if name.lower() not in seen:
                seen.add(name.lower())
                targets += self._expand(self.route(name), seen)
        return targets

    def _qualified(self, name: str) -> Target | None:
        provider, _, model = name.partition("/")
        endpoint = self._config.providers.get(provider.lower())
        if endpoint is None or not model:
            return None
        if isinstance(endpoint, HostedEndpoint):
            return Target(endpoint.name, model)
        # A client never chooses what the gateway downloads or reads from its disk.
        served = model.lower() == endpoint.model.lower()
        return Target(endpoint.name, endpoint.model) if served else None

    def _bare(self, name: str) -> Target | None:
        """The vendor's own API, then a provider that the config has it at, then a reseller."""
        vendor = _vendor_of(name)
        if found := self._at(vendor, name) or self._by_model.get(name.lower()):
            return found
        if vendor in _ON_VERTEX and (found := self._at("vertex", name)):
            return found
        resellers = [n for n, endpoint in self._hosted.items() if endpoint.vendor.resells]
        if vendor and vendor != "bedrock" and resellers:
            return Target(resellers[0], f"{_RESOLD_AS.get(vendor, vendor)}/{name}")
        return None

    def _at(self, vendor: str | None, name: str) -> Target | None:
        own = [n for n, endpoint in self._hosted.items() if endpoint.vendor_name == vendor]
        return Target(vendor if vendor in own else own[0], name) if vendor and own else None

    def _unknown(self, name: str) -> CallError:
        listed = [f"{p}/{model}" for p, models in self._listed.items() for model in models]
        known = [*self._config.aliases, *map(str, self._config.targets), *listed]
        vendor = _vendor_of(name.rpartition("/")[2])
        if vendor and vendor not in self._hosted:
            hint = f" This gateway has no {vendor} provider."
        else:
            hint = suggest(name, known, most=3)
        message = f"There is no model {name!r}.{hint} GET /v1/models lists the models."
        return CallError(404, "model_not_found", message, param="model")


def _vendor_of(bare_name: str) -> str | None:
    if "/" in bare_name:
        return None
    return "bedrock" if is_bedrock_id(bare_name) else family_of(bare_name).vendor
