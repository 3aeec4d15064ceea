"""Gives a client a reply that is already whole, in the form that it asked for."""

from gateway.dialects.answers import as_stream
from gateway.dialects.base import Request
from gateway.proxy.client import Client


async def deliver(client: Client, request: Request, reply: bytes) -> None:
    if request.stream:
        await client.send(as_stream(request, reply))
        await client.end_stream()
    else:
        client.reply(reply)
