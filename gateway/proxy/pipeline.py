"""A call's way through the gateway."""

from contextlib import nullcontext

from aiohttp import web
from msgspec.structs import replace

from gateway.dialects.base import Dialect
from gateway.errors import CallError
from gateway.proxy.call import Call, read_call
from gateway.proxy.chain import Chain
from gateway.proxy.client import Client
from gateway.proxy.deciding import decide
from gateway.proxy.planning import Plan, plan_call
from gateway.proxy.services import Services


async def answer(services: Services, dialect: Dialect, http: web.Request, client: Client) -> None:
    """Authenticate, read, decide, and then attempt each model until one answers."""
    key = await services.directory.authenticate(http.headers)
    call = await read_call(http, client.request_id, key, dialect, services.config)
    with client.kept_alive(services.config.timeouts) if call.request.stream else nullcontext():
        plan = await _planned(services, call, decided=False)
        try:
            await Chain(services, call, client, plan).run()
        except CallError as error:
            if error.code != "budget_exceeded" or not call.decision.on_budget_spent:
                raise
            await _ask_a_cheaper_model(services, call, client, error)


async def _ask_a_cheaper_model(
    services: Services, call: Call, client: Client, spent: CallError
) -> None:
    """If it cannot take the call either, the spent budget is still why the call failed."""
    call.traits = replace(call.traits, spent=True)
    try:
        plan = await _planned(services, call, decided=True)
        await Chain(services, call, client, plan).run()
    except CallError as error:
        raise error if client.committed or error.status in (429, 502, 503, 504) else spent from None


async def _planned(services: Services, call: Call, decided: bool) -> Plan:
    """A call that is turned away here gets its row in the ledger."""
    try:
        if not decided:
            await decide(services, call)
        return await plan_call(services, call)
    except CallError as error:
        services.record_refusal(call, None, error)
        raise
