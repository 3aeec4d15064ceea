"""Retrieving, cancelling and deleting a stored response. None of these is charged."""

from functools import partial

import msgspec
from aiohttp import web

from gateway.dialects.base import tolerant
from gateway.dialects.neutral.signatures import is_own_id
from gateway.dialects.openai.responses.usage import ResponsesUsageTracker
from gateway.dialects.transformers import PassThrough
from gateway.errors import CallError
from gateway.ledger.owners import Stored
from gateway.providers.hosted import HostedProvider
from gateway.providers.rejections import redact
from gateway.proxy.downstream import Downstream
from gateway.proxy.free_calls import rate_limited
from gateway.proxy.relay import Relay
from gateway.proxy.services import Services
from gateway.text import as_label

_QUERY = ("include", "include[]", "include_obfuscation", "stream", "starting_after")
_QUERY_OF_A_LIST = ("after", "limit", "order")
_LIST = msgspec.json.Decoder(dict[str, msgspec.Raw])


async def serve_stored(
    action: str, services: Services, http: web.Request, downstream: Downstream
) -> None:
    key, response_id = await services.directory.authenticate(http.headers), http.match_info["id"]
    if is_own_id(response_id):
        message = f"Response with id {as_label(response_id)!r} not found."
        raise CallError(404, "response_not_found", f"{message} Its model's provider stores none.")
    async with rate_limited(services, key, downstream):
        team = key.team or ""
        origin = await services.ownership.require_one(team, "response", response_id)
        await _serve(action, services, http, downstream, team, origin)


async def _serve(
    action: str,
    services: Services,
    http: web.Request,
    downstream: Downstream,
    team: str,
    origin: Stored,
) -> None:
    provider = services.providers.get(origin.provider)
    if not isinstance(provider, HostedProvider):
        message = (
            f"Provider {origin.provider}, which stores this response, is no longer configured."
        )
        raise CallError(404, "response_not_found", message)
    if http.method == "DELETE":
        await _check_settled(services, provider, origin)
    query = [pair for pair in http.query.items() if pair[0] in (*_QUERY, *_QUERY_OF_A_LIST)]
    reply = await provider.ask_about(origin.id, http.method, action, query)
    transformer = PassThrough(
        tracker := ResponsesUsageTracker(), partial(redact, endpoint=provider.endpoint)
    )

    async def note_items() -> None:
        """A team that may read a response may name its items."""
        made = [Stored(kind, made, team, origin.provider) for made, kind in tracker.made.items()]
        await services.ownership.add(made)

    try:
        if reply.streamed:
            with downstream.kept_alive(services.config.timeouts):
                await Relay(downstream, transformer, before_last_byte=note_items).run(reply, True)
            return
        content = await reply.read_all()
    finally:
        reply.close()
    if action == "/input_items":
        tracker.read_items((tolerant(_LIST, content) or {}).get("data", msgspec.Raw()))
    elif http.method != "DELETE":
        await services.background.saw(origin.team, origin.id, content)
        content = transformer.whole(content)
    await note_items()
    downstream.headers |= reply.headers
    downstream.reply(content)


async def _check_settled(services: Services, provider: HostedProvider, response: Stored) -> None:
    """Once it is deleted, nobody can learn what it cost."""
    background = services.background
    if background.follows(response.team, response.id):
        reply = await provider.ask_about(response.id)
        await background.saw(response.team, response.id, await reply.read_all())
        unsettled = background.follows(response.team, response.id)
    else:
        unsettled = await services.ownership.awaits_its_cost(response)
    if unsettled:
        message = "This response is not yet charged. Cancel it or let it finish, then delete it."
        raise CallError(409, "response_unsettled", message, headers={"retry-after": "2"})
