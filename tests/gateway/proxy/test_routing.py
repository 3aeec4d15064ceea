"""Which provider a model's name leads to, and what happens when that one fails."""

from collections import Counter

import pytest
from aiohttp import web

from tests.support.fake_provider import chunk
from tests.support.harness import PROVIDER_KEY, priced
from tests.support.postgres import free_port


@pytest.mark.parametrize(
    ("name", "answered_by"),
    [
        ("gpt-9-released-yesterday", "openai/gpt-9-released-yesterday"),
        ("OpenAI/gpt-4o", "openai/gpt-4o"),
        ("SMART", "openai/m"),
        ("qwen3-32b", "gpu/qwen3-32b"),
        ("deepseek-chat", "openrouter/deepseek/deepseek-chat"),
        ("openrouter/openai/gpt-4o", "openrouter/openai/gpt-4o"),
    ],
)
async def test_a_name_is_an_alias_a_qualified_name_or_a_bare_one(
    gateway, provider, name, answered_by
):
    await gateway.start(
        providers={
            "openrouter": {"base_url": provider.url, "api_key": PROVIDER_KEY},
            "gpu": {"kind": "openai-compatible", "base_url": provider.url},
        },
        models={"smart": "openai/m"},
        catalog={"gpu/qwen3-32b": priced(1, 1)},
    )
    assert (await gateway.chat(model=name)).headers["x-tallygate-model"] == answered_by
    assert provider.seen[0].body["model"] == answered_by.partition("/")[2]


async def test_an_unknown_model_is_a_404_with_the_nearest_names(gateway):
    await gateway.start(models={"smart": "openai/m"})
    answer = await gateway.chat(model="smrat")
    assert answer.error == (404, "model_not_found")
    assert "Did you mean 'smart'?" in answer.message
    assert "no mistral provider" in (await gateway.chat(model="mistral-large-latest")).message
    row = (await gateway.rows(2))[0]
    assert (row["status"], row["requested_model"], row["model"]) == ("refused", "smrat", "")


async def test_a_model_that_cannot_take_a_call_is_not_replaced_by_its_fallback(gateway, provider):
    await gateway.start(models={"smart": {"deployments": "anthropic/m", "fallback": "openai/m"}})
    assert (await gateway.chat(model="smart", n=2)).error == (400, "unsupported_parameter")
    embedding = await gateway.post("/v1/embeddings", {"model": "smart", "input": "Hi"})
    assert embedding.error == (400, "unsupported_api")
    assert provider.seen == []


async def test_a_deployment_that_cannot_take_a_call_is_passed_over(gateway):
    deployments = [{"model": "anthropic/m", "weight": 1000}, "openai/m"]
    await gateway.start(models={"smart": {"deployments": deployments}})
    assert (await gateway.chat(model="smart", n=2)).headers["x-tallygate-model"] == "openai/m"
    assert (await gateway.row())["status"] == "ok"


async def test_a_bare_name_finds_its_cloud(gateway, vendors):
    del gateway.config["providers"]["anthropic"], gateway.config["catalog"]
    await gateway.start()
    for name, provider in [
        ("gemini-2.5-flash", "gemini"),
        ("claude-opus-4-7", "vertex"),
        ("us.anthropic.claude-sonnet-4-6", "bedrock"),
    ]:
        assert (await gateway.chat(model=name)).headers["x-tallygate-model"] == f"{provider}/{name}"


async def test_deployments_share_calls_by_weight(gateway, provider):
    deployments = [{"model": "openai/a", "weight": 3}, {"model": "openai/b"}]
    await gateway.start(models={"smart": {"deployments": deployments}})
    for _ in range(400):
        await gateway.chat(model="smart")
    assert 240 < Counter(seen.body["model"] for seen in provider.seen)["a"] < 360


@pytest.mark.parametrize("status", [401, 429, 500, 529])
@pytest.mark.parametrize("streamed", [False, True])
async def test_a_failure_falls_back_unseen_and_each_attempt_has_a_row(
    gateway, provider, status, streamed
):
    async def answer(request, seen):
        if seen.body["model"] == "broken":
            return web.json_response({"error": {}}, status=status, headers={"retry-after": "9"})
        return await provider.usual(request, seen)

    provider.answer = answer
    await gateway.start(
        providers={"down": {"kind": "ollama", "base_url": f"http://127.0.0.1:{free_port()}"}},
        models={
            "smart": {"deployments": "down/m", "fallback": ["backup"]},
            "backup": {"deployments": "openai/broken", "fallback": ["smart", "openai/m"]},
        },
    )
    reply = await gateway.chat(model="smart", stream=streamed)
    assert (reply.status, reply.headers["x-tallygate-model"]) == (200, "openai/m")
    assert "retry-after" not in reply.headers
    assert [
        (r["attempt"], r["model"], r["status"], r["cost_usd"]) for r in await gateway.rows(3)
    ] == [
        (1, "m", "error", "0"),
        (2, "broken", "error", "0"),
        (3, "m", "ok", "0.00003"),
    ]


async def test_neither_a_callers_mistake_nor_a_committed_stream_falls_back(gateway, provider):
    await gateway.start(models={"smart": {"deployments": "openai/a", "fallback": "openai/b"}})
    provider.replies({"error": {"message": "Bad temperature"}}, 400)
    assert (await gateway.chat(model="smart")).status == 400
    provider.streams(chunk("Half"))
    assert b"provider_disconnected" in (await gateway.chat(model="smart", stream=True)).content
    assert [seen.body["model"] for seen in provider.seen] == ["a", "a"]


async def test_a_fallback_that_cannot_take_the_call_does_not_hide_the_failure(gateway, provider):
    await gateway.start(models={"smart": {"deployments": "openai/m", "fallback": "anthropic/m"}})
    provider.replies({"error": {"message": "Down"}}, 503)
    answer = await gateway.chat(model="smart", n=2)
    assert (answer.status, answer.message) == (503, "Down")
    assert [row["error"] for row in await gateway.rows(2)] == [
        "provider_http_503",
        "unsupported_parameter",
    ]


@pytest.mark.parametrize(
    ("vendor", "cap_field", "asks_for_usage"),
    [
        ("groq", "max_completion_tokens", True),
        ("mistral", "max_tokens", False),
        ("deepseek", "max_tokens", True),
        ("together", "max_tokens", True),
        ("openrouter", "max_completion_tokens", True),
        ("ollama", "max_tokens", True),
        ("vllm", "max_completion_tokens", True),
    ],
)
async def test_a_well_known_vendor_gets_the_fields_that_it_obeys(
    gateway, provider, vendor, cap_field, asks_for_usage
):
    await gateway.start(providers={vendor: {"base_url": provider.url, "api_key": PROVIDER_KEY}})
    answer = await gateway.chat(model=f"{vendor}/any", max_completion_tokens=9, stream=True)
    sent = provider.seen[0].body
    assert {name: cap for name, cap in sent.items() if name.startswith("max_")} == {cap_field: 9}
    assert ("stream_options" in sent) == asks_for_usage
    assert ("x-tallygate-changed" in answer.headers) == (cap_field == "max_tokens")
