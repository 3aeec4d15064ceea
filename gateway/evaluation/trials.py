"""Makes the calls: every case through each route, the routes taking turns."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gateway.errors import CallError, OperatorError
from gateway.evaluation.case import Case
from gateway.probe.caller import Caller, as_usd
from gateway.text import as_label

_RETRY_FOR_S = 120
_OUTAGE_RETRIES = 2
_QUALITY_FAILURES = ("no_answer_passed", "context_length_exceeded", "unsupported_parameter")


class Trial(NamedTuple):
    route: str
    case: int
    answer: str
    failed: str | None
    """The check that failed, or the code of the error that the route answered with."""
    cost_nanos: int | None
    ms: int


class TrialPlan(NamedTuple):
    cases: Sequence[Case]
    routes: Sequence[str]
    repeats: int
    max_tokens: int | None
    """The output cap for cases that set none."""

    @property
    def calls(self) -> int:
        return len(self.cases) * len(self.routes) * self.repeats

    def request(self, route: str, case: Case) -> dict[str, object]:
        body = {**case.body, "model": route}
        if self.max_tokens and "max_tokens" not in body:
            body.setdefault("max_completion_tokens", self.max_tokens)
        return body


async def run_trials(
    caller: Caller, plan: TrialPlan, concurrency: int, done: Callable[[Trial], None]
) -> None:
    """Runs all trials. An error unrelated to quality stops it, after the calls in flight."""
    for route in plan.routes:
        try:
            await caller.warm_up(plan.request(route, plan.cases[0]))
        except CallError as error:
            if error.status == 404:
                raise OperatorError(error.message) from None
    waiting = (
        (route, case)
        for _ in range(plan.repeats)
        for case in range(len(plan.cases))
        for route in plan.routes
    )
    errors: list[OperatorError] = []

    async def work() -> None:
        while not errors and (turn := next(waiting, None)):
            try:
                done(await _trial(caller, plan, *turn))
            except OperatorError as error:
                errors.append(error)

    await asyncio.gather(*(work() for _ in range(concurrency)))
    if errors:
        raise errors[0]


async def _trial(caller: Caller, plan: TrialPlan, route: str, index: int) -> Trial:
    case, outages, deadline = plan.cases[index], 0, time.monotonic() + _RETRY_FOR_S
    while True:
        began = time.monotonic()
        try:
            answer, cost = await caller.answer(plan.request(route, case))
        except CallError as error:
            if error.code in _QUALITY_FAILURES:
                cost = as_usd(error.headers.get("x-tallygate-cost-usd", "0"))
                return Trial(route, index, error.message, error.code, cost, _ms_since(began))
            outages += error.status >= 500
            passing = error.status == 429 or (error.status >= 500 and outages <= _OUTAGE_RETRIES)
            pause = error.retry_after_s or 0.5
            if not passing or time.monotonic() + pause > deadline:
                raise OperatorError(
                    f"{route} answered the case {as_label(case.name)!r} with status "
                    f"{error.status}, so there is no verdict. {error.message}"
                ) from None
            await asyncio.sleep(pause)
        else:
            ms = _ms_since(began)
            failed = await asyncio.to_thread(case.failed_check, answer)
            return Trial(route, index, answer, failed, cost, ms)


def _ms_since(began: float) -> int:
    return round((time.monotonic() - began) * 1000)
