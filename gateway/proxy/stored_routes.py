"""Retrieving, cancelling and deleting a stored response. None of these is charged."""

from functools import partial

from aiohttp import web

from gateway.dialects.openai_responses.meter import ResponsesMeter
from gateway.dialects.passage import Verbatim
from gateway.errors import CallError
from gateway.providers.hosted import HostedProvider
from gateway.providers.rejections import redact
from gateway.proxy.client import Client
from gateway.proxy.relay import Relay
from gateway.proxy.services import Services

_QUERY = ("include", "include[]", "include_obfuscation", "stream", "starting_after")
_QUERY_OF_A_LIST = ("after", "limit", "order")


async def serve_stored(action: str, services: Services, http: web.Request, client: Client) -> None:
    team = (await services.directory.authenticate(http.headers)).team or ""
    response_id = http.match_info["id"]
    origin = await services.stored.to_open(response_id, team)
    provider = services.providers.get(origin.provider)
    if not isinstance(provider, HostedProvider):
        message = (
            f"Provider {origin.provider}, which stores this response, is no longer configured."
        )
        raise CallError(404, "response_not_found", message)
    if http.method == "DELETE":
        await _check_settled(services, provider, response_id, team)
    query = [pair for pair in http.query.items() if pair[0] in (*_QUERY, *_QUERY_OF_A_LIST)]
    reply = await provider.ask_about(response_id, http.method, action, query)
    passage = Verbatim(ResponsesMeter(), partial(redact, endpoint=provider.endpoint))
    try:
        if reply.streamed:
            with client.kept_alive(services.config.timeouts):
                await Relay(client, passage).run(reply, stream_wanted=True)
            return
        content = await reply.read_all()
    finally:
        reply.close()
    if http.method != "DELETE" and action != "/input_items":
        await services.background.saw(team, response_id, content)
        content = passage.whole(content)
    client.headers |= reply.headers
    client.reply(content)


async def _check_settled(
    services: Services, provider: HostedProvider, response_id: str, team: str
) -> None:
    """Once it is deleted, nobody can learn what it cost."""
    background = services.background
    if background.follows(team, response_id):
        reply = await provider.ask_about(response_id)
        await background.saw(team, response_id, await reply.read_all())
        unsettled = background.follows(team, response_id)
    else:
        unsettled = await services.stored.awaits_its_cost(response_id, team)
    if unsettled:
        message = "This response is not yet charged. Cancel it or let it finish, then delete it."
        raise CallError(409, "response_unsettled", message, headers={"retry-after": "2"})
