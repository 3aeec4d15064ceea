"""Peak memory while a batch is checked, sent and settled. Run by `make bench-batches`."""

import re
import time
from pathlib import Path

import pytest

from tests.support.batch_clients import submit
from tests.support.batch_provider import BatchProvider
from tests.support.harness import rule

LINES = 10_000


def peak_mb(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


@pytest.mark.parametrize("vendor", ["openai", "anthropic"])
async def test_peak_memory(gateway, provider, vendor):
    hosted = BatchProvider(provider)
    gateway.rules(rule("batches", batch=True, max_tokens={"limit": 100}))
    await gateway.spawn()
    await gateway.budget(usd="100000")
    hosted.end((await submit(gateway, vendor, 10)).id)
    await gateway.rows(stored := 10)
    print(f"\n{vendor}: {(before := peak_mb(gateway.process.pid)):.0f} MB after a batch of ten")
    for line_kb in (1, 20):
        messages, began = [{"role": "user", "content": "word " * 200 * line_kb}], time.monotonic()
        batch = await submit(gateway, vendor, LINES, messages=messages)
        took = time.monotonic() - began
        hosted.end(batch.id)
        await gateway.rows(stored := stored + LINES)
        peak = peak_mb(gateway.process.pid)
        print(f"{line_kb * 10} MB batch: {peak:.0f} MB, {peak / before:.2f} times, in {took:.0f} s")
