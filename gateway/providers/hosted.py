"""A provider that is reached over HTTP, in the caller's own dialect."""

import asyncio
import logging
import time
import urllib.request
from collections.abc import Mapping

import aiohttp
import msgspec
from yarl import URL

from gateway.config.endpoints import HostedEndpoint
from gateway.config.schema import Timeouts
from gateway.dialects.anthropic.dialect import MESSAGES
from gateway.dialects.base import Dialect, Request
from gateway.dialects.openai_chat.dialect import CHAT
from gateway.dialects.openai_embeddings import EMBEDDINGS
from gateway.errors import ProviderError
from gateway.providers.base import Envelope, Outbound, Provider, Reply
from gateway.providers.rejections import redact, rejection

log = logging.getLogger(__name__)

MODEL_LIST_TIMEOUT_S = 2
MODEL_LIST_KEPT_S = 300
_FAILED_MODEL_LIST_KEPT_S = 15

_PASSED_UP = ("anthropic-", "openai-beta", "user-agent")
_CHOOSES_THE_ACCOUNT = "anthropic-workspace-id"
_PASSED_DOWN = (
    *("retry-after", "x-should-retry", "request-id", "x-request-id"),
    "anthropic-ratelimit-unified-",
)


class _Listed(msgspec.Struct):
    id: str


class _ModelList(msgspec.Struct):
    data: list[_Listed]


class HostedProvider(Provider):
    def __init__(self, endpoint: HostedEndpoint, timeouts: Timeouts) -> None:
        self.endpoint = endpoint
        self.finish_after_hangup = endpoint.finish_after_hangup
        self._anthropic = endpoint.vendor.kind == "anthropic"
        self._models: list[str] = []
        self._models_expire = 0.0
        self._listing = asyncio.Lock()
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),  # One team's cookie must not serve another.
            timeout=aiohttp.ClientTimeout(connect=timeouts.connect, sock_read=timeouts.idle),
            proxy=_proxy_for(URL(endpoint.base_url)),
        )

    def speaks(self, dialect: Dialect) -> bool:
        return dialect in ((MESSAGES,) if self._anthropic else (CHAT, EMBEDDINGS))

    async def prepare(self, request: Request, model: str, envelope: Envelope) -> Outbound:
        return _HostedOutbound(self, request, model, envelope)

    async def list_models(self) -> list[str]:
        """The provider's own list. If it does not answer, the last one that it gave."""
        async with self._listing:
            if time.monotonic() >= self._models_expire:
                try:
                    self._models, kept_s = await self._fetch_models(), MODEL_LIST_KEPT_S
                except (ProviderError, TimeoutError, msgspec.DecodeError, UnicodeDecodeError):
                    log.warning("Provider %s did not list its models.", self.endpoint.name)
                    kept_s = _FAILED_MODEL_LIST_KEPT_S
                self._models_expire = time.monotonic() + kept_s
        return self._models

    async def close(self) -> None:
        await self._session.close()

    async def call(self, path: str, content: bytes | None, headers: Mapping[str, str]) -> Reply:
        """The address comes from the config alone, and a redirect is never followed."""
        try:
            response = await self._session.request(
                "GET" if content is None else "POST",
                self.endpoint.base_url + path,
                data=content,
                headers=self._headers(headers),
                allow_redirects=False,
            )
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _failure(self.endpoint.name, error) from None
        reply = _HostedReply(self.endpoint, response)
        if 200 <= response.status < 300:
            return reply
        try:
            body = await reply.read_all()
        except ProviderError:
            body = b""
        finally:
            reply.close()
        raise rejection(self.endpoint, response.status, body, reply.headers)

    def _headers(self, callers: Mapping[str, str]) -> dict[str, str]:
        headers = {"content-type": "application/json"}
        if self._anthropic:
            headers["anthropic-version"] = "2023-06-01"
        headers |= callers
        if (key := self.endpoint.api_key) and self._anthropic:
            headers["x-api-key"] = key
        elif key:
            headers["authorization"] = f"Bearer {key}"
        return headers | {name.lower(): value for name, value in self.endpoint.headers.items()}

    async def _fetch_models(self) -> list[str]:
        async with asyncio.timeout(MODEL_LIST_TIMEOUT_S):
            path = "/v1/models?limit=1000" if self._anthropic else "/models"
            content = await _whole(await self.call(path, None, {}))
        listed = msgspec.json.decode(content, type=_ModelList | list[_Listed])  # Together: a list.
        return [model.id for model in (listed if isinstance(listed, list) else listed.data)]


