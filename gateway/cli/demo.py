"""`tallygate demo`."""

import asyncio
import signal
from contextlib import suppress
from typing import Annotated

import typer

from gateway.cli.output import note

app = typer.Typer()

_READY = """
The console is at {url}/console. Its data is synthetic, and is deleted when you press Ctrl-C.

  A bill to reconcile:  {bill}
  An admin's key:       {key}
"""


@app.command()
def demo(
    port: Annotated[
        int, typer.Option(metavar="N", min=0, max=65535, help="0 picks a free one.")
    ] = 4001,
) -> None:
    """Try the console on three months of synthetic data. Only this machine can reach it."""
    from gateway.demo import server
    from gateway.server.listener import Listener

    async def run() -> None:
        task, listener = asyncio.current_task(), Listener("127.0.0.1", port)
        assert task is not None
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        async with server.demo(listener) as (console, bill):
            typer.echo(_READY.format(url=listener.url, bill=bill, key=console.demo_keys["admin"]))
            await asyncio.Event().wait()

    note("Making up three months of traffic ...")
    with suppress(asyncio.CancelledError):
        asyncio.run(run())
