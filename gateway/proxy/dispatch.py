"""Sends a decided call to its route, or to a cheaper model if a budget is spent."""

from msgspec.structs import replace

from gateway.errors import CallError
from gateway.proxy.call import Call
from gateway.proxy.downstream import Downstream
from gateway.proxy.failover import Chain
from gateway.proxy.route import plan_call
from gateway.proxy.services import Services


async def dispatch(services: Services, call: Call, downstream: Downstream) -> None:
    try:
        await try_route(services, call, downstream)
    except CallError as error:
        if error.code != "budget_exceeded" or not call.decision.on_budget_spent:
            raise
        await _ask_a_cheaper_model(services, call, downstream, error)


async def try_route(services: Services, call: Call, downstream: Downstream) -> None:
    with services.recording_refusal(call):
        plan = await plan_call(services, call)
    await Chain(services, call, downstream, plan).run()


async def _ask_a_cheaper_model(
    services: Services, call: Call, downstream: Downstream, spent: CallError
) -> None:
    """If it cannot take the call either, the spent budget is still why the call failed."""
    call.traits = replace(call.traits, spent=True)
    try:
        await try_route(services, call, downstream)
    except CallError as error:
        raise (
            error if downstream.committed or error.status in (429, 502, 503, 504) else spent
        ) from None
