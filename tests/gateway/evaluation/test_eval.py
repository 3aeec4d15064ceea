"""`tallygate eval`, as a team's CI runs it."""

import asyncio
import json
from collections import Counter
from decimal import Decimal
from pathlib import Path

import pytest
from aiohttp import web

from tests.support.fake_provider import chat_reply, chat_usage
from tests.support.harness import priced, rule, total_cost

STRONG, CHEAP = "openai/m", "openai/cheap"
STRONG_CALL, CHEAP_CALL = Decimal("0.00003"), Decimal("0.000003")
CATALOG = {CHEAP: priced(0.1, 1)}


def write(cases):
    Path("cases.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in cases))


@pytest.fixture
def run(tallygate):
    def run(*arguments, status=0):
        return asyncio.to_thread(tallygate, "eval", "cases.jsonl", *arguments, status=status)

    return run


@pytest.fixture
async def doubling(gateway, provider):
    """Ten cases, of which the cheap model gets the last wrong."""

    async def answer(request, seen):
        number = int(seen.body["messages"][-1]["content"])
        is_wrong = (seen.body["model"], number) == ("cheap", 9)
        said = "No\x1b[2J idea" if is_wrong else f" {2 * number}\n"
        return web.json_response(chat_reply(chat_usage(10, 2), "stop", said))

    provider.answer = answer
    write({"id": f"n{n}", "prompt": str(n), "exact": str(2 * n)} for n in range(10))


async def test_the_figures_are_the_ledgers_and_no_answer_is_cached(doubling, gateway, run):
    gateway.rules(rule("remember", cache={"ttl": "1h"}))
    await gateway.start(catalog=CATALOG)
    result = json.loads((await run(CHEAP, STRONG, "--format", "json", status=1)).stdout)
    cheap, strong = result["routes"]
    assert (result["gated"], result["difference"], result["verdict"]) == (CHEAP, -0.1, "fail")
    assert (cheap["passed"], cheap["failures"], strong["passed"]) == (27, {"exact": 3}, 30)
    # Wilson's for 9 of 10 and 10 of 10, since the repeats all agree.
    assert (cheap["interval"], strong["interval"]) == ([0.5958, 0.9821], [0.7225, 1])
    assert Decimal(cheap["cost_per_pass_usd"]) == round(30 * CHEAP_CALL / 27, 9)
    assert [(each["case"], each["passed"]) for each in result["setbacks"]] == [
        ("n9", {CHEAP: 0, STRONG: 3})
    ]
    rows = await gateway.rows(60)
    assert {(row["status"], row["team"], row["feature"]) for row in rows} == {
        ("ok", "probe", "eval")
    }
    both = Decimal(cheap["cost_usd"]) + Decimal(strong["cost_usd"])
    assert total_cost(rows) == both == 30 * (CHEAP_CALL + STRONG_CALL)


async def test_the_margin_decides(doubling, gateway, provider, run):
    await gateway.start(catalog=CATALOG)
    once = STRONG, CHEAP, "--repeats", 1, "--max-tokens", 77, "--margin"
    failed = (await run(*once, "9.9%", status=1)).stdout
    assert f"FAIL: {CHEAP}, the cheaper route, scores 10.0 points lower" in failed
    assert "n9: passed 0 of 1, failed `exact`" in failed and "\x1b" not in failed
    passed = (await run(*once, "10")).stdout
    assert "PASS" in passed and "could go the other way" in passed
    assert "0.1% or 10%" in (await run(*once, "0.1", status=2)).stderr
    assert "no model 'nowhere'" in (await run(STRONG, "nowhere", status=1)).stderr
    assert [each.cap for each in provider.seen] == [77] * 40


async def test_with_no_price_the_second_route_is_gated(doubling, gateway, run):
    await gateway.start()
    assert "unpriced" in (await run(CHEAP, STRONG, "--repeats", 1)).stdout
    assert "the second route" in (await run(STRONG, CHEAP, "--repeats", 1, status=1)).stdout


async def test_a_cascade_is_a_route_and_pays_for_what_it_throws_away(doubling, gateway, run):
    cascade = {"first": CHEAP, "condition": 'text.matches("[1-9]") && !text.contains("idea")'}
    gateway.rules(rule("thrifty", 'model == "thrifty" && feature == "sums"', cascade=cascade))
    await gateway.start(catalog=CATALOG, models={"thrifty": STRONG})
    options = "--feature", "sums", "--repeats", 1, "--margin", 10, "--format", "json"
    thrifty = json.loads((await run(STRONG, "thrifty", *options)).stdout)["routes"][1]
    assert thrifty["failures"] == {"no_answer_passed": 1}
    assert Decimal(thrifty["cost_usd"]) == 10 * CHEAP_CALL + 2 * STRONG_CALL


async def test_an_outage_gives_no_verdict_and_a_busy_provider_is_waited_for(
    doubling, gateway, provider, run
):
    usual, statuses = provider.answer, [429, 503]

    async def answer(request, seen):
        if seen.body["model"] == "m" and statuses:
            busy = {"error": {"message": "Busy"}}
            return web.json_response(busy, status=statuses.pop(), headers={"retry-after-ms": "1"})
        return await usual(request, seen)

    provider.answer = answer
    await gateway.start(catalog=CATALOG, retry={"times": 0})
    options = CHEAP, STRONG, "--repeats", 1, "--margin", 100, "--concurrency", 1
    assert "10 of 10" in (await run(*options)).stdout
    statuses += [500] * 9
    done = await run(*options, status=1)
    assert "status 500, so there is no verdict" in done.stderr and not done.stdout
    assert "after 1 calls, which cost $0.000003" in done.stderr


async def test_a_spent_budget_or_cases_that_nothing_passes_give_no_verdict(
    doubling, gateway, provider, run, monkeypatch
):
    await gateway.start(catalog=CATALOG)
    await gateway.budget(steps=3)
    monkeypatch.setenv("TALLYGATE_KEY", gateway.key)
    write([{"prompt": "1", "exact": "two"}])
    arguments = STRONG, CHEAP, "--url", gateway.url, "--repeats", 1
    assert "No answer passed" in (await run(*arguments, status=1)).stderr
    assert "status 402" in (await run(*arguments, status=1)).stderr
    assert len(provider.seen) == 3


async def test_a_tool_call_is_checked_as_json(gateway, provider, run):
    reply = chat_reply(chat_usage(10, 2), "tool_calls", "Let me look.")
    call = {"name": "weather", "arguments": '{"city":"Oslo"}'}
    reply["choices"][0]["message"]["tool_calls"] = [
        {"id": "c", "type": "function", "function": call}
    ]
    provider.replies(reply)
    await gateway.start(catalog=CATALOG)
    tools = [{"type": "function", "function": {"name": "weather"}}]
    write(
        {"prompt": city, "request": {"tools": tools}}
        | {"exact": {"arguments": {"city": city}, "name": "weather"}}
        for city in ("Oslo", "Rome")
    )
    assert (await run(STRONG, CHEAP)).stdout.count("3 of 6") == 2
    assert all(each.body["tools"] == tools for each in provider.seen)


async def test_the_real_model_against_a_hosted_one(gateway, provider, model_folder, run):
    provider.replies(chat_reply(chat_usage(10, 2), "stop", "Paris 98,301"))
    await gateway.start()
    fixed = {"request": {"temperature": 0, "max_tokens": 24}}
    write(
        [
            {"prompt": "What is the capital of France?", "pattern": "(?i)paris"} | fixed,
            {"prompt": "What is 32,767 times 3?", "pattern": "98,?301"} | fixed,
        ]
    )
    done = await run(STRONG, "local", "--repeats", 2, "--format", "json", status=1)
    result = json.loads(done.stdout)
    assert [(each["passed"], each["cost_usd"]) for each in result["routes"]] == [
        (4, "0.00012"),
        (2, "0"),
    ]
    assert [each["case"] for each in result["setbacks"]] == ["line 2"]
    assert Counter(row["provider"] for row in await gateway.rows(8)) == {"openai": 4, "local": 4}
