"""Gives a client a reply that is already whole, in the form that it asked for."""

from gateway.dialects.answers import as_stream
from gateway.dialects.base import Request
from gateway.proxy.downstream import Downstream


async def deliver(downstream: Downstream, request: Request, reply: bytes) -> None:
    if request.stream:
        await downstream.send(as_stream(request, reply))
        await downstream.end_stream()
    else:
        downstream.reply(reply)
