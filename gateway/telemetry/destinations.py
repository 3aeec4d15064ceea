"""Where alerts go: webhooks signed as Standard Webhooks specifies, and Slack."""

import base64
import binascii
import hashlib
import hmac
import html
import time
from contextlib import suppress
from typing import Any

import aiohttp
import msgspec

from gateway.config.schema import Alerts, SlackHook, Webhook

SEND_TIMEOUT_S = 10


class Destinations:
    def __init__(self, config: Alerts) -> None:
        hooks: list[Webhook | SlackHook] = [*config.webhooks, *config.slack]
        self._hooks = {_name(hook): hook for hook in hooks}
        self.names = list(self._hooks)
        """The destinations' names, for the database and the log. A URL can be a secret."""

    async def send(self, name: str, alert_id: str, event: dict[str, Any]) -> str | None:
        """Returns what went wrong, if anything did."""
        hook, headers = self._hooks[name], {"content-type": "application/json"}
        if isinstance(hook, Webhook):
            content = msgspec.json.encode(event)
            headers |= _signature(hook.secret, alert_id, content)
        else:
            # A team's name must not become a link or a mention.
            text = html.escape(event["data"]["text"], quote=False)
            content = msgspec.json.encode({"text": text, "mrkdwn": False})
        timeout = aiohttp.ClientTimeout(total=SEND_TIMEOUT_S)
        try:
            async with (
                aiohttp.ClientSession(timeout=timeout, trust_env=True) as session,
                session.post(
                    hook.url, data=content, headers=headers, allow_redirects=False
                ) as reply,
            ):
                return None if 200 <= reply.status < 300 else f"HTTP {reply.status}"
        except (aiohttp.ClientError, TimeoutError) as error:
            return type(error).__name__


def _name(hook: Webhook | SlackHook) -> str:
    kind = "webhook" if isinstance(hook, Webhook) else "slack"
    return f"{kind}-{hashlib.sha256(hook.url.encode()).hexdigest()[:8]}"


def _signature(secret: str, alert_id: str, content: bytes) -> dict[str, str]:
    key, at = secret.encode(), str(int(time.time()))
    if secret.startswith("whsec_"):
        with suppress(binascii.Error):
            key = base64.b64decode(key.removeprefix(b"whsec_") + b"==")
    digest = hmac.digest(key, f"{alert_id}.{at}.".encode() + content, "sha256")
    signature = f"v1,{base64.b64encode(digest).decode()}"
    return {"webhook-id": alert_id, "webhook-timestamp": at, "webhook-signature": signature}
