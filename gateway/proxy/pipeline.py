"""A call's way through the gateway."""

from contextlib import nullcontext

from aiohttp import web

from gateway.dialects.base import Dialect
from gateway.proxy.authorize import authorize
from gateway.proxy.cached import through_cache
from gateway.proxy.cascade import through_cascade
from gateway.proxy.dispatch import dispatch
from gateway.proxy.downstream import Downstream
from gateway.proxy.parse import read_call
from gateway.proxy.services import Services


async def answer(
    services: Services, dialect: Dialect, http: web.Request, downstream: Downstream
) -> None:
    """Authenticate, read, authorize, and then attempt each model until one answers."""
    key = await services.directory.authenticate(http.headers)
    call = await read_call(services, http, downstream, key, dialect)
    with downstream.kept_alive(services.config.timeouts) if call.request.stream else nullcontext():
        with services.recording_refusal(call):
            await authorize(services, call)
        serve = through_cascade if call.decision.cascade else dispatch
        if call.decision.cache:
            await through_cache(services, call, downstream, serve)
        else:
            await serve(services, call, downstream)
