"""A real gateway on a loopback port, and the ways in which a team and an operator use it."""

import asyncio
import copy
import io
import json
import os
import re
import signal
import ssl
import sys
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import aiohttp
import anthropic
import openai
import yaml

from gateway.access.grants import add_grant
from gateway.access.keys import create_key
from gateway.access.roles import Role
from gateway.access.teams import create_team
from gateway.budgets.budget import Budget, Unit
from gateway.budgets.definitions import set_budget, set_rate_limit
from gateway.budgets.rate_limit import Rate, RateLimit
from gateway.budgets.scope import Scope
from gateway.config.loader import load_config
from gateway.config.settings import Settings
from gateway.money import to_nanos
from gateway.periods import ALL_TIME, Period
from gateway.proxy.directory import REFRESH_EVERY_S
from gateway.reports.export import export_jsonl
from gateway.server.listener import Listener
from gateway.server.process import serving
from gateway.storage.database import Database
from gateway.storage.directory_changes import changing_directory
from gateway.storage.schema import upgrade

PROVIDER_KEY = "sk-provider-secret-0123456789"
HELLO = [{"role": "user", "content": "Hello"}]
CHAT, MESSAGES, EMBEDDINGS = "/v1/chat/completions", "/v1/messages", "/v1/embeddings"
RESPONSES = "/v1/responses"

_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Or each SDK client would load every certificate.
_EMPTY_DATABASE = bytearray()


async def until(condition, within_s=20):
    """Wait for a condition, and return its value. The limit only ends a test that has failed."""
    deadline = time.monotonic() + within_s
    while True:
        value = condition()
        if value := await value if asyncio.iscoroutine(value) else value:
            return value
        assert time.monotonic() < deadline, "The condition never came true."
        await asyncio.sleep(0.02)


async def _upgraded(database):
    """An embedded database starts as a copy of the first, since migrating takes most of a test."""
    is_new = database.file and not database.file.exists()
    if is_new and _EMPTY_DATABASE:
        database.file.write_bytes(_EMPTY_DATABASE)
    await upgrade(database)
    if is_new and not _EMPTY_DATABASE:
        await database.close()  # That moves the write-ahead log into the file.
        _EMPTY_DATABASE.extend(database.file.read_bytes())


def said(content):
    return [{"role": "user", "content": content}]


def priced(input, output, **more):
    return {"prices": [{"input": input, "output": output} | more]}


def rule(name, when="true", **actions):
    return {"name": name, "when": when} | actions


def total_cost(rows):
    return sum(Decimal(row["cost_usd"]) for row in rows)


def total_counted(rows):
    """What budgets count of these rows."""
    return total_cost(rows) + sum(Decimal(row["doubt_usd"]) for row in rows)


@dataclass
class Answer:
    status: int
    headers: dict
    content: bytes

    @property
    def json(self):
        return json.loads(self.content)

    @property
    def error(self):
        return self.status, self.headers.get("x-tallygate-error")

    @property
    def changed(self):
        return set(filter(None, self.headers.get("x-tallygate-changed", "").split(",")))

    @property
    def message(self):
        return self.json["error"]["message"]


