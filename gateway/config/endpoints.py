"""Completes each provider of the config from what is known of its vendor."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from gateway.config.document import Location
from gateway.config.schema import ProviderEntry
from gateway.config.vendors import UNKNOWN_VENDOR, VENDORS, Vendor
from gateway.text import suggest

DEFAULT_LOCAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_KINDS = ["openai-compatible", "local", *VENDORS]
_LOCAL_KEYS = {"model", "preload"}


class ConfigMistake(Exception):
    def __init__(self, message: str, *location: str | int) -> None:
        super().__init__(message)
        self.location: Location = location


@dataclass(frozen=True)
class HostedEndpoint:
    name: str
    vendor_name: str | None
    vendor: Vendor
    base_url: str
    api_key: str | None = field(repr=False)
    headers: Mapping[str, str] = field(repr=False)
    finish_after_hangup: bool


@dataclass(frozen=True)
class LocalEndpoint:
    name: str
    model: str
    """As callers and the ledger name it: the Hugging Face id, or the folder's own name."""
    source: str
    preload: bool | None


Endpoint = HostedEndpoint | LocalEndpoint


def vendors_with_keys(environment: Mapping[str, str]) -> list[str]:
    return [name for name, vendor in VENDORS.items() if _vendor_key(vendor, environment)]


def _vendor_key(vendor: Vendor, environment: Mapping[str, str]) -> str | None:
    """The key in the vendor's usual variable, unless that is a client's key to this gateway."""
    key = environment.get(vendor.key_variable or "", "").strip()
    return key if key and not key.startswith("tg-") else None


def complete(
    name: str, entry: ProviderEntry, environment: Mapping[str, str], folder: Path
) -> Endpoint:
    """`folder` is what a relative path is relative to."""
    if not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,63}", name):
        raise _mistake("A name has up to 64 letters, digits, dots, dashes and underscores.", name)
    kind = (entry.kind or name).replace("_", "-")
    if kind not in _KINDS:
        problem = f"Unknown kind {kind!r}." if entry.kind else "This provider needs a `kind`."
        kinds = f"{suggest(kind, _KINDS)} The kinds are: {', '.join(_KINDS)}."
        raise _mistake(problem + kinds, name, "kind")
    for key in sorted(entry.model_fields_set - {"kind"}):
        if (key in _LOCAL_KEYS) != (kind == "local"):
            raise _mistake(f"A provider of kind {kind} takes no `{key}`. Remove it.", name, key)
    if kind == "local":
        return _local(name, entry, folder)
    return _hosted(name, kind, entry, environment)


def _hosted(
    name: str, kind: str, entry: ProviderEntry, environment: Mapping[str, str]
) -> HostedEndpoint:
    named = VENDORS.get(name)
    vendor_name = name if named and named.kind == kind else kind if kind in VENDORS else None
    vendor = VENDORS.get(vendor_name or "", UNKNOWN_VENDOR)
    base_url = entry.base_url or vendor.base_url
    if base_url is None:
        raise _mistake("Add the server's `base_url`, such as http://localhost:8000/v1.", name)
    if vendor.kind == "anthropic" and base_url.endswith("/v1"):
        raise _mistake("Leave out /v1, as the Anthropic SDK does.", name, "base_url")
    # A vendor's key from the environment goes to no provider but the one that bears its name.
    api_key = entry.api_key or (_vendor_key(vendor, environment) if name == vendor_name else None)
    if not api_key and vendor.key_variable and not entry.base_url:
        variable = f", or set {vendor.key_variable}" if name == vendor_name else ""
        raise _mistake(f"Add an `api_key`{variable}.", name)
    if entry.max_tokens_field:
        vendor = replace(vendor, cap_fields=(entry.max_tokens_field,))
    if entry.stream_usage is not None:
        vendor = replace(vendor, ask_stream_usage=entry.stream_usage)
    finish = entry.on_hangup == "finish"
    return HostedEndpoint(name, vendor_name, vendor, base_url, api_key, entry.headers, finish)


def _local(name: str, entry: ProviderEntry, folder: Path) -> LocalEndpoint:
    model = entry.model or DEFAULT_LOCAL_MODEL
    path = (folder / os.path.expanduser(model)).absolute()
    if (path / "config.json").is_file():
        return LocalEndpoint(name, path.resolve().name, str(path), entry.preload)
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model):
        problem = f"{path} holds no config.json, and {model!r} is no Hugging Face id (owner/name)."
        raise _mistake(problem, name, "model")
    return LocalEndpoint(name, model, model, entry.preload)


def _mistake(message: str, *inside: str) -> ConfigMistake:
    return ConfigMistake(message, "providers", *inside)
