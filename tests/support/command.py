"""Runs `tallygate` in a process of its own.

The process is forked from one that has the code loaded, since loading them takes most of a
command's time. The README's test and the wheel's start the real executable.
"""

import json
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        *("__main__", "aiohttp.web", "aiosqlite", "alembic.command", "asyncpg", "filelock"),
        *("genai_prices.data", "pydantic_settings", "redis.asyncio", "rich.table", "typer", "yaml"),
        *("sqlalchemy.dialects.postgresql", "sqlalchemy.dialects.sqlite", "sqlalchemy.ext.asyncio"),
        *("gateway.cli.app", "gateway.cli.findings", "gateway.storage.schema"),
        *("gateway.admin.verification", "gateway.simulation.replay", "gateway.reports.export"),
    ]
)


def _run(arguments, environment, folder):
    os.environ.clear()
    os.environ.update(environment)
    for number in (1, 2):
        os.dup2(os.open(Path(folder, str(number)), os.O_WRONLY | os.O_CREAT), number)
    sys.argv = ["tallygate", *arguments]
    runpy.run_module("gateway", run_name="__main__")


class Command:
    def __call__(self, *arguments, status=0):
        arguments = list(map(str, arguments))
        with tempfile.TemporaryDirectory() as folder:
            process = _FORKS.Process(target=_run, args=(arguments, dict(os.environ), folder))
            process.start()
            process.join(120)
            if process.exitcode is None:
                process.kill()
            output = (Path(folder, name).read_text() for name in "12")
            done = subprocess.CompletedProcess(arguments, process.exitcode, *output)
        assert "Traceback" not in done.stderr, done.stderr
        assert done.returncode == status, done.stderr
        return done

    def json(self, *arguments):
        return json.loads(self(*arguments, "--format", "json").stdout)
