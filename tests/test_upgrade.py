"""What release a13d35c left on disk opens whole: its database, its journal and its examples.

The fixtures and the expected values are that release's own output. See `record.py` beside them.
"""

import asyncio
import json
import shutil
import sqlite3
from contextlib import closing
from decimal import Decimal
from pathlib import Path

import asyncpg
import pytest
import yaml
from typer.testing import CliRunner

from gateway.cli.app import app
from gateway.config.loader import load_without_keys
from gateway.storage.database import Database
from tests.support.batch_provider import BatchProvider
from tests.support.harness import until

RELEASE = Path(__file__).parent / "releases" / "a13d35c"
ALWAYS = "--from 2000-01-01 --to 2999-01-01"


def run(command, *paths):
    """Runs a command in this process, which costs far less than starting one."""
    result = CliRunner().invoke(app, [*command.split(), *map(str, paths)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


async def run_json(command):
    return json.loads(await asyncio.to_thread(run, f"{command} --format json"))


def as_known(new, old):
    """Returns `new` without the fields that were added since `old` was written."""
    if isinstance(old, dict):
        return {name: as_known(new[name], old[name]) for name in old}
    if isinstance(old, list):
        return [as_known(*pair) for pair in zip(new, old, strict=True)]
    return new


@pytest.fixture
async def old(empty_database, gateway, provider):
    """Restores the release's database, journal and config, and returns their folder."""
    gateway.database = Database(empty_database)
    folder = RELEASE / ("sqlite" if gateway.database.file else "postgresql")
    shutil.copytree(folder / "journal", empty_database.journal_dir)
    script = (folder / "database.sql").read_text()
    if gateway.database.file:
        with closing(sqlite3.connect(gateway.database.file)) as connection:
            connection.executescript(script)
    else:
        connection = await asyncpg.connect(empty_database.database_url.get_secret_value())
        await connection.execute(script)
        await connection.close()
    config = (folder / "tallygate.yaml").read_text().replace("${PROVIDER_URL}", provider.url)
    gateway.config = yaml.safe_load(config)
    shutil.copy(folder / "policy.yaml", ".")
    return folder


async def test_its_database_and_journal_open_whole(old, gateway, provider):
    state = json.loads((old / "state.json").read_text())
    rows = [json.loads(line) for line in (old / "export.jsonl").read_text().splitlines()]
    assert {"ok", "refused", "cached", "interrupted"} <= {row["status"] for row in rows}
    batches, provider_is_back = BatchProvider(provider), asyncio.Event()

    async def answer(request, seen):
        """Keeps the batch and the background response unsettled while old totals are compared."""
        await provider_is_back.wait()
        if request.method == "GET" and "/responses/" in request.path:
            await asyncio.Event().wait()
        return await batches.answer(request, seen)

    provider.answer, gateway.key = answer, state["keys"]["app"]
    await asyncio.to_thread(run, "db upgrade")
    assert len(await gateway.exported()) == state["stored_rows"] < len(rows)
    stored = {row["id"] for row in await gateway.exported()}
    await gateway.start()

    # Each row is there once, with its values. Those from the journal were recorded only now.
    for new, row in zip(await gateway.rows(len(rows)), rows, strict=True):
        expected = row if row["id"] in stored else row | {"recorded_at": new["recorded_at"]}
        assert as_known(new, row) == expected
    report = json.loads((old / "report.json").read_text())
    found = await run_json(f"report --by month,team,feature,model,status {ALWAYS}")
    assert as_known(found, report) == report
    for command, records in state["lists"].items():
        assert as_known(await run_json(command), records) == records
    january = await gateway.admin("GET /statements/2025-01", state["keys"]["admin"])
    assert january.json["closed_at"] and january.json["cost_centres"][0]["code"] == "5200"

    # The old batch is charged, and the old key still has its file.
    batches.batches, batches.lines = state["batches"], state["batch_lines"]
    [(batch_id, batch)] = batches.batches.items()
    batches.end(batch_id)
    provider_is_back.set()
    added = [row for row in await gateway.rows(len(rows) + 2) if row["lever"] == "batch"]
    assert [(row["status"], row["output_tokens"]) for row in added] == [("ok", 2)] * 2
    assert batch["output_file_id"] in (await gateway.get("/v1/files")).content.decode()

    # The old key works, under a budget that counts what the release spent.
    [budget] = [each for each in state["budgets"] if each["limit"] == "5"]
    left = Decimal(budget["left"]) - sum(Decimal(row["cost_usd"]) for row in added)
    assert left < 5

    async def budget_agrees():
        budgets = (await gateway.get("/v1/usage")).json["budgets"]
        return any(each["limit"] == "5" and Decimal(each["left"]) == left for each in budgets)

    await until(budget_agrees)
    assert (await gateway.chat()).status == 200
    assert (await gateway.chat({"authorization": f"Bearer {state['keys']['spent']}"})).status == 402

    await gateway.rows(len(rows) + 4)
    assert (await asyncio.to_thread(run, "ledger verify")).count("all agree") == 4


def test_its_example_configs_load():
    assert [load_without_keys(path) for path in RELEASE.glob("configs/*.yaml")]


@pytest.mark.parametrize("path", sorted(RELEASE.glob("policies/*.yaml")), ids=lambda p: p.stem)
def test_its_example_policies_load_and_pass_their_tests(path):
    config = RELEASE / "configs" / "examples.yaml"
    if load_without_keys(config, [path]).policies.tests:
        assert "0 failed" in run("policy test --config", config, path)