class _HostedOutbound(Outbound):
    def __init__(
        self, provider: HostedProvider, request: Request, model: str, envelope: Envelope
    ) -> None:
        self._provider = provider
        self._request = request
        self._model = model
        self._query = "?beta=true" if envelope.query.get("beta") == "true" else ""
        self._headers = _select(envelope.headers, _PASSED_UP)
        self._withheld = [_CHOOSES_THE_ACCOUNT] if _CHOOSES_THE_ACCOUNT in self._headers else []
        self._headers.pop(_CHOOSES_THE_ACCOUNT, None)
        self._content = b""

    def set_cap(self, cap: int | None) -> list[str]:
        vendor = self._provider.endpoint.vendor
        outgoing = self._request.dialect.pass_through(self._request, self._model, cap, vendor)
        self._content = outgoing.content
        return outgoing.changed + self._withheld

    async def send(self) -> Reply:
        path = self._request.dialect.path + self._query
        return await self._provider.call(path, self._content, self._headers)

    async def count_tokens(self) -> bytes:
        path = f"{self._request.dialect.path}/count_tokens{self._query}"
        content = self._request.body.rewrite({"model": self._model})
        return await _whole(await self._provider.call(path, content, self._headers))


class _HostedReply(Reply):
    def __init__(self, endpoint: HostedEndpoint, response: aiohttp.ClientResponse) -> None:
        self._endpoint = endpoint
        self._response = response
        self.streamed = response.content_type == "text/event-stream"
        self.headers = _select(response.headers, _PASSED_DOWN)
        self.request_id = self.headers.get("request-id") or self.headers.get("x-request-id")

    async def read(self) -> bytes:
        try:
            return await self._response.content.readany()
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, TimeoutError) as error:
            raise _failure(self._endpoint.name, error) from None

    def close(self) -> None:
        self._response.release()  # This closes the connection unless the body came whole.

    def redact(self, error: bytes) -> bytes:
        return redact(error, self._endpoint)


async def _whole(reply: Reply) -> bytes:
    try:
        return await reply.read_all()
    finally:
        reply.close()


def _select(headers: Mapping[str, str], prefixes: tuple[str, ...]) -> dict[str, str]:
    chosen: dict[str, str] = {}
    for name, value in headers.items():
        if (name := name.lower()).startswith(prefixes) and value.isascii() and value.isprintable():
            chosen[name] = f"{chosen[name]},{value}" if name in chosen else value
    return chosen


def _proxy_for(url: URL) -> str | None:
    """From HTTPS_PROXY and NO_PROXY, once. aiohttp would look them up again for every call."""
    proxy = urllib.request.getproxies().get(url.scheme)
    if not proxy or urllib.request.proxy_bypass(url.host or ""):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _failure(provider: str, error: Exception) -> ProviderError:
    """The address stays out of the message, which a client sees."""
    unsent = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)
    if isinstance(error, (*unsent, aiohttp.ClientHttpProxyError, aiohttp.InvalidURL)):
        cause = getattr(error, "os_error", None) or type(error).__name__
        log.warning("Cannot reach provider %s: %s", provider, cause)
        return ProviderError(502, "provider_unreachable", f"Cannot reach provider {provider}.")
    log.warning("Provider %s failed during a call: %s", provider, type(error).__name__)
    if isinstance(error, TimeoutError):
        message = f"Provider {provider} was silent for too long."
        return ProviderError(504, "provider_timeout", message, may_bill=True)
    message = f"The connection to provider {provider} broke."
    return ProviderError(502, "provider_disconnected", message, may_bill=True)
