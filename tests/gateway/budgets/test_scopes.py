"""Whose calls a budget counts, and what a team can see of that."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from gateway.access.keys import find_key
from gateway.access.roles import Role
from tests.support.harness import priced
from tests.support.rows import make_row, store

pytestmark = pytest.mark.usefixtures("either_store")


def who(**labels):
    return {f"x-tallygate-{name}": value for name, value in labels.items()}


@pytest.fixture
async def sales(gateway):
    """The headers of another team, on a gateway that is now running."""
    catalog = dict.fromkeys(["openai/other", "openai/m-2026-01-01"], priced(1, 10))
    await gateway.start(catalog=catalog, models={"smart": "openai/m"})
    return await gateway.other_team()


async def statuses(gateway, *calls):
    return [(await gateway.chat(**call)).status for call in calls]


async def test_the_organisations_budget_is_shared_by_all_teams(gateway, sales):
    await gateway.budget(steps=2, team="")
    assert await statuses(gateway, {}, {"headers": sales}, {}, {"headers": sales}) == [
        200,
        200,
        402,
        402,
    ]


async def test_a_keys_budget_leaves_the_teams_other_keys_alone(gateway, sales):
    other = {"authorization": f"Bearer {await gateway.new_key()}"}
    await gateway.budget(steps=1, key_id=(await gateway.change(find_key, "app")).id)
    assert await statuses(gateway, {}, {}, {"headers": other}) == [200, 402, 200]


async def test_a_features_budget(gateway, sales):
    await gateway.budget(steps=1, feature="faq")
    faq, theirs = {"headers": who(feature="faq")}, {"headers": sales | who(feature="faq")}
    assert await statuses(gateway, faq, faq, {}, theirs) == [200, 402, 200, 200]


async def test_a_models_budget_holds_under_any_of_its_names(gateway, sales):
    await gateway.budget(steps=1, team="", provider="openai", model="m")
    names = ["smart", "openai/m", "OpenAI/M", "openai/m-2026-01-01", "openai/other"]
    assert await statuses(gateway, *({"model": name} for name in names)) == [
        200,
        402,
        402,
        402,
        200,
    ]


async def test_each_user_has_the_default_unless_given_a_budget_of_their_own(gateway, sales):
    await gateway.chat(who(user="ann"))
    await gateway.budget(steps=2, team="", each="user")
    await gateway.budget(steps=3, user="bo")

    async def answered(headers):
        return (await statuses(gateway, *[{"headers": headers}] * 4)).count(200)

    callers = [who(user="ann"), who(user="bo"), who(user="cy"), sales | who(user="ann"), {}]
    assert [await answered(headers) for headers in callers] == [1, 3, 2, 2, 4]
    assert "for team 'support', user 'cy'" in (await gateway.chat(who(user="cy"))).message


async def test_a_users_own_budget_does_not_lift_a_default_for_one_model(gateway, sales):
    await gateway.budget(steps=1, each="user", alias="smart")
    await gateway.budget(steps=9, user="ann")
    call = {"headers": who(user="ann"), "model": "smart"}
    assert await statuses(gateway, call, call) == [200, 402]


async def test_eight_first_calls_of_an_unseen_user_who_cannot_afford_one(gateway, provider):
    await gateway.start()
    await gateway.budget(usd="0.00001", each="user")
    answers = await asyncio.gather(*(gateway.chat(who(user="new")) for _ in range(8)))
    assert ([answer.status for answer in answers], provider.seen) == ([402] * 8, [])


async def test_a_limit_on_steps_stops_a_runaway_run_and_survives_a_restart(gateway, provider):
    await gateway.start()
    await gateway.budget(steps=5, each="run", period="total")
    provider.replies({"error": {}}, 500)
    assert (await gateway.chat(who(run="loop"))).status == 500  # No step.
    provider.answer = provider.usual
    answers = await asyncio.gather(*(gateway.chat(who(run="loop")) for _ in range(30)))
    assert [answer.status for answer in answers].count(200) == 5
    await gateway.stop()
    await gateway.start()
    assert "hard budget of 5 steps" in (await gateway.chat(who(run="loop"))).message
    fresh = await gateway.chat(who(run="another"))
    assert fresh.headers["x-tallygate-budget-remaining-steps"] == "4"


async def test_a_run_is_forgotten_after_a_week_of_silence(either_database, gateway):
    await gateway.prepare()
    ages = {"old": [8, 9], "resumed": [6, 9]}
    now = datetime.now(UTC)
    rows = [make_row(run=run, started_at=now - timedelta(n)) for run in ages for n in ages[run]]
    await store(gateway.database, rows)
    await gateway.budget(steps=2, each="run", period="total")
    await gateway.start()
    assert await statuses(gateway, *({"headers": who(run=run)} for run in ages)) == [200, 402]


async def test_all_budgets_that_apply_are_held_together(gateway, provider):
    await gateway.start()
    await gateway.budget(usd="1", team="")
    await gateway.budget(usd="0.5")
    await gateway.budget(tokens=500, each="user", period="day")
    answer = await gateway.chat(who(user="ann"), max_tokens=9000)
    assert 400 < provider.seen[0].cap < 500
    assert answer.headers["x-tallygate-budget-remaining-usd"] == "0.49997"
    assert answer.headers["x-tallygate-budget-remaining-tokens"] == "488"


async def test_a_team_sees_its_own_usage_and_nobody_elses(either_database, gateway, sales):
    await gateway.budget(usd="100", team="")
    await gateway.budget(usd="7", team="sales")
    await gateway.budget(usd="1")
    await gateway.budget(tokens=5000, team="", each="user")
    await gateway.limit("requests", 60)
    for headers in [who(user="ann"), who(user="ann"), who(user="bo"), *[sales | who(user="x")] * 3]:
        await gateway.chat(headers)
    await gateway.rows(6)

    viewer = {"authorization": f"Bearer {await gateway.new_key(role=Role.VIEWER)}"}
    usage = (await gateway.get("/v1/usage", viewer)).json
    assert (usage["team"], usage["spend"]["total"]["cost_usd"]) == ("support", "0.00009")
    assert [(b["scope"], b["limit"], b["spent"]) for b in usage["budgets"]] == [
        ({"team": "support", "user": "ann"}, 5000, 24),
        ({"team": "support"}, "1", "0.00009"),
    ]
    assert [(limit["rate"], limit["limit"]) for limit in usage["rate_limits"]] == [("requests", 60)]

    bo = (await gateway.get("/v1/usage?user=bo&by=day,user")).json
    assert [(row["user"], row["requests"]) for row in bo["spend"]["rows"]] == [("bo", 1)]
    assert [budget["spent"] for budget in bo["budgets"]] == [12, "0.00009"]
    assert (await gateway.get("/v1/usage?by=nonsense")).error == (400, "invalid_request")
