"""The gateway's HTTP API, as a probe or an evaluation calls it."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from decimal import Decimal
from typing import Any, NamedTuple

import aiohttp
import msgspec

from gateway.dialects.answers import read_answer
from gateway.dialects.openai.chat.dialect import CHAT
from gateway.dialects.sse import EventSplitter, data_of
from gateway.errors import CallError, OperatorError
from gateway.money import Usd, to_nanos

_STORED_WITHIN_S = 10
_TEXT_FIELDS = ("content", "reasoning", "reasoning_content")


class Timing(NamedTuple):
    first_s: float | None
    """Seconds to the first token, or None if hidden reasoning used the whole cap."""
    total_s: float
    text: str
    usage: dict[str, Any]
    changed: list[str]


class Caller:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session = session
        self._url = url.rstrip("/").removesuffix("/v1")

    async def estimates(self, model: str, **counts: int) -> list[dict[str, Any]]:
        async with self._ask("POST", "/v1/estimate", json={"model": model, **counts}) as reply:
            found: list[dict[str, Any]] = (await reply.json())["estimates"]
        return found

    async def chat(self, run: str, body: dict[str, object]) -> Timing:
        body = body | {"stream": True, "stream_options": {"include_usage": True}}
        first_s, text, usage, splitter = None, "", dict[str, Any](), EventSplitter()
        began, headers = time.perf_counter(), {"x-tallygate-run": run}
        async with self._ask("POST", "/v1/chat/completions", json=body, headers=headers) as reply:
            async for received in reply.content.iter_any():
                for data in map(data_of, splitter.feed(received)):
                    event = msgspec.json.decode(data) if data.startswith(b"{") else {}
                    if event.get("error"):
                        raise CallError(502, "provider_error", _error_message(data))
                    usage = event.get("usage") or usage
                    delta = (event.get("choices") or [{}])[0].get("delta") or {}
                    if first_s is None and any(map(delta.get, _TEXT_FIELDS)):
                        first_s = time.perf_counter() - began
                    text += str(delta.get("content") or "")
        changed = reply.headers.get("x-tallygate-changed", "").split(",")
        return Timing(first_s, time.perf_counter() - began, text, usage, changed)

    async def warm_up(self, body: dict[str, object]) -> None:
        """Checks at no cost that the model exists, and waits for a local one to load."""
        async with self._ask("POST", "/v1/estimate", json=body):
            pass

    async def answer(self, body: dict[str, object]) -> tuple[str, Usd | None]:
        """Returns the reply's text, or its first tool call as JSON, and its cost."""
        async with self._ask("POST", "/v1/chat/completions", json=body) as reply:
            content = await reply.read()
        answer = read_answer(CHAT, content)
        said = answer.text
        if answer.calls:
            name, arguments = answer.calls[0]
            said = f'{{"name": {json.dumps(name)}, "arguments": {arguments or "{}"}}}'
        return said, as_usd(reply.headers.get("x-tallygate-cost-usd"))

    async def spent(self, run: str, calls: int) -> dict[str, Any]:
        """The ledger's totals for a run, once it has that many answered calls."""
        deadline, query = time.monotonic() + _STORED_WITHIN_S, {"run": run, "by": "status"}
        while True:
            async with self._ask("GET", "/v1/usage", params=query) as reply:
                spend = (await reply.json())["spend"]
            if sum(row["requests"] for row in spend["rows"] if row["status"] == "ok") >= calls:
                return dict(spend["total"])
            if time.monotonic() > deadline:
                raise OperatorError("The ledger lags behind the probe. See the gateway's /readyz.")
            await asyncio.sleep(0.1)

    @asynccontextmanager
    async def _ask(
        self, method: str, path: str, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.request(
                method, self._url + path, allow_redirects=False, **options
            ) as reply:
                if "x-tallygate-request-id" not in reply.headers:
                    raise OperatorError(f"{self._url} is no Tallygate. Give a gateway's --url.")
                if reply.status != 200:
                    code = reply.headers.get("x-tallygate-error", "provider_error")
                    headers = {name.lower(): value for name, value in reply.headers.items()}
                    message = _error_message(await reply.read())
                    raise CallError(reply.status, code, message, headers=headers)
                yield reply
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = getattr(error, "strerror", None) or type(error).__name__
            raise OperatorError(
                f"The gateway at {self._url} did not answer ({cause}). Check it, and --url."
            ) from None


@asynccontextmanager
async def calling(url: str, key: str, feature: str) -> AsyncIterator[Caller]:
    headers = {"authorization": f"Bearer {key}", "x-tallygate-feature": feature}
    headers["cache-control"] = "no-store"
    timeout = aiohttp.ClientTimeout(connect=10, sock_read=900)
    async with aiohttp.ClientSession(headers=headers, timeout=timeout) as session:
        yield Caller(session, url)


def as_usd(dollars: str | None) -> Usd | None:
    return None if dollars is None else Usd(to_nanos(Decimal(dollars)))


def _error_message(content: bytes) -> str:
    try:
        return str(msgspec.json.decode(content)["error"]["message"])
    except (msgspec.DecodeError, KeyError, TypeError):
        return content[:500].decode(errors="replace")
