"""Counts a request's input. That is free, so it takes no hold and leaves no row."""

import msgspec
from aiohttp import web

from gateway.dialects.base import Dialect
from gateway.dialects.openai.responses.dialect import RESPONSES
from gateway.proxy.authorize import authorize
from gateway.proxy.call import Call
from gateway.proxy.downstream import Downstream
from gateway.proxy.free_calls import rate_limited
from gateway.proxy.parse import read_call
from gateway.proxy.route import plan_call
from gateway.proxy.services import Services
from gateway.proxy.sizing import Sizing


async def count_tokens(
    dialect: Dialect, services: Services, http: web.Request, downstream: Downstream
) -> None:
    """The provider's own count where it gives one in this dialect, and else the gateway's."""
    key = await services.directory.authenticate(http.headers)
    async with rate_limited(services, key, downstream):
        call = await read_call(services, http, downstream, key, dialect)
        await authorize(services, call, is_a_step=False)
        await _count(services, call, downstream)


async def _count(services: Services, call: Call, downstream: Downstream) -> None:
    target = (await plan_call(services, call)).targets.deployments[0]
    model = services.catalog.model(target)
    outbound = await services.providers[target.provider].prepare(call.request, model, call.metadata)
    if (content := await outbound.count_tokens()) is None:
        sizing = Sizing(
            services.counter,
            services.config.max_tokens,
            call,
            model,
            outbound.request,
            outbound.size,
        )
        if not sizing.counted:
            await sizing.count()
            downstream.headers["x-tallygate-estimated"] = "true"
        kind = {"object": "response.input_tokens"} if call.request.dialect is RESPONSES else {}
        tokens = sizing.size.likely + (call.request.features.stored_tokens or 0)
        content = msgspec.json.encode({**kind, "input_tokens": tokens})
    downstream.reply(content)
