"""Loads the configuration, and words every mistake in it with its line and its fix."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from zoneinfo import ZoneInfo

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from gateway.config import schema
from gateway.config.document import ConfigMistake, Document, plain_key, read_document
from gateway.config.endpoints import (
    Endpoint,
    LocalEndpoint,
    complete,
    vendors_with_keys,
)
from gateway.errors import OperatorError
from gateway.text import is_label, suggest

_HOLD_SECRETS = ("providers", "alerts")


class Target(NamedTuple):
    """One model at one provider."""

    provider: str
    model: str

    def __str__(self) -> str:
        return f"{self.provider}/{self.model}"


@dataclass(frozen=True)
class Route:
    deployments: list[Target]
    weights: list[int]
    fallback: list[str]


@dataclass(frozen=True)
class Config:
    """The file, with every name in it resolved. Providers and aliases are in lower case."""

    providers: dict[str, Endpoint]
    aliases: dict[str, Route]
    catalog: dict[Target, schema.CatalogEntry]
    max_tokens: schema.MaxTokens
    allowances: schema.Allowances
    timeouts: schema.Timeouts
    limits: schema.Limits
    redis: schema.RedisOptions
    alerts: schema.Alerts
    timezone: ZoneInfo

    @property
    def targets(self) -> list[Target]:
        """Every model that the file names."""
        routed = [target for route in self.aliases.values() for target in route.deployments]
        return list(dict.fromkeys([*routed, *self.catalog]))


def load_config(path: Path | None, environment: Mapping[str, str] = os.environ) -> Config:
    """With no file, each well-known vendor whose key is in the environment is a provider."""
    if path is None:
        with_keys = dict.fromkeys(vendors_with_keys(environment))
        document = Document(Path("tallygate.yaml"), {"providers": with_keys})
    else:
        document = read_document(path, environment)
    file = _validate(document)
    try:
        return _resolve(file, environment, document.path.parent)
    except ConfigMistake as mistake:
        raise OperatorError(document.complaint(mistake.location, str(mistake))) from None


def load_outline(path: Path | None) -> schema.ConfigFile:
    """The file without its secrets, for commands that call no provider and may not have them."""
    document = Document(Path()) if path is None else read_document(path, os.environ)
    for key, value in list(document.data.items()):
        if plain_key(key) in _HOLD_SECRETS:
            names = value if plain_key(key) == "providers" and isinstance(value, dict) else ()
            document.data[key] = dict.fromkeys(names)
    document.unset = [each for each in document.unset if plain_key(each[0][0]) not in _HOLD_SECRETS]
    return _validate(document)


def _validate(document: Document) -> schema.ConfigFile:
    complaints = [
        document.complaint(location, f"The environment variable {name} is not set. Export it.")
        for location, name in document.unset
    ]
    if not complaints:
        try:
            return schema.ConfigFile.model_validate(document.data)
        except ValidationError as error:
            complaints = [_word(document, details) for details in error.errors()]
    raise OperatorError("\n".join(complaints))


def _word(document: Document, details: ErrorDetails) -> str:
    location = (*details["loc"], *details.get("ctx", {}).get("inside", ()))
    match details["type"]:
        case "missing":
            message = "This is required. Add it."
        case "model_type" | "dict_type":
            message = "This must be a mapping of `key: value` pairs."
        case _:
            message = details["msg"].removeprefix("Value error, ").replace("Input", "This", 1)
    return document.complaint(location, message if message[-1] in ".?" else f"{message}.")


def _resolve(file: schema.ConfigFile, environment: Mapping[str, str], folder: Path) -> Config:
    entries = {name.lower(): entry for name, entry in file.providers.items()}
    models = {name.lower(): alias for name, alias in file.models.items()}
    if "local" in models and models["local"] is None:
        entries.pop("local", None)
    else:
        entries.setdefault("local", schema.ProviderEntry())
    providers = {
        name: complete(name, entry, environment, folder) for name, entry in entries.items()
    }

    # A local provider has one model, which answers to the provider's name.
    aliases = {
        name: Route([Target(name, endpoint.model)], [1], [])
        for name, endpoint in providers.items()
        if isinstance(endpoint, LocalEndpoint)
    }
    for name, alias in models.items():
        if alias is None:
            aliases.pop(name, None)
            continue
        deployments = [
            _target(deployment.model, providers, "models", name, "deployments", index)
            for index, deployment in enumerate(alias.deployments)
        ]
        aliases[name] = Route(deployments, [d.weight for d in alias.deployments], alias.fallback)
    for name, route in aliases.items():
        for index, fallback in enumerate(route.fallback):
            if fallback.lower() not in aliases:
                _target(fallback, providers, "models", name, "fallback", index)

    catalog = {_target(n, providers, "catalog", n): entry for n, entry in file.catalog.items()}
    return Config(
        providers,
        aliases,
        catalog,
        file.max_tokens,
        file.allowances,
        file.timeouts,
        file.limits,
        file.redis,
        file.alerts,
        file.timezone,
    )


def _target(name: str, providers: Mapping[str, Endpoint], *location: str | int) -> Target:
    provider, _, model = name.partition("/")
    endpoint = providers.get(provider.lower())
    if isinstance(endpoint, LocalEndpoint):
        if model.lower() in ("", endpoint.model.lower()):
            return Target(endpoint.name, endpoint.model)
        fix = f"To serve another, add a provider with `kind: local` and `model: {model}`."
        raise ConfigMistake(f"{provider} serves only {endpoint.model}. {fix}", *location)
    if not model or not is_label(name):
        raise ConfigMistake(f"Write {name!r} as provider/model.", *location)
    if endpoint is None:
        hint = suggest(provider, providers) or " Add it under `providers`."
        raise ConfigMistake(f"There is no provider {provider!r}.{hint}", *location)
    return Target(endpoint.name, model)
