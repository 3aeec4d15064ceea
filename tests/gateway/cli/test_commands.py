"""The commands, run as a user runs them."""

import asyncio
import csv
import io
import json
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import pytest

from gateway.config.settings import Settings
from tests.support.rows import make_row, store


def test_teams_and_keys(database, tallygate):
    tallygate("team", "create", "Support")
    assert "'Support' already exists" in tallygate("team", "create", "support", status=1).stderr
    assert (
        "Did you mean 'Support'" in tallygate("key", "create", "--team", "suport", status=1).stderr
    )
    made = tallygate(
        "key", "create", "--team", "SUPPORT", "--name", "ci", "--expires", "2099-01-31"
    )
    assert re.fullmatch(r"tg-[0-9a-f]{48}\n", made.stdout)
    tallygate("key", "create", "--role", "admin")
    tallygate("key", "revoke", made.stdout.strip())

    member, admin = tallygate.json("key", "list")
    assert (member["name"], member["team"], member["state"]) == ("ci", "Support", "revoked")
    assert member["expires_at"] == "2099-02-01T00:00:00Z"
    assert (admin["team"], admin["role"], admin["state"]) == (None, "admin", "active")
    assert "No key has that id" in tallygate("key", "revoke", "other", status=1).stderr


async def test_budgets(database, tallygate):
    tallygate("team", "create", "support")
    await store(database, [make_row(cost_nanos=2_500_000_000, input_tokens=40)])
    monthly = ("budget", "set", "--team", "support", "--period", "month")
    tallygate(*monthly, "--usd", "5")
    tallygate(*monthly, "--usd", "$1,000.10")
    assert "hard budget of $1000.1 a month" in tallygate(*monthly, "--usd", "8", "--soft").stderr
    tallygate("budget", "set", "--team", "support", "--period", "Total", "--tokens", "100")

    def listed():
        return [(b["kind"], b["limit"], b["left"]) for b in tallygate.json("budget", "list")]

    assert listed() == [("soft", "8", "5.5"), ("hard", "1000.1", "997.6"), ("hard", 100, 60)]
    assert "Say which" in tallygate("budget", "remove", "--team", "support", status=1).stderr
    tallygate("budget", "remove", "--team", "support", "--period", "month", "--hard")
    assert listed() == [("soft", "8", "5.5"), ("hard", 100, 60)]


async def test_each_scope_is_set_listed_and_removed(database, tallygate):
    Path("tallygate.yaml").write_text("providers: {ollama: }\nmodels: {smart: ollama/m}")
    tallygate("team", "create", "support")
    tallygate("key", "create", "--team", "support", "--name", "ci")
    key_id = tallygate.json("key", "list")[0]["id"]
    await store(database, [make_row(user=name, run=name, key_id=key_id) for name in "abb"])
    scopes = {
        "--org": ({}, 3),
        "--key ci": ({"team": "support", "key_id": key_id}, 3),
        "--feature faq": ({"feature": "faq"}, 0),
        "--model OpenAI/M-2026-01-01": ({"provider": "openai", "model": "m"}, 3),
        "--model Smart": ({"alias": "smart"}, 0),
        "--team support --each user": ({"team": "support"}, 2),
        "--team support --user a": ({"team": "support", "user": "a"}, 1),
    }
    for options in scopes:
        tallygate("budget", "set", *options.split(), "--steps", "9", "--period", "day")
    listed = [(each["scope"], each["spent"]) for each in tallygate.json("budget", "list")]
    assert sorted(map(repr, listed)) == sorted(map(repr, scopes.values()))
    assert (
        "each user of team 'support' (most: team 'support', user 'b')"
        in tallygate("budget", "list").stdout
    )
    tallygate("budget", "remove", "--team", "support", "--each", "user")
    assert len(tallygate.json("budget", "list")) == len(scopes) - 1
    mistyped = tallygate("budget", "set", "--model", "smrt", "--usd", "1", "--period", "day")
    assert "Did you mean 'smart'?" in mistyped.stderr


def test_rate_limits(database, tallygate):
    tallygate("team", "create", "support")
    tallygate("limit", "set", "--team", "support", "--rpm", "60", "--in-flight", "4")
    tallygate("limit", "set", "--team", "support", "--rpm", "90", "--tpm", "1000")
    tallygate("limit", "remove", "--team", "support", "--rate", "tokens")
    listed = [(each["rate"], each["limit"]) for each in tallygate.json("limit", "list")]
    assert listed == [("in_flight", 4), ("requests", 90)]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("key create", "needs a team"),
        ("key create --team a --expires 2001-01-01", "already past"),
        ("key create --team a --expires soon", "such as 12h"),
        ("budget set --team a --period day", "exactly one"),
        ("budget set --team a --period day --usd 1,5", "is no amount"),
        ("budget set --team a --period day --usd NaN", "is no amount"),
        ("budget set --team a --period day --tokens 1.5", "is no amount"),
        ("budget set --period day --usd 1", "Say whose"),
        ("budget set --org --team a --period day --usd 1", "no room for --team"),
        ("budget set --team a --usd 1", "Choose day"),
        ("budget set --each run --steps 5 --alerts half", "whole percentages"),
        ("limit set --team a", "at least one"),
        ("report --by taem", "Did you mean 'team'"),
        ("report --from 01/02/2026", "YYYY-MM-DD"),
        ("export --from 2026-02-02 --to 2026-02-01", "after the last day"),
    ],
)
def test_wrong_usage_exits_2_with_the_fix(tallygate, command, words):
    assert words in tallygate(*command.split(), status=2).stderr