class Harness:
    """The providers `openai` and `anthropic` are both the fake.

    `openai/m` and `anthropic/m` cost $1 for a million tokens in and $10 for a million out.
    """

    team = "support"

    def __init__(self, provider):
        self.config = {
            "providers": {
                "openai": {"base_url": f"{provider.url}/v1", "api_key": PROVIDER_KEY},
                "anthropic": {"base_url": provider.url, "api_key": PROVIDER_KEY},
            },
            "catalog": {"openai/m": priced(1, 10), "anthropic/m": priced(1, 10)},
        }
        self.key = self.database = self.process = self.url = None
        self.data_dir = Settings().data_dir
        self._replicas = []
        self.log = Path("gateway.log").absolute()
        self._running = AsyncExitStack()

    async def __aenter__(self):
        self.http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        return self

    async def __aexit__(self, *_):
        await self.http.close()
        for gateway in (*self._replicas, self):
            await gateway.stop(signal.SIGKILL)
        if self.database:
            await self.database.close()

    async def prepare(self, **sections):
        """Write the config, with these sections merged in, and make the team and its key."""
        for name, value in sections.items():
            merge = isinstance(value, dict)
            self.config[name] = self.config.get(name, {}) | value if merge else value
        Path("tallygate.yaml").write_text(yaml.safe_dump(self.config))
        if self.database is None:
            self.database = Database(Settings())
            await _upgraded(self.database)
            await self.change(create_team, self.team)
            self.key = await self.new_key(label="app")

    def cancel_on_hangup(self):
        """Declare that every provider stops when its connection closes."""
        for entry in self.config["providers"].values():
            entry["on_hangup"] = "cancel"

    def rules(self, *rules, file="policy.yaml", **more):
        """Write a policy. That in `policy.yaml` is the gateway's."""
        draft = Path(f"{file}.new")
        draft.write_text(yaml.safe_dump({"rules": list(rules)} | more, sort_keys=False))
        draft.replace(file)
        if file == "policy.yaml":
            self.config["policies"] = [file]

    async def start(self, **sections):
        """In this process."""
        await self.prepare(**sections)
        settings, listener = Settings(data_dir=self.data_dir), Listener("127.0.0.1", 0)
        config = load_config(settings.config_file)
        self.server = server = await self._running.enter_async_context(
            serving(settings, config, listener)
        )
        server.hurry.set()
        self.url = listener.url

    async def spawn(self, *arguments, **sections):
        """As `tallygate serve`, in a process of its own."""
        await self.prepare(**sections)
        with self.log.open("w") as log:
            self.process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "gateway", "serve", "--port", "0", *arguments),
                stdout=log,
                stderr=log,
                env=os.environ | {"TALLYGATE_DATA_DIR": str(self.data_dir)},
            )

        def listening():
            assert self.process.returncode is None, self.log.read_text()
            return re.search(r'Listening on ([^\s"]+)', self.log.read_text())

        self.url = (await until(listening, 60))[1]

    async def stop(self, how=signal.SIGTERM):
        await self._running.aclose()
        if self.process and self.process.returncode is None:
            self.process.send_signal(how)
            await self.process.wait()

    async def replica(self):
        """Another gateway on the same database and config, with a disk of its own. Not started."""
        await self.prepare()
        other = copy.copy(self)
        other.process, other._running = None, AsyncExitStack()
        other.data_dir = self.data_dir.with_name(f"replica-{len(self._replicas)}")
        other.log = other.data_dir.with_suffix(".log")
        self._replicas.append(other)
        return other

    @property
    def segments(self):
        return sorted(self.data_dir.glob("journal/*/*.journal"))

    async def settled(self):
        """Wait until a change to keys, budgets or limits is in force."""
        await asyncio.sleep(2.5 * REFRESH_EVERY_S)
        if self.url:
            await self.until_ready("counters", "ok")

    async def until_ready(self, part, state):
        async def reached():
            return (await self.get("/readyz")).json[part] == state

        await until(reached)

    async def change(self, work, *arguments, **options):
        async with changing_directory(self.database) as connection:
            return await work(connection, *arguments, **options)

    async def new_key(self, team=None, **options):
        return (await self.change(create_key, team or self.team, **options))[1]

    async def budget(self, period="month", hard=True, thresholds=None, **amount_and_scope):
        """Such as `usd="1", each="user"`. It is the team's, unless `team` says otherwise."""
        [unit] = [unit for unit in Unit if unit in amount_and_scope]
        amount = amount_and_scope.pop(unit)
        amount = to_nanos(Decimal(amount)) if unit is Unit.USD else amount
        scope = Scope(**{"team": self.team} | amount_and_scope)
        await self.change(set_budget, Budget(scope, Period(period), unit, hard, amount, thresholds))
        await self.settled()

    async def limit(self, rate, amount, **scope):
        limit = RateLimit(Scope(**{"team": self.team} | scope), Rate(rate), amount)
        await self.change(set_rate_limit, limit)
        await self.settled()

    async def grant(self, *ids, team=None, provider="openai"):
        await self.prepare()
        for each in ids:
            await self.change(add_grant, team or self.team, each, provider, [provider])
        if self.url:
            await self.settled()

    async def other_team(self, name="sales"):
        """The headers of a key of a new team."""
        await self.change(create_team, name)
        return {"authorization": f"Bearer {await self.new_key(name)}"}

    def open(self, path, body, headers=None, method="POST"):
        """The response, for use in `async with`, before its body is read."""
        headers = {"authorization": f"Bearer {self.key}"} | (headers or {})
        content = json.dumps(body).encode() if isinstance(body, dict) else body
        return self.http.request(
            method,
            self.url + path,
            data=io.BytesIO(content) if isinstance(content, bytes) else content,
            headers={name: value for name, value in headers.items() if value is not None},
        )

    async def post(self, path, body, headers=None, method="POST"):
        async with self.open(path, body, headers, method) as response:
            return Answer(response.status, response.headers, await response.read())

    async def get(self, path, headers=None):
        return await self.post(path, None, headers, "GET")

    async def chat(self, headers=None, **body):
        return await self.post(CHAT, {"model": "openai/m", "messages": HELLO} | body, headers)

    async def message(self, headers=None, **body):
        usual = {"model": "anthropic/m", "messages": HELLO, "max_tokens": 100}
        return await self.post(MESSAGES, usual | body, headers)

    async def respond(self, headers=None, **body):
        return await self.post(RESPONSES, {"model": "openai/m", "input": "Hello"} | body, headers)

    async def admin(self, route, key, body=None):
        """Such as `admin("GET /teams", key)`."""
        method, path = route.split()
        return await self.post(f"/admin/v1{path}", body, {"authorization": f"Bearer {key}"}, method)

    async def keys_by_role(self):
        return {
            str(role): (
                await self.change(
                    create_key, self.team if role.needs_team else None, f"{role}-key", role
                )
            )[1]
            for role in Role
        }

    def openai(self, **options):
        usual = {"api_key": self.key, "http_client": openai.DefaultAsyncHttpxClient(verify=_TLS)}
        client = openai.AsyncOpenAI(base_url=f"{self.url}/v1", **usual | options)
        self._running.push_async_callback(client.close)
        return client

    def anthropic(self, **options):
        usual = {"api_key": self.key, "http_client": anthropic.DefaultAsyncHttpxClient(verify=_TLS)}
        client = anthropic.AsyncAnthropic(base_url=self.url, **usual | options)
        self._running.push_async_callback(client.close)
        return client

    async def exported(self):
        output = io.BytesIO()
        async with self.database.read() as connection:
            await export_jsonl(connection, ALL_TIME, output)
        return [json.loads(line) for line in output.getvalue().splitlines()]

    async def rows(self, count):
        """The whole ledger, which must come to this many rows."""

        async def enough():
            return len(rows := await self.exported()) >= count and rows

        rows = await until(enough)
        assert len(rows) == count
        return rows

    async def row(self):
        return (await self.rows(1))[0]
