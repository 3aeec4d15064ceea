"""Reads a request's body, once its key is known, within the limits on size, memory and time."""

import asyncio
import io
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager

from aiohttp import web
from aiohttp.http import HttpProcessingError

from gateway.access.keys import Key
from gateway.budgets.rate_limit import Rate
from gateway.config.schema import Timeouts
from gateway.cpu import QUICK_BYTES, unless_quick
from gateway.dialects.base import Dialect
from gateway.dialects.body import Body
from gateway.errors import CallError, invalid_request
from gateway.proxy import refusals
from gateway.proxy.byte_budget import Share
from gateway.proxy.call import Call, call_of
from gateway.proxy.directory import key_attribution
from gateway.proxy.downstream import Downstream
from gateway.proxy.services import Services

LEAST_BYTES_PER_S = 16 * 2**10


async def read_call(
    services: Services, http: web.Request, downstream: Downstream, key: Key, dialect: Dialect
) -> Call:
    body = await read_body(services, http, downstream, key)

    def parse() -> Call:
        return call_of(http, downstream.request_id, key, dialect.read(body, http.headers))

    return await unless_quick(key.team or "", body.weight, parse)


async def read_body(
    services: Services,
    http: web.Request,
    downstream: Downstream,
    key: Key,
    most_bytes: int | None = None,
) -> Body:
    """The limit applies after any decompression. The body counts as memory until the call ends."""
    most_bytes = most_bytes or services.config.limits.body
    share, length = memory_of(services, downstream, key), known_length(http, most_bytes)
    if length and http.content.is_eof() and not http.content.exception():
        await share.resize(length)
        content = http.content.read_nowait()
    else:
        with _arriving(services, key, is_large=length is None or length > QUICK_BYTES):
            await share.resize(length or 0)
            buffer = io.BytesIO()
            async for part in parts(http.content.readany, services.config.timeouts, most_bytes):
                await share.grow(buffer.tell() + len(part), most_bytes)
                buffer.write(part)
            content = buffer.getvalue()  # This makes no copy.
    body = await unless_quick(share.team, len(content), lambda: Body(content))
    if body.weight != share.size_bytes:
        await share.resize(body.weight)
    return body


def memory_of(services: Services, downstream: Downstream, key: Key) -> Share:
    if downstream.memory is None:
        downstream.memory = Share(services.memory, key.team or "", services.config.timeouts.request)
    return downstream.memory


def known_length(http: web.Request, most_bytes: int) -> int | None:
    """None if the body is compressed or comes in chunks."""
    if (http.content_length or 0) > most_bytes:
        raise _too_large(most_bytes)
    return None if "content-encoding" in http.headers else http.content_length


async def parts(
    read: Callable[[], Awaitable[bytes]], timeouts: Timeouts, most_bytes: int
) -> AsyncIterator[bytes]:
    """A sender may pause, but one that only drips its bytes runs out of time too."""
    patience_s = left_s = min(timeouts.request, timeouts.idle)
    size = 0
    while True:
        began = time.monotonic()
        try:
            async with asyncio.timeout(left_s):
                part = await read()
        except TimeoutError:
            message = f"The body stopped arriving, or all but stopped, for {patience_s:g} seconds."
            raise CallError(408, "request_timeout", message) from None
        except (web.RequestPayloadError, HttpProcessingError):
            message = "The body does not match its Content-Encoding or length."
            raise invalid_request(message) from None
        if not part:
            return
        if (size := size + len(part)) > most_bytes:
            raise _too_large(most_bytes)
        left_s += began - time.monotonic() + len(part) / LEAST_BYTES_PER_S
        left_s = min(left_s, patience_s)
        yield part
        await asyncio.sleep(0)  # A compressed body inflates without ever having to wait.


@contextmanager
def _arriving(services: Services, key: Key, is_large: bool) -> Iterator[None]:
    """A limit on calls in flight also limits the large bodies that are on their way in."""
    limits = services.directory.limits_for(key_attribution(key)) if is_large else []
    limits = [limit for limit in limits if limit.rate is Rate.IN_FLIGHT]
    for limit in limits:
        if services.arriving[limit.key] >= limit.amount:
            raise refusals.limit_reached(limit, wait_s=1)
    services.arriving.update(limit.key for limit in limits)
    try:
        yield
    finally:
        services.arriving.subtract(limit.key for limit in limits)


def _too_large(most_bytes: int) -> CallError:
    message = f"The body is larger than this gateway's limit of {most_bytes:,} bytes. Send less."
    return CallError(413, "request_too_large", message)
