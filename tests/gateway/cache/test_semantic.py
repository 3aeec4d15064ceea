"""The semantic cache, with a real embedding model behind the fake provider."""

import asyncio
from decimal import Decimal
from pathlib import Path

import pytest
from aiohttp import web

from policies.levers import STRICT_SIMILARITY
from tests.support.embedder import Embedder
from tests.support.harness import priced, rule
from tests.support.sdk_clients import ChatTalk

LINES = Path(__file__).with_name("questions.txt").read_text().splitlines()
QUESTIONS = [line.split(" | ") for line in LINES if not line.startswith("#")]
ASKED, REWORDED = "How do I reset my password?", "How can I reset my password?"


@pytest.fixture(scope="session")
def embedder():
    try:
        return Embedder()
    except OSError as error:
        pytest.skip(f"The embedding model cannot be downloaded: {error}")


@pytest.fixture
def start(embedder, gateway, provider):
    async def answer(request, seen):
        if request.path.endswith("/embeddings"):
            return embedder.reply(seen.body["input"])
        return await provider.usual(request, seen)

    async def started(**semantic):
        provider.answer = answer
        gateway.rules(
            rule("faq", cache={"ttl": "1h", "semantic": {"model": "openai/e"} | semantic})
        )
        await gateway.start(catalog={"openai/e": priced(0.1, 0)})

    return started


async def hits(gateway, question, system="Be brief.", before=(), headers=None, **body):
    messages = [
        {"role": "system", "content": system},
        *before,
        {"role": "user", "content": question},
    ]
    answer = await gateway.chat(headers, messages=messages, **body)
    assert answer.status == 200
    return answer.headers["x-tallygate-cache"] == "hit"


async def test_near_misses_miss(gateway, start, embedder):
    await start()
    found = {"paraphrase": [], "near miss": []}
    for number, (question, *others) in enumerate(QUESTIONS):
        for kind, other in zip(found, others, strict=True):
            system = f"{kind} {number}"
            assert not await hits(gateway, question, system)
            if await hits(gateway, other, system):
                found[kind].append(other)
    for place, (kind, each) in enumerate(found.items(), 1):
        alone = sum(embedder.similarity(q[0], q[place]) >= STRICT_SIMILARITY for q in QUESTIONS)
        print(f"{kind}: {len(each)} of {len(QUESTIONS)} hit; by the threshold alone, {alone}")
    assert len(QUESTIONS) >= 100
    assert len(found["near miss"]) <= len(QUESTIONS) / 100, found["near miss"]
    assert len(found["paraphrase"]) >= len(QUESTIONS) / 3


async def test_no_threshold_matches_across_numbers_names_or_negation(gateway, start):
    await start(threshold=0.5)
    for number, (question, _, near_miss) in enumerate(QUESTIONS[:58]):
        await hits(gateway, question, str(number))
        assert not await hits(gateway, near_miss, str(number)), near_miss


async def test_the_embeddings_are_charged_and_set_against_the_saving(
    either_store, gateway, start, saved
):
    await start()
    assert not await hits(gateway, ASKED)
    await asyncio.sleep(0.1)
    assert [await hits(gateway, each, stream=True) for each in (REWORDED, ASKED)] == [True, True]
    rows = await gateway.rows(5)
    assert [(row["attempt"], row["model"], row["status"], row["lever"]) for row in rows] == [
        (1, "e", "ok", "semantic_cache"),
        (2, "m", "ok", None),
        (1, "e", "ok", "semantic_cache"),
        (2, "m", "cached", "semantic_cache"),
        (1, "m", "cached", "cache"),
    ]
    embedding = Decimal("0.0000009")  # Nine tokens.
    assert Decimal(rows[0]["cost_usd"]) == embedding
    figures = (await saved())["semantic_cache"]
    assert Decimal(figures["saved_usd"]) == Decimal("0.00003") - 2 * embedding


async def test_only_a_single_question_under_the_same_request_matches(gateway, start):
    await start()
    theirs = await gateway.other_team()
    await gateway.settled()
    earlier = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    for both in (ChatTalk.TOOLS, {"before": earlier}):
        assert [await hits(gateway, each, **both) for each in (ASKED, REWORDED)] == [False, False]
    await hits(gateway, ASKED)
    fresh = {"cache-control": "no-store"}
    for other in ({"system": "Be kind."}, {"seed": 1}, {"headers": theirs}, {"headers": fresh}):
        assert not await hits(gateway, REWORDED, **other), other
    assert await hits(gateway, REWORDED)
    for text, expected in ((ASKED, "miss"), (REWORDED, "hit")):
        blocks = [{"role": "user", "content": [{"type": "text", "text": text}]}]
        assert (await gateway.message(messages=blocks)).headers["x-tallygate-cache"] == expected


@pytest.mark.parametrize("status", [500, 200])
async def test_an_embedding_that_fails_is_a_miss(gateway, provider, start, status):
    await start()

    async def broken(request, seen):
        if request.path.endswith("/embeddings"):
            return web.json_response({"data": [{"embedding": [0, 0]}]}, status=status)
        return await provider.usual(request, seen)

    provider.answer = broken
    assert [await hits(gateway, each) for each in (ASKED, REWORDED, ASKED)] == [False, False, True]
