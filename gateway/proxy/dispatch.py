"""Sends a decided call to its route, or to a cheaper model if a budget is spent."""

from msgspec.structs import replace

from gateway.errors import CallError
from gateway.proxy.call import Call
from gateway.proxy.chain import Chain
from gateway.proxy.client import Client
from gateway.proxy.planning import plan_call
from gateway.proxy.services import Services


async def dispatch(services: Services, call: Call, client: Client) -> None:
    try:
        await try_route(services, call, client)
    except CallError as error:
        if error.code != "budget_exceeded" or not call.decision.on_budget_spent:
            raise
        await _ask_a_cheaper_model(services, call, client, error)


async def try_route(services: Services, call: Call, client: Client) -> None:
    with services.recording_refusal(call):
        plan = await plan_call(services, call)
    await Chain(services, call, client, plan).run()


async def _ask_a_cheaper_model(
    services: Services, call: Call, client: Client, spent: CallError
) -> None:
    """If it cannot take the call either, the spent budget is still why the call failed."""
    call.traits = replace(call.traits, spent=True)
    try:
        await try_route(services, call, client)
    except CallError as error:
        raise error if client.committed or error.status in (429, 502, 503, 504) else spent from None
