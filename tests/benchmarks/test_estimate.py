"""How near `estimate` comes after one `probe` of the local model. Run by `make bench-estimate`."""

import asyncio
import random
import subprocess
import sys
import time
from statistics import median

from tests.support.engine import PROSE

SIZES = [(200, 60), (350, 300), (900, 20), (1_500, 150), (3_000, 80)]
NEVER_END = {"2": -100}


async def test_latency(gateway, model_folder):
    await gateway.spawn()
    command = sys.executable, "-m", "gateway", "probe", "local"
    await asyncio.to_thread(subprocess.run, command, check=True)
    words = PROSE.split() * 10

    def body(size, cap):
        text = f"{random.randrange(10**9)} {' '.join(words[: size * 3 // 4])}"
        settings = {"max_tokens": cap, "temperature": 0, "logit_bias": NEVER_END}
        return {"model": "local", "messages": [{"role": "user", "content": text}]} | settings

    # All are predicted first, or the later ones would learn from the earlier.
    asked = [await gateway.post("/v1/estimate", body(*size)) for size in SIZES]
    for size, [estimate] in zip(SIZES, (each.json["estimates"] for each in asked), strict=True):
        times = []
        for _ in range(3):
            began = time.perf_counter()
            usage = (await gateway.chat(**body(*size))).json["usage"]
            times.append(1000 * (time.perf_counter() - began))
        assert usage["completion_tokens"] == size[1]
        predicted, took = estimate["latency"]["total_ms"]["cold"], median(times)
        print(
            f"{usage['prompt_tokens']:6} in, {size[1]:3} out: {predicted:6} ms predicted,", end=""
        )
        print(f" {took:6.0f} taken, {predicted / took - 1:+.0%}")
