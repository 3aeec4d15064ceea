"""Rules that have the lint warn, deny and repair."""

import json

import pytest

from tests.lint_corpus.client import Client
from tests.lint_corpus.prose import CODING, LEGAL, SUPPORT
from tests.lint_corpus.toolboxes import coding_tools
from tests.lint_corpus.wire import user
from tests.support.caching_provider import CachingProvider
from tests.support.harness import rule, total_cost

SONNET, LINT = "claude-sonnet-4-5", "x-tallygate-lint"
EVERYTHING = {
    "repair": ["markers", "Cache-Key", "tool_order"],
    "drop": "x-anthropic-billing-header",
}


def with_first_lines(app, *lines):
    system = app.prompt(SUPPORT)
    return [app.ask(f"{line}\n{system}", SUPPORT) for line in lines]


def clocks(app, day):
    return with_first_lines(app, *(f"Time: 2026-03-0{day} 10:00:0{n}" for n in range(3)))


async def test_observe_is_silent_warn_has_a_header_and_off_counts_nothing(
    gateway, cache, send, causes
):
    gateway.rules(*(rule(mode, f'feature == "{mode}"', lint=mode) for mode in ("warn", "off")))
    await gateway.start()
    said = {}
    for day, mode in enumerate(("usual", "warn", "off"), 1):
        app = Client("messages", SONNET, mode)
        answers = await send(app, clocks(app, day), feature=mode)
        said[mode] = [answer.headers.get(LINT) for answer in answers]
    assert said["usual"] == said["off"] == [None] * 3
    first, second, _ = said["warn"]
    start = 'volatile-content;path="system[0].text";kind=time;'
    assert first.startswith(f"{start}offset=6;") and first.endswith(";guess")
    assert second.startswith(f"{start}offset=24;tokens=") and "guess" not in second
    assert {(c.feature, c.calls) for c in await causes()} == {("usual", 2), ("warn", 2)}


async def test_deny_acts_on_evidence_and_lets_an_edit_and_a_fix_through(
    gateway, provider, cache, send
):
    gateway.rules(rule("strict", lint="deny"))
    await gateway.start()
    app = Client("messages", SONNET, 1)
    lines = ("Time: 2026-03-02 10:00:01", "Time: 2026-03-02 10:00:02", *["Be kind."] * 3)
    guessed, denied, *fixed = await send(app, with_first_lines(app, *lines))
    assert guessed.status == 200 and guessed.headers[LINT].endswith("guess")
    assert denied.error == (403, "breaks_prompt_cache") and "Move the time" in denied.message
    assert [answer.status for answer in fixed[1:]] == [200, 200]

    app = Client("messages", SONNET, 2)
    names = await send(
        app, with_first_lines(app, "You serve Ada.", "You serve Bo.", "You serve Cy.")
    )
    assert [answer.status for answer in names] == [200, 200, 403]
    rows = await gateway.rows(8)
    assert sum(row["status"] == "ok" for row in rows) == len(provider.seen)


async def test_deny_leaves_alone_what_only_lacks_a_marker_or_is_a_users_own(gateway, cache, send):
    gateway.rules(rule("strict", lint="deny"))
    await gateway.start()
    app = Client("messages", SONNET, 1)
    system, document = app.prompt(SUPPORT), app.document(LEGAL)
    calls = [app.ask(system, turns) for turns in app.dialogue(SUPPORT, 6)]
    calls += [app.turn(system, [user(f"{app.uuid()} {document}")]) for _ in range(3)]
    calls += with_first_lines(Client("messages", SONNET, 2), "We open at 9:00.", "We open at 8:30.")
    answers = await send(app, calls)
    assert {answer.status for answer in answers} == {200}
    assert "missing-breakpoint" in answers[5].headers[LINT] and "uuid" in answers[8].headers[LINT]


async def test_repairs_respect_the_callers_own_markers(gateway, provider, cache, send):
    gateway.rules(rule("mend", lint={"repair": "markers", "drop": "Time:"}))
    await gateway.start()
    app = Client("messages", SONNET, 1)
    hour, usual = ({"cache_control": {"type": "ephemeral"} | ttl} for ttl in ({"ttl": "1h"}, {}))
    texts = ("x-anthropic-billing-header: a", app.prompt(CODING), "Be brief.", "Be kind.")
    four = [{"type": "text", "text": text} | usual for text in texts]
    clock = {"type": "text", "text": "Time: noon"} | usual
    kept = {"type": "text", "text": texts[1]}
    for system, sent in [
        (four, four),
        ([kept | hour, clock], [kept | hour]),
        ([clock, kept], [kept | usual]),
    ]:
        [answer] = await send(
            app, [app.body(None, app.loop(2)[1], coding_tools()) | {"system": system}]
        )
        assert (answer.status, provider.seen[-1].body["system"]) == (200, sent)


