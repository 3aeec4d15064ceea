"""Every kind of call takes the same phases, so what one of them checks, all do."""

import json
import re
import sys
from datetime import UTC, datetime
from itertools import count
from pathlib import Path

import pytest

from gateway.budgets.budget import Amount
from gateway.budgets.enforcer import HoldRequest
from gateway.budgets.scope import attribution_of
from gateway.catalog.pricing import Bill, lump_sum
from gateway.catalog.usage import Tokens
from gateway.dialects.openai.chat.dialect import CHAT
from gateway.errors import CallError
from gateway.ledger.row import Cost, with_cost
from gateway.proxy.reserve import FixedDemand
from tests.support.harness import rule, until
from tests.support.rows import make_row

MAP = (Path(__file__).parents[3] / "docs/code-map.md").read_text()


async def test_a_streamed_call_passes_the_maps_functions_in_order(gateway):
    steps = re.findall(r"^\| \d+ \| `(\S+)` \| `(\S+)` \|", MAP, re.MULTILINE)
    assert 10 < len(steps) <= 15
    await gateway.start()
    await gateway.budget(usd="1")
    entered = []

    def note(frame, event, _):
        if event == "call":
            file = frame.f_code.co_filename.rpartition("/gateway/")[2]
            entered.append((file, frame.f_code.co_qualname))

    sys.setprofile(note)
    try:
        await gateway.chat(stream=True)
        await gateway.row()
    finally:
        sys.setprofile(None)
    rest = iter(entered)
    assert [step for step in steps if step not in rest] == []


async def test_a_call_an_estimate_and_explain_agree_on_a_model_that_is_not_allowed(
    gateway, tallygate
):
    gateway.rules(rule("only-m", allow={"models": ["m"]}))
    await gateway.start()
    asked = {"model": "openai/m", "input": "Hi", "tools": [{"type": "image_generation"}]}
    refusal = await gateway.respond(**asked)
    assert refusal.error == (403, "model_not_allowed")
    [estimate] = (await gateway.post("/v1/estimate", asked)).json["estimates"]
    Path("request.json").write_text(json.dumps(asked))
    explained = tallygate.json("policy", "explain", "request.json")
    assert estimate["refused"] == explained["refused"] == refusal.message


async def test_an_estimate_refuses_an_id_that_is_not_the_teams(gateway):
    await gateway.start()
    asked = {"model": "openai/m", "input": "Hi", "previous_response_id": "resp_theirs"}
    [estimate] = (await gateway.post("/v1/estimate", asked)).json["estimates"]
    assert estimate["code"] == "previous_response_not_found"


async def test_a_cache_hit_raises_the_alert_of_a_budget_on_steps(gateway, caplog):
    gateway.rules(rule("cached", cache={"ttl": 60}))
    await gateway.start()
    await gateway.budget(steps=4, each="run", period="total", thresholds=(50,))
    await gateway.chat({"x-tallygate-run": "first"})
    for _ in range(2):
        hit = await gateway.chat({"x-tallygate-run": "second"})
        assert hit.headers["x-tallygate-cache"] == "hit"
    await until(lambda: "run 'second' has reached 50%" in caplog.text)


async def test_a_hold_cannot_end_twice(gateway):
    await gateway.start()
    enforcer = gateway.server.runtime.accounting.enforcer
    request = HoldRequest(attribution_of({}), [], Amount(), {})
    _, hold = await enforcer.reserve(request, enforcer.queue.position())
    enforcer.release(hold)
    with pytest.raises(AssertionError, match="ends once"):
        enforcer.release(hold)


async def test_a_demand_behind_another_call_waits_while_the_store_is_down(on_redis, gateway):
    await gateway.start(timeouts={"budget_wait": "50ms"})
    await gateway.budget(usd="1")
    admission, whose = (
        gateway.server.reloader.current.pipeline.admission,
        attribution_of({"team": gateway.team}),
    )
    request, asked = (
        HoldRequest(whose, admission.directory.budgets_for(whose), Amount(1), {}),
        count(),
    )
    [counter] = admission.enforcer.counters(request, datetime.now(UTC)).values()
    await admission.enforcer.queue.position().wait(counter, 1)
    on_redis.stop()
    await gateway.until_ready("counters", "failing")

    class Counted(FixedDemand):
        def request(self):
            assert next(asked) < 10, "It asks again and again, and never lets the loop run."
            return self.fixed

    with pytest.raises(CallError) as refusal:
        await admission.hold(Counted(request), CHAT)
    assert refusal.value.code == "budgets_unavailable"


@pytest.mark.parametrize(
    ("cost", "fault"),
    [
        (Cost(Tokens(output=-1)), "negative"),
        (Cost(bill=Bill(-5, [lump_sum("m", "billed", -5)])), "negative"),
        (Cost(doubt_nanos=-1), "negative"),
        (Cost(bill=Bill(6, [lump_sum("m", "billed", 5)])), "add up"),
    ],
)
def test_a_row_takes_no_cost_that_is_impossible(cost, fault):
    with pytest.raises(AssertionError, match=fault):
        with_cost(make_row(), cost)
