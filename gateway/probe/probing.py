"""Prices a plan, makes its calls, and sums up each point."""

import secrets
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, Self

import msgspec

from gateway.errors import CallError, OperatorError
from gateway.money import Usd
from gateway.probe.caller import Caller, Timing, as_usd
from gateway.probe.plan import LEAST_INPUT, LEAST_OUTPUT, Point, plan

_ROOM = 0.75
"""The share of a window that a prompt is made to fill, since its count is not known."""


class Measured(msgspec.Struct, kw_only=True):
    """One point's results: mean counts and cost from the ledger, and median times."""

    series: str
    calls: int
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    first_token_ms: int | None
    total_ms: int
    tokens_per_second: float | None
    cost_usd: Usd | None
    distinct_answers: int | None = None


@dataclass
class Probe:
    model: str
    points: list[Point]
    most_usd: Usd | None
    """The worst-case cost, or None if the model has no price."""
    _caller: Caller
    _needs_marker: bool
    takes_temperature: bool = True
    spent_nanos: int = 0

    @classmethod
    async def of(
        cls, caller: Caller, name: str, most_input: int, most_output: int, repeats: int
    ) -> Self:
        """Plans a probe. For an alias it calls the first deployment, so nothing falls back."""
        facts = await _first_estimate(caller, name, input_tokens=LEAST_INPUT)
        model, room = facts["model"], int((facts["context_window"] or 10**9) * _ROOM)
        most_output = max(
            LEAST_OUTPUT, min(most_output, facts["max_output_tokens"] or room, room // 2)
        )
        most_input = max(LEAST_INPUT, min(most_input, room - most_output // 2))
        points, costs = plan(most_input, most_output, repeats), []
        for point in points:
            worst = await _first_estimate(
                caller, model, input_tokens=point.most_input, output_tokens=point.cap
            )
            costs += [worst["cost_usd"] and as_usd(worst["cost_usd"]["cold"])] * len(point.prompts)
        most = None if None in costs else Usd(sum(filter(None, costs)))
        return cls(model, points, most, caller, facts["needs_cache_marker"])

    async def run(self) -> AsyncIterator[Measured]:
        """Makes the calls one at a time, and stops at the first failure."""
        name = f"probe-{secrets.token_hex(4)}"
        for number, point in enumerate(self.points):
            if point.series == "temperature 0" and not self.takes_temperature:
                continue
            run = f"{name}-{number}"
            timings = [await self._call(run, point, prompt) for prompt in point.prompts]
            spent = await self._caller.spent(run, len(timings))
            self.spent_nanos += as_usd(spent["cost_usd"]) or 0
            if point.series != "warm-up":
                yield _measured(point, timings, spent)

    async def _call(self, run: str, point: Point, prompt: str) -> Timing:
        body: dict[str, object] = {"model": self.model, "max_completion_tokens": point.cap}
        body["messages"] = [{"role": "user", "content": prompt}]
        if self._needs_marker and point.series.endswith("prefix"):
            body["prompt_cache_key"] = "probe"  # It is translated to a marker.
        try:
            timing = await self._caller.chat(
                run, body | ({"temperature": 0} if self.takes_temperature else {})
            )
        except CallError as error:
            if not (
                self.takes_temperature and error.status == 400 and "temperature" in error.message
            ):
                raise
            self.takes_temperature = False
            return await self._caller.chat(run, body)
        self.takes_temperature &= "temperature" not in timing.changed
        return timing


async def _first_estimate(caller: Caller, model: str, **counts: int) -> dict[str, Any]:
    first = (await caller.estimates(model, **counts))[0]
    if "refused" in first:
        raise OperatorError(f"{model} cannot be probed. {first['refused']}")
    return first


def _measured(point: Point, timings: Sequence[Timing], spent: dict[str, Any]) -> Measured:
    calls, cost = len(timings), as_usd(spent["cost_usd"])
    firsts = [each.first_s for each in timings if each.first_s is not None]
    speeds = list(filter(None, map(_speed, timings)))
    texts = {each.text for each in timings}
    return Measured(
        series=point.series,
        calls=calls,
        input_tokens=round(spent["input_tokens"] / calls),
        cached_tokens=round(spent["cache_read_tokens"] / calls),
        output_tokens=round(spent["output_tokens"] / calls),
        first_token_ms=round(median(firsts) * 1000) if firsts else None,
        total_ms=round(median(each.total_s for each in timings) * 1000),
        tokens_per_second=round(median(speeds), 1) if speeds else None,
        cost_usd=None if cost is None else Usd(round(cost / calls)),
        distinct_answers=len(texts) if point.series == "temperature 0" and any(texts) else None,
    )


def _speed(timing: Timing) -> float | None:
    """Returns tokens a second after the first token, or overall if there was reasoning."""
    tokens = timing.usage.get("completion_tokens") or 0
    if (timing.usage.get("completion_tokens_details") or {}).get("reasoning_tokens"):
        return tokens / timing.total_s
    if timing.first_s is None or tokens < 2:
        return None
    return (tokens - 1) / (timing.total_s - timing.first_s)