@pytest.mark.parametrize("dialect", ["messages", "chat", "responses"])
async def test_markers_come_close_to_the_ideal_in_an_agent_loop(gateway, provider, send, dialect):
    gateway.rules(rule("mark", 'feature == "repaired"', lint={"repair": "markers"}))
    await gateway.start()
    app, by_hand = Client(dialect, SONNET, 1), Client("messages", SONNET, 1)
    system, histories, tools = app.prompt(CODING), app.loop(10), coding_tools()
    unmarked = [app.body(system, turns, tools) for turns in histories]
    runs = {
        "repaired": (app, unmarked),
        "plain": (app, unmarked),
        "ideal": (by_hand, [by_hand.turn(system, turns, tools) for turns in histories]),
    }
    for name, run in runs.items():
        provider.answer = CachingProvider().answer
        answers = await send(*run, feature=name)
        assert all(("cache_control" in a.changed) == (name == "repaired") for a in answers)
    rows = await gateway.rows(30)
    repaired, plain, ideal = (total_cost(r for r in rows if r["feature"] == n) for n in runs)
    print(f"{dialect}: {(plain - repaired) / (plain - ideal):.3f} of the ideal saving")
    assert (plain - repaired) / (plain - ideal) > 0.9 and ideal < plain / 2


@pytest.mark.parametrize(
    "app", [("messages", SONNET), ("chat", SONNET), ("chat", "gpt-5.6-sol")], ids=str
)
async def test_one_off_calls_get_a_marker_only_on_what_has_repeated(gateway, cache, send, app):
    gateway.rules(rule("mark", lint={"repair": "markers"}))
    await gateway.start()
    app = Client(*app, 1)
    system = app.prompt(SUPPORT)
    calls = [app.body(system, [user(f"{n} {app.text(LEGAL, 600)}")]) for n in range(3)]
    first, *_ = await send(app, calls)
    *_, second, third = await gateway.rows(3)
    assert not first.changed and not second["cache_read_tokens"]
    assert third["cache_read_tokens"] == pytest.approx(len(system) / 4.8, rel=0.1)
    assert not third["cache_write_tokens"] or app.model != SONNET


@pytest.mark.parametrize("is_short", [False, True])
async def test_first_turns_with_tools_are_not_written_for_ever(gateway, cache, send, is_short):
    gateway.rules(rule("mark", lint={"repair": "markers"}))
    await gateway.start()
    app = Client("messages", SONNET, 1)
    system, tools = ("Be brief.", 1) if is_short else (app.prompt(CODING), None)
    questions = ([user(f"{n} {app.document(LEGAL)}")] for n in range(6))
    await send(app, [app.body(system, turns, coding_tools()[:tools]) for turns in questions])
    written = [bool(row["cache_write_tokens"]) for row in await gateway.rows(6)]
    assert written == [True] * 3 + [False] * 3


async def test_tools_are_sorted_and_a_key_is_set_alike_on_every_turn(
    gateway, provider, cache, send, causes
):
    gateway.rules(rule("mend", lint=EVERYTHING))
    await gateway.start()
    for dialect in ("chat", "responses", "messages"):
        app, tools = Client(dialect, "gpt-4o", dialect), coding_tools()
        system, _ = app.prompt(CODING), provider.seen.clear()
        loop = enumerate(app.loop(3), 1)
        answers = await send(app, [app.body(system, t, tools[n:] + tools[:n]) for n, t in loop])
        assert all({"tools", "prompt_cache_key"} <= answer.changed for answer in answers)
        sent = {(json.dumps(s.body["tools"]), s.body["prompt_cache_key"]) for s in provider.seen}
        assert len(sent) == 1
    own = await gateway.chat(model="gpt-4o", prompt_cache_key="mine")
    assert provider.seen[-1].body["prompt_cache_key"] == "mine" and not own.changed
    assert await causes() == []


def coding_agent(model):
    app = Client("messages", model, model)
    system, loop = app.prompt(CODING), enumerate(app.loop(3))
    header = "x-anthropic-billing-header: cc_version=2.1.7; cch=a{}f3c;"
    return app, [app.turn([header.format(n), system], t, coding_tools()[::-1]) for n, t in loop]


async def test_a_billing_header_is_named_for_another_vendor_and_dropped_by_a_rule(
    gateway, provider, cache, send, causes
):
    gateway.rules(rule("mend", 'feature == "mended"', lint={"drop": "X-Anthropic-Billing-Header"}))
    await gateway.start()
    await send(*coding_agent("gpt-4o"), feature="broken")
    assert all(b"cch=" in seen.content for seen in provider.seen)
    provider.seen.clear()
    answers = await send(*coding_agent("gpt-4.1"), feature="mended")
    assert all("system" in answer.changed for answer in answers)
    assert not any(b"cch=" in seen.content for seen in provider.seen)
    assert cache.usages[-1]["prompt_tokens_details"]["cached_tokens"] > 2_000

    app, calls = coding_agent(SONNET)
    answers = await send(app, calls, feature="mended")
    assert [seen.body for seen in provider.seen[-3:]] == calls
    assert not any(answer.changed for answer in answers)
    [cause] = await causes()
    assert (cause.feature, cause.path, cause.kind) == ("broken", "system[0].text", "billing-header")


async def test_a_prefix_that_signatures_bind_is_left_alone_from_the_first_turn(
    gateway, provider, cache, send
):
    gateway.rules(rule("mend", lint=EVERYTHING | {"drop": "Time:"}))
    await gateway.start()
    app = Client("messages", "claude-fable-5-1", 1)
    system = f"Time: noon\n{app.prompt(CODING)}"
    calls = [app.body(system, turns, coding_tools()[::-1]) for turns in app.loop(3)]
    await send(app, calls)
    marked = [call | {"cache_control": {"type": "ephemeral"}} for call in calls]
    assert [seen.body for seen in provider.seen] == marked
