"""`tallygate serve`."""

import logging
import shlex
import signal
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from gateway.cli.options import ConfigOption, load_settings

if TYPE_CHECKING:
    from gateway.config.loader import Config
    from gateway.config.settings import Settings
    from gateway.proxy.server import Server

log = logging.getLogger(__name__)
app = typer.Typer()

_WELCOME = """
Created the team "default". Its key is shown only this once:

  {key}

Try it, in another terminal:

  curl {url}/v1/chat/completions \\
    -H "Authorization: Bearer {key}" \\
    -H "Content-Type: application/json" \\
    -d '{body}'

Then see what it used: {command} report
"""


@app.command()
def serve(
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="The address to listen on.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(metavar="N", min=0, max=65535, help="0 picks a free one.")
    ] = 4000,
    config: ConfigOption = None,
) -> None:
    """Run the gateway."""
    import uvloop

    from gateway.config.loader import load_config

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("gateway").setLevel(logging.INFO)
    _allow_many_connections()
    settings = load_settings(config)
    uvloop.run(_serve(settings, load_config(settings.config_file), host, port))


async def _serve(settings: "Settings", config: "Config", host: str, port: int) -> None:
    import asyncio

    from gateway.proxy.server import serving

    async with serving(settings, config, host, port) as server:
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            # The first signal drains the calls under way, and a second cuts them off.
            asyncio.get_running_loop().add_signal_handler(
                number, lambda: (server.hurry if stop.is_set() else stop).set()
            )
        await _welcome(server, config)
        providers = ", ".join(config.providers) or "none"
        log.info("Providers: %s. Ledger: %s", providers, server.database.name)
        log.info("Listening on %s", server.url)
        await stop.wait()


async def _welcome(server: "Server", config: "Config") -> None:
    """Only on the embedded database, since a production gateway's output is a log."""
    import json
    import shutil
    import sys

    from gateway.access.keys import create_key
    from gateway.access.teams import create_team, list_teams
    from gateway.database.directory_changes import changing_directory

    if server.database.file is None:
        return
    async with changing_directory(server.database) as connection:
        if await list_teams(connection):
            return
        team = await create_team(connection, "default")
        _, key = await create_key(connection, team.name, "first-key")
    question = {"role": "user", "content": "What is the capital of France?"}
    model = next(iter(config.aliases), "PROVIDER/MODEL")
    body = json.dumps({"model": model, "temperature": 0, "messages": [question]})
    command = "tallygate" if shutil.which("tallygate") else shlex.quote(sys.argv[0])
    typer.echo(_WELCOME.format(key=key, url=server.url, body=body, command=command))


def _allow_many_connections() -> None:
    """A stream takes two sockets, and the usual soft limit is 1,024."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65_536 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