async def test_a_report_in_each_format(database, tallygate):
    hostile = '=cmd("[red]x")'
    rows = [
        make_row(cost_nanos=16_750_000, input_tokens=3500, output_tokens=800, feature=hostile),
        make_row(cost_nanos=None, input_tokens=5, feature="new"),
        make_row(cost_nanos=10**9, started_at=datetime(2020, 1, 1, tzinfo=UTC)),
    ]
    await store(database, rows)

    report = tallygate.json("report", "--by", "team,feature")
    assert [(row["feature"], row["cost_usd"]) for row in report["rows"]] == [
        (hostile, "0.01675"),
        ("new", None),
    ]
    total = report["total"]
    assert (total["requests"], total["input_tokens"], total["unpriced_requests"]) == (2, 3505, 1)
    table = tallygate("report", "--by", "feature").stdout
    assert hostile in table and "$0.01675 + unpriced" in table
    text = tallygate("report", "--by", "feature", "--format", "csv").stdout
    assert [(row["feature"], row["cost_usd"]) for row in csv.DictReader(io.StringIO(text))] == [
        (f"'{hostile}", "0.01675"),
        ("new", ""),
    ]


async def test_an_export_covers_both_its_days_in_the_configured_zone(database, tallygate):
    Path("tallygate.yaml").write_text("timezone: Asia/Tokyo")
    times = ["01-31T14:59:59", "01-31T15:00:00", "02-02T14:59:59", "02-02T15:00:00"]
    moments = [datetime.fromisoformat(f"2026-{time}Z") for time in times]
    await store(database, [make_row(started_at=at) for at in moments for _ in range(600)])
    tallygate("export", "--from", "2026-02-01", "--to", "2026-02-02", "--output", "out.jsonl")
    rows = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    assert [row["started_at"] for row in rows] == [
        f"2026-{time}.000000Z" for time in times[1:3] for _ in range(600)
    ]
    assert tallygate("export", "--format", "jsonl").stdout == ""


def test_several_commands_can_be_the_first_at_once(tallygate):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: tallygate("team", "create", name), "abcd"))
    assert [team["name"] for team in tallygate.json("team", "list")] == list("abcd")


def test_init_writes_a_valid_file_that_serves_what_was_served(tallygate, monkeypatch):
    monkeypatch.setenv("GROQ_API_KEY", "gsk-secret")
    before = tallygate("check").stdout.splitlines()
    tallygate("init")
    assert tallygate("check").stdout.splitlines()[:-1] == before[:-1]
    assert "provider groq: https://api.groq.com/openai/v1" in before
    assert "gsk-secret" not in Path("tallygate.yaml").read_text()
    assert "already exists" in tallygate("init", status=1).stderr


def test_check_and_serve_explain_a_bad_config(tallygate):
    Path("bad.yaml").write_text("timezone: UTC\nmodles: {}\n")
    expected = "Error: bad.yaml:2: modles: Unknown key 'modles'. Did you mean 'models'?\n"
    assert tallygate("check", "--config", "bad.yaml", status=1).stderr == expected
    assert tallygate("--config", "bad.yaml", "serve", status=1).stderr == expected
    assert "Cannot read gone.yaml" in tallygate("check", "--config", "gone.yaml", status=1).stderr


def test_serve_explains_a_port_in_use(tallygate):
    Path("tallygate.yaml").write_text("models: {local: off}")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        message = tallygate("serve", "--port", taken.getsockname()[1], status=1).stderr
    assert "Address already in use. Choose another" in message


async def test_updated_prices_are_charged_and_a_bad_list_changes_nothing(
    gateway, provider, tallygate
):
    async def update(status):
        command = "prices", "update", "--url", provider.url
        return (await asyncio.to_thread(tallygate, *command, status=status)).stderr

    prices = {"input_mtok": 100, "output_mtok": 0.5}
    model = {"id": "gpt-9", "match": {"equals": "gpt-9"}, "prices": prices}
    provider.replies([{"id": "openai", "name": "OpenAI", "api_pattern": "x", "models": [model]}])
    assert "prices of 1 models" in await update(0)
    saved = Settings().prices_file.read_bytes()
    for reply in (["nonsense"], {"providers": 1}, []):
        provider.replies(reply)
        assert "not a genai-prices list" in await update(1)
    provider.replies({}, 503)
    assert "Cannot fetch" in await update(1)
    assert Settings().prices_file.read_bytes() == saved

    provider.answer = provider.usual
    await gateway.start()
    assert (await gateway.chat(model="gpt-9")).headers["x-tallygate-cost-usd"] == "0.001001"


@pytest.mark.parametrize(
    ("module", "heavy"),
    [
        ("gateway.cli.app", {"numpy", "sqlalchemy", "aiohttp", "pydantic", "genai_prices"}),
        ("gateway.server.process", {"numpy", "tokenizers", "tiktoken", "alembic"}),
    ],
)
def test_heavy_libraries_load_only_when_needed(module, heavy):
    code = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert module in loaded.split() and not heavy & set(loaded.split())
