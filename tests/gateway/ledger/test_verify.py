"""`tallygate ledger verify` finds each kind of disagreement, and mends the sums."""

import asyncio
from contextlib import suppress

import pytest
import sqlalchemy as sa

from gateway.storage.tables import ledger_rows, rollups

LEFT = "x-tallygate-budget-remaining-usd"


@pytest.fixture
def verify(tallygate):
    async def verify(*options, status=0):
        done = await asyncio.to_thread(tallygate, "ledger", "verify", *options, status=status)
        return done.stdout

    return verify


async def tamper(gateway, statement):
    async with gateway.database.write() as connection:
        await connection.execute(statement)


async def test_a_sound_ledger_passes_while_calls_go_on(
    either_database, either_store, gateway, verify
):
    async def caller(name):
        while True:
            await gateway.chat(user=name, max_tokens=5)

    await gateway.start()
    await gateway.budget(usd="100")
    await gateway.budget(tokens=10**9, each="user", period="day")
    for name in "abc":
        await gateway.chat(user=name, max_tokens=5)
    await gateway.rows(3)
    traffic = asyncio.gather(*map(caller, "abc"))
    said = await verify("--repair")
    traffic.cancel()
    with suppress(asyncio.CancelledError):
        await traffic
    assert said.count("all agree") == 4
    assert "counters: 4 checked" in said


async def test_wrong_rollups_and_the_counters_built_from_them_are_repaired(
    either_database, either_store, gateway, verify
):
    await gateway.start()
    for feature in "aab":
        await gateway.chat({"x-tallygate-feature": feature})
    await gateway.rows(3)
    await tamper(gateway, rollups.update().filter_by(feature="a").values(cost_nanos=10**8))
    await tamper(gateway, rollups.delete().filter_by(feature="b", span_s=900))
    await gateway.budget(usd="1")

    assert "team 'support': off in cost_nanos by +99,940,000" in await verify(status=1)
    repaired = await verify("--repair")
    assert "is at $0.10003, and the ledger has $0.00009" in repaired
    assert repaired.count("now repaired") == 2
    assert (await verify()).count("all agree") == 4
    assert (await gateway.chat()).headers[LEFT] == "0.99988"


async def test_a_counter_that_redis_lost_is_found_with_no_gateway_running(
    on_redis, gateway, verify
):
    await gateway.start()
    await gateway.budget(usd="1")
    await gateway.chat()
    await gateway.stop()
    assert "counters: 1 checked, all agree" in await verify()
    on_redis.client.delete(*on_redis.client.keys("*:count:*"))
    assert "is at $0, and the ledger has $0.00003" in await verify(status=1)
    await verify("--repair")
    await gateway.start()
    assert (await gateway.chat()).headers[LEFT] == "0.99994"


async def test_an_altered_or_missing_row_is_found_and_cannot_be_repaired(
    either_database, gateway, verify
):
    await gateway.start()
    for _ in range(3):
        await gateway.chat()
    await gateway.stop()
    await tamper(
        gateway, ledger_rows.update().filter_by(sequence=1).values(cost_nanos=sa.literal(5))
    )
    await tamper(gateway, ledger_rows.delete().filter_by(sequence=2))
    said = await verify("--repair", status=1)
    assert "costs $0.000000005; its charges, $0.00003" in said
    assert "1 of the rows that gateway" in said
    assert "no gateway is running" in said
