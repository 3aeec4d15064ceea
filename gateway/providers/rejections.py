"""Decides what a client is told of a provider's HTTP error."""

import logging
import re
from collections.abc import Mapping

import msgspec

from gateway.config.endpoints import HostedEndpoint
from gateway.errors import ProviderError
from gateway.text import as_label

log = logging.getLogger(__name__)

_SHORTEST_SECRET = 8
_OUT_OF_FUNDS = re.compile(
    rb"insufficient_quota|enforced_spend_limit_reached|credit balance is too low"
    rb"|reached your specified (workspace )?API usage limits"
)
_ACCOUNT_ID = re.compile(rb',\s*"user_id"\s*:\s*"[^"]*"|"user_id"\s*:\s*"[^"]*"\s*,?')
_ABOUT_THE_CAP = re.compile(r"max[_ ](completion[_ ]|new[_ ]|output[_ ])?tokens|context length")
_SUM_PAST = re.compile(r"(\d+) \+ \d+ > (\d+)", re.ASCII)  # Input + cap > window.
_NAMED_LIMIT = re.compile(
    r"(?:at most|less than or equal to|<=|\d >|\[1,) `?(\d+)\b(?: - (\d+))?", re.ASCII
)


def redact(content: bytes, endpoint: HostedEndpoint) -> bytes:
    for secret in (endpoint.api_key or "", *endpoint.headers.values()):
        if len(secret) >= _SHORTEST_SECRET:
            content = content.replace(secret.encode(), b"[redacted]")
    return _ACCOUNT_ID.sub(b"", content)


def rejection(
    endpoint: HostedEndpoint, status: int, content: bytes, headers: Mapping[str, str]
) -> ProviderError:
    if 300 <= status < 400:
        log.error("Provider %s answered with a redirect. Check its base_url.", endpoint.name)
        message = f"Provider {endpoint.name} answered with a redirect, which is never followed."
        return ProviderError(502, "provider_bad_reply", message)
    if _is_about_the_account(status, content):
        log.error(
            "Provider %s refused the gateway's key or account (HTTP %d). "
            "Check its api_key and its balance.",
            endpoint.name,
            status,
        )
        message = (
            f"Provider {endpoint.name} refused the gateway's own credential or account. "
            "Your key is fine. Tell the gateway's operator."
        )
        no_retry = {"x-should-retry": "false"}
        return ProviderError(502, "provider_credential", message, headers=no_retry)
    content = redact(content, endpoint)
    wording = content.decode(errors="replace")
    return ProviderError(
        status,
        f"provider_http_{status}",
        f"Provider {endpoint.name} answered HTTP {status}: {as_label(' '.join(wording.split()))}",
        content=content if _is_json_object(content) else None,
        headers=headers,
    )


def lower_cap(error: ProviderError, cap: int) -> int | None:
    """If a provider turned down this cap: the limit that it names, or else a quarter."""
    wording = (error.content or b"").decode(errors="replace").replace("\\u003e", ">")
    if error.status not in (400, 422) or not _ABOUT_THE_CAP.search(wording.lower()):
        return None
    limits = [
        *((w, used) for used, w in _SUM_PAST.findall(wording)),
        *_NAMED_LIMIT.findall(wording),
    ]
    named = (int(limit[:12]) - int(less[:12] or 0) for limit, less in limits)
    return next((limit for limit in named if 0 < limit < cap), cap // 4) or None


def _is_about_the_account(status: int, content: bytes) -> bool:
    if status == 403:  # OpenRouter also answers so when its moderation flags a prompt.
        return b"flagged_input" not in content
    return status in (401, 402) or (status in (400, 429) and bool(_OUT_OF_FUNDS.search(content)))


def _is_json_object(content: bytes) -> bool:
    try:
        msgspec.json.decode(content, type=dict[str, msgspec.Raw])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return False
    return True
