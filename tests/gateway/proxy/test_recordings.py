"""Recorded exchanges with real providers are relayed intact, and metered to their known counts."""

import json
import random
from itertools import pairwise
from pathlib import Path

import pytest

from tests.support.fake_provider import stream
from tests.support.harness import CHAT, EMBEDDINGS, MESSAGES, PROVIDER_KEY

FOLDER = Path(__file__).parents[4] / "shared" / "recordings"
ROUTES = {"openai-chat": CHAT, "openai-embeddings": EMBEDDINGS, "anthropic-messages": MESSAGES}
FILES = [file for api in ROUTES for file in sorted(FOLDER.glob(f"{api}/*.json"))]
KNOWN_VENDORS = ("openai", "anthropic", "groq", "mistral", "deepseek", "together", "openrouter")
SET_BY_THE_GATEWAY = ("max_tokens", "max_completion_tokens", "stream_options")

pytestmark = [
    pytest.mark.recordings,
    pytest.mark.skipif(not FILES, reason=f"There are no recordings in {FOLDER}."),
]


def split_at_random(content, seed):
    """Each piece is followed by a pause, so that it arrives by itself."""
    cuts = random.Random(seed).sample(range(1, len(content)), 40)
    edges = [0, *sorted(cuts), len(content)]
    return [part for start, end in pairwise(edges) for part in (content[start:end], 0.001)]


async def replay(gateway, provider, file, seeds):
    """Returns the recording, its reply's bytes, and the gateway's answer for each seed."""
    recorded = json.loads(file.read_text())
    vendor, response = recorded["provider"], recorded["response"]
    kind = vendor if vendor in KNOWN_VENDORS else "openai-compatible"
    entry = {"kind": kind, "base_url": provider.url, "api_key": PROVIDER_KEY}
    await gateway.start(providers={"recorded": entry})
    content, body = response["body"].encode(), recorded["request"]["body"]
    answers = []
    for seed in seeds:
        parts = [content] if seed is None else split_at_random(content, seed)
        provider.answer = lambda request, _, parts=parts: stream(
            request, parts, response["status"], response["content_type"]
        )
        request = body | {"model": f"recorded/{body['model']}"}
        answers.append(await gateway.post(ROUTES[recorded["api"]], request))
    return recorded, content, answers


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
async def test_an_exchange_is_relayed_and_metered_whole_and_split(gateway, provider, file):
    seeds = [None, 1, 2]
    recorded, content, answers = await replay(gateway, provider, file, seeds)
    status, sent = recorded["response"]["status"], recorded["request"]["body"]

    for seen, answer, row in zip(provider.seen, answers, await gateway.rows(3), strict=True):
        for name in seen.body.keys() | sent.keys():
            if name not in SET_BY_THE_GATEWAY or sent.get(name) is not None:
                assert seen.body[name] == sent[name]

        if status == 401:  # The operator's problem, not the caller's.
            assert answer.error == (502, "provider_credential")
        elif status != 200 and b'"user_id"' in content:  # The operator's account id.
            assert (answer.status, answer.json) == (status, {"error": json.loads(content)["error"]})
        else:
            assert (answer.status, answer.content) == (status, content)

        if usage := recorded["usage"]:
            assert {name: row[name] for name in usage} == usage
            assert not row["estimated"]
        elif status == 200:
            assert row["estimated"] and row["input_tokens"] > 0 and row["output_tokens"] > 0
        else:
            assert (row["status"], row["input_tokens"], row["cost_usd"]) == ("error", 0, "0")


async def test_an_advisor_is_a_line_of_its_own_at_its_own_price(gateway, provider):
    file = FOLDER / "anthropic-messages/anthropic_anthropic-advisor-tool-redacted_0.json"
    await replay(gateway, provider, file, [None])
    charges = (await gateway.row())["charges"]
    assert [(line["model"], line["class"], line["quantity"]) for line in charges] == [
        ("claude-sonnet-5", "input", 2482),
        ("claude-sonnet-5", "output", 166),
        ("claude-fable-5", "input", 2564),
        ("claude-fable-5", "output", 99),
    ]
    assert (charges[2]["rate"], charges[3]["rate"]) == ("10", "50")


async def test_the_charge_that_openrouter_states_is_the_cost(gateway, provider):
    file = FOLDER / "openai-chat/openrouter_stream_openrouter-web-search-tool-usage-stream_0.json"
    await replay(gateway, provider, file, [None])
    assert (await gateway.row())["cost_usd"] == "0.0133176"
