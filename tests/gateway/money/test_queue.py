"""Calls that only other calls' holds are in the way of wait their turn."""

import asyncio

from aiohttp import web

from gateway.budgets import queue
from tests.support.fake_provider import chat_reply, chat_usage
from tests.support.harness import until


class Gate:
    """A provider that answers each call, by its `user`, only when it is told to."""

    def __init__(self, provider):
        self._provider, self._open = provider, {}
        provider.answer = self.answer

    @property
    def order(self):
        return [seen.body["user"] for seen in self._provider.seen]

    def release(self, *users):
        for user in users:
            self._open.setdefault(user, asyncio.Event()).set()

    async def answer(self, request, seen):
        await self._open.setdefault(seen.body["user"], asyncio.Event()).wait()
        return web.json_response(chat_reply(chat_usage(10, 2)))


async def arrive(gateway, provider, user, cents, headers=None):
    """Starts a call that holds about this much, and returns it once it is sent or is in line."""
    before = len(provider.seen) + gateway.waiting
    call = asyncio.create_task(gateway.chat(headers, user=user, max_tokens=cents * 1_000))
    await until(lambda: len(provider.seen) + gateway.waiting > before)
    return call


async def test_small_calls_do_not_overtake_a_large_one(either_store, gateway, provider):
    gate = Gate(provider)
    await gateway.start()
    await gateway.budget(usd="1")
    sizes = {"first": 60, "large": 95, "small": 10, "last": 92}
    calls = [await arrive(gateway, provider, user, cents) for user, cents in sizes.items()]
    assert gate.order == ["first"]
    gate.release(*sizes)
    assert [(await call).status for call in calls] == [200] * 4
    assert gate.order == list(sizes)
    assert [seen.cap for seen in provider.seen] == [cents * 1_000 for cents in sizes.values()]


async def test_the_order_holds_across_replicas(production, on_redis, gateway, provider):
    gate = Gate(provider)
    await gateway.start()
    await (other := await gateway.replica()).start()
    await gateway.budget(usd="1")
    await other.settled()
    calls = [
        await arrive(gateway, provider, "first", 60),
        await arrive(other, provider, "large", 95),
    ]
    redis = on_redis.client
    await until(lambda: any("waiting:" in str(redis.hkeys(key)) for key in redis.keys("*count:*")))
    calls.append(await arrive(gateway, provider, "small", 10))
    assert gate.order == ["first"]
    gate.release("first", "large", "small")
    assert [(await call).status for call in calls] == [200] * 3
    assert gate.order == ["first", "large", "small"]


async def test_a_call_that_leaves_gives_up_its_place(gateway, provider):
    gate = Gate(provider)
    await gateway.start()
    await gateway.budget(usd="1")
    first, large, small = [
        await arrive(gateway, provider, *c) for c in (("a", 60), ("b", 95), ("c", 10))
    ]
    large.cancel()
    await until(lambda: gate.order == ["a", "c"])
    gate.release("a", "c")
    await asyncio.gather(first, small)


async def test_one_teams_line_holds_up_no_other_team(gateway, provider):
    gate = Gate(provider)
    await gateway.start()
    sales = await gateway.other_team()
    await gateway.budget(usd="1")
    await gateway.budget(usd="2", team="")
    calls = [await arrive(gateway, provider, "a", 60), await arrive(gateway, provider, "b", 95)]
    calls.append(await arrive(gateway, provider, "c", 120, sales))
    await until(lambda: gate.order == ["a", "c"])
    gate.release("a", "b", "c")
    assert [(await call).status for call in calls] == [200] * 3


async def test_a_call_that_can_never_fit_and_a_full_line_are_told_at_once(
    gateway, provider, monkeypatch
):
    monkeypatch.setattr(queue, "MAX_IN_LINE", 1)
    gate = Gate(provider)
    await gateway.start()
    await gateway.budget(usd="1")
    calls = [await arrive(gateway, provider, "a", 60), await arrive(gateway, provider, "b", 95)]
    huge = [{"role": "user", "content": "word " * 1_100_000}]
    assert (await gateway.chat(user="c", messages=huge)).error == (402, "budget_exceeded")
    assert (await gateway.chat(user="d")).error == (429, "budget_busy")
    gate.release("a", "b")
    await asyncio.gather(*calls)
