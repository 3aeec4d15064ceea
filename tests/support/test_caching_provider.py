"""The caching fake keeps to the providers' rules, since the lint is measured against it."""

import aiohttp
import pytest

from tests.support.caching_provider import CachingProvider
from tests.support.fake_provider import FakeProvider

LONG = " word" * 1500


def marked(text, **ttl):
    return {"type": "text", "text": text, "cache_control": {"type": "ephemeral"} | ttl}


def claude(cache, system, content="Hi", **more):
    messages = [{"role": "user", "content": content}]
    body = {"model": "claude-sonnet-4-5", "system": system, "messages": messages} | more
    usage = cache.reply("/v1/messages", body)["usage"]
    return usage["cache_read_input_tokens"], usage["cache_creation_input_tokens"]


def test_claude_keeps_what_is_marked_long_enough_and_used_in_time():
    cache = CachingProvider()
    assert claude(cache, LONG) == (0, 0)
    assert claude(cache, [marked(LONG)], model="claude-haiku-4-5") == (0, 0)
    for pause, expected in [(0, (0, 1501)), (299, (1501, 0)), (299, (1501, 0)), (301, (0, 1501))]:
        cache.now += pause
        header = {"type": "text", "text": f"x-anthropic-billing-header: {cache.now}"}
        assert claude(cache, [header, marked(LONG)]) == expected


@pytest.mark.parametrize(("added", "read"), [(19, 1505), (20, 0)])
def test_claude_looks_back_twenty_blocks(added, read):
    cache, automatic = CachingProvider(), {"cache_control": {"type": "ephemeral"}}
    claude(cache, LONG, "Hi", **automatic)
    assert (
        claude(cache, LONG, [{"type": "text", "text": "Hi"}] * (added + 1), **automatic)[0] == read
    )


def test_tool_choice_loses_only_the_messages_and_writes_are_split_by_lifetime():
    cache, prompt = CachingProvider(), ([marked(LONG, ttl="1h")], [marked("Hi")])
    claude(cache, *prompt)
    split = {"ephemeral_5m_input_tokens": 4, "ephemeral_1h_input_tokens": 1501}
    assert cache.usages[0]["cache_creation"] == split
    assert claude(cache, *prompt, tool_choice={"type": "any"}) == (1501, 4)


def test_earlier_openai_models_read_in_steps_and_write_for_free():
    cache = CachingProvider()
    for ending in (" one", " two"):
        messages = [{"role": "user", "content": LONG + ending}]
        cache.reply("/v1/chat/completions", {"model": "gpt-4o", "messages": messages})
    details = [usage["prompt_tokens_details"] for usage in cache.usages]
    assert details == [{"cached_tokens": 0}, {"cached_tokens": 1408}]


def test_later_openai_models_read_only_what_ended_at_a_breakpoint():
    cache, head = CachingProvider(), {"model": "gpt-5.6-sol", "instructions": LONG}
    for more in (
        {"input": "One"},
        {"input": "Two"},
        {"input": "Go", "previous_response_id": "resp_1"},
    ):
        cache.reply("/v1/responses", head | more)
    details = [usage["input_tokens_details"] for usage in cache.usages]
    counts = [(each["cached_tokens"], each["cache_write_tokens"]) for each in details]
    assert counts == [(0, 1507), (0, 1507), (1507, 8)]


@pytest.mark.parametrize(("markers", "status"), [(4, 200), (5, 400)])
async def test_a_fifth_marker_is_refused_over_http(markers, status):
    messages = [{"role": "user", "content": [marked("Hi")] * markers}]
    body = {"model": "claude-opus-5", "messages": messages}
    async with FakeProvider() as provider, aiohttp.ClientSession() as session:
        provider.answer = CachingProvider().answer
        async with session.post(f"{provider.url}/v1/messages", json=body) as response:
            assert response.status == status
