"""Traffic whose markers and pauses look wrong, though the cache serves it as well as it can."""

from tests.lint_corpus.case import scenario
from tests.lint_corpus.client import moments, timed
from tests.lint_corpus.prose import CODING, FINANCE, LEGAL, NATURE, SUPPORT, TRIAGE
from tests.lint_corpus.toolboxes import coding_tools
from tests.lint_corpus.wire import Marked, cache_control, user


@scenario(None, messages="claude-sonnet-4-5")
def one_marker_moves_to_the_newest_block(c):
    prompt = c.prompt(LEGAL)
    return [c.mark_newest(c.body(prompt, turns)) for turns in c.dialogue(LEGAL, 6)]


@scenario(None, messages="claude-opus-5")
def the_automatic_marker_follows_a_growing_task(c):
    prompt = c.prompt(CODING)
    return [c.body(prompt, t, coding_tools(), cache_control=cache_control()) for t in c.loop(12)]


@scenario(None, chat="gpt-5.6-sol", responses="gpt-5.6-sol")
def the_implicit_breakpoint_follows_a_growing_task(c):
    prompt = c.prompt(CODING)
    return [c.body(prompt, turns, coding_tools()) for turns in c.loop(6)]


@scenario(None, messages="claude-opus-4-6")
def the_billing_header_is_stripped_by_its_own_vendor(c):
    prompt, head = c.prompt(CODING), "x-anthropic-billing-header: cc_version=2.1.323; cch="
    return [c.turn([f"{head}{c.token(5)};", prompt], t, coding_tools()) for t in c.loop(5)]


@scenario(None, chat="gpt-5.6-sol", messages="claude-sonnet-4-5")
def volatile_content_follows_the_last_marker(c):
    prompt, times = Marked(c.prompt(SUPPORT)), moments(4, seconds=21)
    systems = [[prompt, f"Visitor {c.uuid()} at {at.isoformat()}"] for at in times]
    return [c.body(system, [user(c.question(SUPPORT))]) for system in systems]


@scenario(None, responses="gpt-5.6-sol", messages="claude-sonnet-4-5")
def a_marked_document_then_a_new_question(c):
    contract = Marked(c.document(LEGAL))
    return [c.body(LEGAL.opening, [user(contract, c.question(LEGAL))]) for _ in range(4)]


@scenario(None, messages="claude-sonnet-4-5")
def a_burst_of_tool_calls_stays_inside_the_lookback(c):
    prompt, histories = c.prompt(CODING), c.loop(3)
    histories.append(histories[-1] + [turn for _ in range(7) for turn in c.step(tokens=60)])
    return [c.turn(prompt, turns, coding_tools()) for turns in histories]


@scenario(None, messages="claude-opus-5")
def a_second_marker_bridges_a_long_burst(c):
    prompt, histories = c.prompt(CODING), c.loop(3)
    histories.append(histories[-1] + [turn for _ in range(14) for turn in c.step(tokens=60)])
    lines = [c.turn(prompt, turns, coding_tools()) for turns in histories]
    lines[-1]["messages"][12]["content"][0]["cache_control"] = cache_control()
    return lines


@scenario(None, messages="claude-sonnet-4-5")
def tool_choice_changes_where_only_the_system_prompt_is_shared(c):
    prompt, kinds = c.prompt(CODING), ["auto", "any", "none", "auto"]
    return [c.ask(prompt, CODING, coding_tools(), tool_choice={"type": kind}) for kind in kinds]


@scenario(None, messages="claude-haiku-4-5")
def hits_keep_renewing_five_minutes(c):
    prompt = c.prompt(TRIAGE)
    return timed([c.ask(prompt, TRIAGE) for _ in range(8)], minutes=4)


@scenario(None, messages="claude-sonnet-4-5")
def an_hour_covers_long_pauses(c):
    return timed(c.talk(FINANCE, 5, ttl="1h"), minutes=25)


@scenario(None, chat="gpt-5.6-sol")
def thirty_minutes_cover_a_slow_reader(c):
    return timed(c.talk(LEGAL, 4), minutes=18)


@scenario(None, responses="gpt-5.6-sol")
def twelve_hours_cover_a_working_day(c):
    return timed(c.talk(CODING, 4, prompt_cache_options={"ttl": "12h"}), hours=3)


@scenario(None, chat="gpt-4.1", responses="gpt-5")
def a_day_of_retention_covers_hours_between_calls(c):
    prompt, kept = c.prompt(NATURE), {"prompt_cache_retention": "24h"}
    return timed([c.ask(prompt, NATURE, **kept) for _ in range(4)], hours=5)
