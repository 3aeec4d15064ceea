"""What fifty rules cost a call, and how a replay scales. Run by `make bench-policies`, on Linux."""

import asyncio
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import sqlalchemy as sa

from gateway.database.tables import ledger_rows
from tests.support.harness import CHAT, HELLO, priced, rule

CALLS, CALLERS, ROUNDS = 5_000, 20, 7
HEADERS = {"x-tallygate-feature": "f3", "x-tallygate-user": "ann", "x-tallygate-tags": "plan=free"}


def fifty_rules(action):
    """Five kinds of condition. Three of the rules match."""
    kinds = [
        'team == "t{n}" && model == "smart"',
        'feature == "f{n}" && input_tokens < 8000',
        '"plan" in tags && tags.plan == "free" && max_tokens == {n}',
        'user.startsWith("a") && !tools && !stream && size(user) == {n}',
        'api == "openai-chat" && hour == 24 + {n} || effort in ["xhigh", "max"]',
    ]
    return [
        rule(f"rule-{k}-{n}", when.format(n=n), **action)
        for n in range(10)
        for k, when in enumerate(kinds)
    ]


def cpu_s(pid):
    threads = Path(f"/proc/{pid}/task").iterdir()
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


async def cpu_us_per_call(gateway, url, pid):
    async def caller():
        for _ in range(CALLS // CALLERS):
            body, key = {"model": "openai/m", "messages": HELLO}, {"x-api-key": gateway.key}
            async with gateway.http.post(url + CHAT, json=body, headers=HEADERS | key) as reply:
                assert reply.status == 200 and await reply.read()

    before = cpu_s(pid)
    await asyncio.gather(*(caller() for _ in range(CALLERS)))
    await asyncio.sleep(1)  # The ledger's work is part of the cost.
    return (cpu_s(pid) - before) / CALLS * 1e6


async def test_fifty_rules(gateway, provider):
    script = Path(__file__).with_name("bare_relay.py")
    relay = await asyncio.create_subprocess_exec(
        sys.executable, script, provider.url, stdout=subprocess.PIPE
    )
    try:
        relay_url = f"http://127.0.0.1:{int(await relay.stdout.readline())}"
        gateway.rules()
        await gateway.spawn()
        rounds = []
        for _ in range(ROUNDS):
            rounds.append([await cpu_us_per_call(gateway, relay_url, relay.pid)])
            for rules in ([], fifty_rules({"max_tokens": {"limit": 999}})):
                gateway.rules(*rules)
                await asyncio.sleep(2)
                assert (await gateway.chat(HEADERS)).headers.get("x-tallygate-rules", "").count(
                    "rule"
                ) == 3 * bool(rules)
                rounds[-1].append(await cpu_us_per_call(gateway, gateway.url, gateway.process.pid))
                provider.seen.clear()
    finally:
        relay.terminate()
        await relay.wait()
    bare, without, with_rules = map(median, zip(*rounds, strict=True))
    extras = sorted(ruled - plain for _, plain, ruled in rounds)
    print(
        f"\nBare relay {bare:.0f} µs; gateway {without:.0f} µs; with 50 rules {with_rules:.0f} µs"
    )
    added, spread = median(extras), f"{extras[0]:.0f} to {extras[-1]:.0f}"
    print(f"The rules add {added:.0f} µs ({spread}): {added / bare:.2f} of the relay")


async def test_replaying_a_million_rows(either_database, gateway):
    await gateway.start(catalog={"openai/cheap": priced(0.1, 1)})
    for number in range(1_000):
        await gateway.chat(
            {"x-tallygate-feature": f"f{number % 50}", "x-tallygate-run": f"r{number}"}
        )
    await gateway.stop()
    gateway.rules(
        *fifty_rules({"route": "openai/cheap"}),
        rule("long", "steps > 5", deny="No."),
        file="draft.yaml",
    )
    for times in (100, 10):
        async with gateway.database.write() as connection:
            numbers = sa.union_all(
                *(
                    sa.select(sa.literal(f"-{times}-{n}", sa.Text).label("n"))
                    for n in range(1, times)
                )
            ).subquery()
            columns = [c + numbers.c.n if c.name in ("id", "run") else c for c in ledger_rows.c]
            copies = sa.select(*columns).select_from(ledger_rows.join(numbers, sa.true()))
            await connection.execute(ledger_rows.insert().from_select(ledger_rows.c.keys(), copies))
            rows = await connection.scalar(sa.select(sa.func.count()).select_from(ledger_rows))
        began, peak_kb = time.monotonic(), 0
        command = [sys.executable, "-m", "gateway", "policy", "replay", "draft.yaml"]
        with open("out.txt", "w") as output:
            replay = subprocess.Popen(command, stdout=output, stderr=output)
        while replay.poll() is None:
            status = Path(f"/proc/{replay.pid}/status").read_text()
            peak_kb = max(peak_kb, int((status.partition("VmHWM:")[2].split() or [0])[0]))
            time.sleep(0.1)
        seconds, said = time.monotonic() - began, Path("out.txt").read_text()
        assert f"{rows:,} calls cost" in said and " rows/s" in said
        where = "PostgreSQL" if "TALLYGATE_DATABASE_URL" in os.environ else "SQLite"
        rate = f"{rows / seconds:,.0f} a second"
        print(f"\n{where}: {rows:,} rows in {seconds:.0f} s, {rate}, {peak_kb // 1024} MB")
