"""`tallygate probe`, on the real engine and on a provider that charges."""

import asyncio
import re
from decimal import Decimal
from xml.etree import ElementTree

from tests.support.caching_provider import CachingProvider
from tests.support.fake_provider import message_events, stream
from tests.support.harness import total_cost

SMALL = "--repeats", 1, "--max-output", 32, "--max-input"


def run(tallygate, *arguments, **options):
    return asyncio.to_thread(tallygate, "probe", *arguments, **options)


async def test_a_local_model_is_probed_with_no_gateway_and_then_has_a_latency(tiny, tallygate):
    await tiny.prepare()
    result = tallygate.json("probe", "local", *SMALL, 300, "--plot", "probe.svg")
    rows = {row["series"]: row for row in result["rows"]}
    inputs = [row["input_tokens"] for row in result["rows"] if row["series"] == "input"]
    assert inputs == sorted(set(inputs)) and len(inputs) > 2
    assert [r["output_tokens"] for r in result["rows"] if r["series"] == "output"] == [16, 32]
    assert rows["same prefix"]["cached_tokens"] >= rows["same prefix"]["input_tokens"] - 16
    assert rows["changing prefix"]["cached_tokens"] <= 16
    assert (rows["temperature 0"]["distinct_answers"], result["cost_usd"]) == (1, "0")
    drawn = ElementTree.parse("probe.svg").getroot()
    assert len(drawn) == 6 and len(drawn[0].findall(".//{*}circle")) == len(inputs) + 1
    [found] = tallygate.json("estimate", "-m", "local", "--input-tokens", 500)["estimates"]
    assert found["latency"]["calls"] == len(await tiny.exported())
    assert [k["state"] for k in tallygate.json("key", "list") if k["team"] == "probe"] == [
        "revoked"
    ]


async def test_it_says_what_it_may_spend_waits_for_a_yes_and_spends_less(
    gateway, provider, tallygate
):
    caching = CachingProvider()

    def answer(request, seen):
        usage = caching.reply(request.path, seen.body | {"stream": False})["usage"]
        words = [f"Answer {len(provider.seen) % 3}"]
        return stream(request, message_events(words, usage | {"output_tokens": seen.cap}))

    provider.answer = answer
    await gateway.start()
    arguments = "claude-sonnet-4-6", *SMALL, 2_000
    said = (await run(tallygate, *arguments, status=1)).stderr
    calls, most = re.search(r"makes (\d+) calls .* up to \$(\S+)\.", said).groups()
    assert ("--yes" in said, provider.seen) == (True, [])

    table = (await run(tallygate, *arguments, "--yes")).stdout
    spent = total_cost(await gateway.rows(int(calls)))
    assert Decimal(re.search(r"cost \$(\S+)\.", table)[1]) == round(spent, 6) < Decimal(most)
    assert "same prefix, 100%" in table and "changing prefix, 0%" in table
    assert "3 distinct answers" in table


async def test_a_spent_budget_stops_it_and_what_was_measured_is_shown(
    gateway, tallygate, monkeypatch
):
    await gateway.start()
    await gateway.budget(steps=3)
    await run(tallygate, "openai/m", "--url", gateway.url, status=2)
    monkeypatch.setenv("TALLYGATE_KEY", gateway.key)
    done = await run(
        tallygate, "openai/m", *SMALL, 900, "--url", f"{gateway.url}/v1/", "-y", status=1
    )
    assert "status 402" in done.stderr
    assert len(re.findall("^input", done.stdout, re.MULTILINE)) == 2


async def test_a_model_that_refuses_a_temperature_is_probed_without(gateway, provider, tallygate):
    provider.replies({"error": {"message": "Unsupported value: 'temperature'"}}, 400)
    refuse = provider.answer
    provider.answer = lambda r, seen: (refuse if "temperature" in seen.body else provider.usual)(
        r, seen
    )
    await gateway.start()
    done = await run(tallygate, "openai/new", *SMALL, 64, "--yes", "--team", "support")
    assert "no price" in done.stderr and "Temperature 0 was not tried" in done.stdout
    assert {row["team"] for row in await gateway.exported()} == {"support"}


async def test_a_wrong_address_is_named(provider, tallygate, monkeypatch):
    monkeypatch.setenv("TALLYGATE_KEY", "tg-0")
    for url, words in (provider.url, "no Tallygate"), ("http://127.0.0.1:9", "did not answer"):
        assert words in (await run(tallygate, "m", "--url", url, status=1)).stderr
