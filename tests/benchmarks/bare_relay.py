"""The least that a gateway can do: parse both bodies, and pass them on. It prints its port."""

import asyncio
import json
import sys

import aiohttp
import uvloop
from aiohttp import web


async def main(upstream):
    async with aiohttp.ClientSession() as session:

        async def relay(request):
            body = json.loads(await request.read())
            async with session.post(upstream + request.path, json=body) as reply:
                return web.json_response(json.loads(await reply.read()))

        app = web.Application()
        app.router.add_post("/{path:.*}", relay)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        print(runner.addresses[0][1], flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1]))
