"""The price list keeps itself current, is the same on every replica, and survives a bad day."""

import asyncio
import json
from pathlib import Path

import pytest
from aiohttp import web

from gateway.catalog.price_feed import fetch_feed
from gateway.storage.tables import price_list
from tests.support.fake_provider import FOREVER, FakeProvider
from tests.support.harness import until
from tests.support.prometheus import TOKEN, scrape

COST = "x-tallygate-cost-usd"
NEW = "claude-opus-9"
BUNDLED = "genai-prices 0.4.1"


def feed(input_rate=1, model=NEW, **prices):
    prices = prices or {"input_mtok": input_rate, "output_mtok": 10}
    listed = {"id": model, "match": {"or": [{"equals": model}]}, "prices": prices}
    return [{"id": "anthropic", "name": "Anthropic", "api_pattern": "x", "models": [listed]}]


@pytest.fixture
async def mirror(gateway, monkeypatch):
    monkeypatch.delenv("TALLYGATE_PRICES_REFRESH")
    monkeypatch.setenv("TALLYGATE_METRICS_TOKEN", TOKEN)
    async with FakeProvider() as server:
        server.replies(feed())
        gateway.config["prices"] = {"url": f"{server.url}/prices?token=secret"}
        yield server


async def until_it_costs(gateway, cost, model=NEW):
    async def does():
        return (await gateway.message(model=model)).headers.get(COST) == cost

    await until(does)


async def test_a_model_of_tomorrow_is_priced_alike_on_every_replica(production, gateway, mirror):
    await gateway.start()
    await (other := await gateway.replica()).start()
    await gateway.budget(usd="10")
    for each in (gateway, other):
        await until_it_costs(each, "0.00003")
    await other.stop()
    await gateway.stop()
    [version] = {row["price_version"] for row in await gateway.exported() if row["status"] == "ok"}
    assert version != BUNDLED and len(mirror.seen) == 1

    await gateway.start()  # The list is in the database, and is not yet due again.
    assert (await gateway.message(model=NEW)).headers[COST] == "0.00003"
    assert (await gateway.message(model="claude-opus-5-6")).headers[COST] == "0.00008"
    assert len(mirror.seen) == 1


async def test_a_bad_refresh_keeps_the_last_good_list_and_shows(gateway, mirror, tallygate):
    async def failure():
        async with gateway.database.read() as connection:
            return await connection.scalar(
                price_list.select().with_only_columns(price_list.c.failure)
            )

    await gateway.start(prices={"refresh": "100ms"})
    await until_it_costs(gateway, "0.00003")
    assert "prices: ok" in tallygate("doctor").stdout
    mirror.replies({}, 503)
    await until(failure)
    shown = tallygate("doctor", status=1).stdout
    assert "prices: failing" in shown and "HTTP 503" in shown and "secret" not in shown

    async def is_failing():
        return (await scrape(gateway)).sum("tallygate_prices_refresh_failing")

    await until(is_failing)
    assert (await scrape(gateway)).sum("tallygate_prices_age_seconds") > 0
    assert (await gateway.message(model=NEW)).headers[COST] == "0.00003"
    mirror.replies(feed(2))
    await until_it_costs(gateway, "0.00004")
    assert await failure() is None
    assert NEW not in tallygate("check").stderr


@pytest.mark.parametrize(
    "content",
    [
        "<html>Sign in</html>",
        "[]",
        '{"providers": 3}',
        json.dumps(feed())[:-20],
        json.dumps(feed(-1)),
        json.dumps(feed("a lot")),
        json.dumps(feed()).replace('"equals"', '"regex": "(", "x"'),
    ],
    ids=["html", "empty", "another shape", "cut short", "negative", "no number", "bad pattern"],
)
async def test_a_malformed_list_changes_nothing(gateway, mirror, tallygate, content):
    async def answer(*_):
        return web.Response(text=content)

    mirror.answer = answer
    await gateway.prepare()
    refusal = (await asyncio.to_thread(tallygate, "prices", "update", status=1)).stderr
    assert "not a genai-prices list" in refusal and "unchanged" in refusal


async def test_a_list_cannot_make_a_model_free(gateway, mirror):
    [vendor], [emptied] = feed(), feed(model="claude-opus-5-6", input_mtok=None)
    mirror.replies([vendor | {"models": vendor["models"] + emptied["models"]}])
    await gateway.start()
    await until_it_costs(gateway, "0.00003")
    assert (await gateway.message(model="claude-opus-5-6")).headers[COST] == "0.00008"


async def test_a_refresh_that_hangs_delays_no_start_no_call_and_no_stop(gateway, mirror):
    mirror.streams(b"[", FOREVER)
    await gateway.spawn()
    await until(lambda: mirror.seen)
    await gateway.message(model="claude-opus-5-6")
    await gateway.stop()
    row = await gateway.row()
    assert (row["cost_usd"], row["price_version"], gateway.process.returncode) == (
        *("0.00008", BUNDLED, 0),
    )


@pytest.mark.parametrize("where", ["config", "environment"])
async def test_off_fetches_nothing_and_a_copy_can_be_brought_by_hand(
    gateway, mirror, tallygate, monkeypatch, where
):
    if where == "environment":
        monkeypatch.setenv("TALLYGATE_PRICES_REFRESH", "OFF")
    await gateway.start(prices={"refresh": "off" if where == "config" else "100ms"})
    Path("copy.json").write_text(json.dumps(feed()))
    tallygate("prices", "update", "--url", Path("copy.json").absolute().as_uri())
    await until_it_costs(gateway, "0.00003")
    assert mirror.seen == [] and "not refreshed" in tallygate("doctor").stdout


def test_the_whole_list_survives_being_stored():
    from genai_prices.data import providers

    from gateway.catalog import price_feed

    Path("copy.json").write_text(json.dumps(providers, default=price_feed._plain))
    stored = fetch_feed(Path("copy.json").absolute().as_uri()).vendors()

    def facts(vendors):
        return [(m.match, m.prices, m.price_variants) for v in vendors for m in v.models]

    assert facts(stored) == facts(providers)
