"""The least that a gateway can do: parse both bodies, and pass their bytes on. Prints its port."""

import asyncio
import json
import sys

import aiohttp
import uvloop
from aiohttp import web

JSON = {"content-type": "application/json"}


async def main(upstream):
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

        async def relay(request):
            content = await request.read()
            streamed = json.loads(content).get("stream")
            async with session.post(upstream + request.path, data=content, headers=JSON) as reply:
                if streamed:
                    return await relay_events(request, reply)
                json.loads(content := await reply.read())
                return web.Response(body=content, headers=JSON)

        app = web.Application(client_max_size=2**25)
        app.router.add_post("/{path:.*}", relay)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        print(runner.addresses[0][1], flush=True)
        await asyncio.Event().wait()


async def relay_events(request, reply):
    response, rest = web.StreamResponse(headers={"content-type": "text/event-stream"}), b""
    await response.prepare(request)
    async for data in reply.content.iter_any():
        *events, rest = (rest + data).split(b"\n\n")
        for event in events:
            if event.startswith(b"data: {"):
                json.loads(event[6:])
        await response.write(data)
    return response


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1]))
