"""Traffic whose content looks like a broken cache, though no fix would save a token."""

from tests.lint_corpus.case import scenario
from tests.lint_corpus.client import interleave, moments
from tests.lint_corpus.prose import CODING, FINANCE, LEGAL, NATURE, SUPPORT, TRIAGE
from tests.lint_corpus.toolboxes import coding_tools, shop_tools, warehouse_tools
from tests.lint_corpus.wire import assistant, user


@scenario(None, chat="gpt-4o", messages="claude-sonnet-4-5")
def a_date_that_never_changes(c):
    prompt = f"Policy in force since 2026-01-15T09:00:00Z.\n{c.prompt(SUPPORT)}"
    return [c.ask(prompt, SUPPORT) for _ in range(4)]


@scenario(None, responses="gpt-4.1")
def identifiers_that_never_change(c):
    prompt = f"Workspace {c.uuid()}, build {c.token(40)}, step 1 of 1.\n{c.prompt(CODING)}"
    return [c.turn(prompt, turns, coding_tools()) for turns in c.loop(4)]


@scenario(None, chat="gpt-4.1", responses="gpt-5.6-sol")
def a_timestamp_in_the_last_message_only(c):
    prompt, times = c.prompt(TRIAGE), moments(5, seconds=13)
    return [c.ask(prompt, [user(f"[{at.isoformat()}] {c.question(TRIAGE)}")]) for at in times]


@scenario(None, responses="gpt-5", messages="claude-opus-5")
def every_turn_keeps_the_time_at_which_it_was_sent(c):
    prompt, turns, lines = c.prompt(NATURE), [], []
    for at in moments(4, seconds=50):
        turns.append(user(f"Sent {at:%Y-%m-%d %H:%M:%S}\n{c.question(NATURE)}"))
        lines.append(c.turn(prompt, turns))
        turns.append(assistant(c.text(NATURE, 250)))
    return lines


@scenario(None, chat="gpt-4o", responses="gpt-4.1")
def a_clock_ends_the_system_prompt_of_one_off_questions(c):
    prompt = c.prompt(FINANCE)
    return [c.ask(f"{prompt}\nNow: {at.isoformat()}", FINANCE) for at in moments(4, seconds=9)]


@scenario(None, chat="gpt-5", messages="claude-haiku-4-5")
def one_conversation_after_another_under_one_prompt(c):
    prompt = c.prompt(SUPPORT)
    return [c.turn(prompt, t, shop_tools()) for n in (3, 2, 4) for t in c.dialogue(SUPPORT, n)]


@scenario(None, responses="gpt-5", messages="claude-sonnet-4-5")
def three_agents_interleaved_under_one_prompt(c):
    prompt, histories = c.prompt(CODING), interleave(c.loop(4), c.loop(3), c.loop(4))
    return [c.turn(prompt, turns, coding_tools()) for turns in histories]


@scenario(None, chat="gpt-4o", responses="gpt-4.1")
def conversations_that_open_with_the_same_greeting(c):
    prompt, hello = c.prompt(SUPPORT), [user("Hi"), assistant("Hello! How can I help today?")]
    histories = interleave(c.dialogue(SUPPORT, 4), c.dialogue(SUPPORT, 4))
    return [c.turn(prompt, hello + turns) for turns in histories]


@scenario(None, chat="gpt-4.1")
def conversations_in_which_both_users_just_say_go_on(c):
    prompt, both = c.prompt(NATURE), interleave(c.dialogue(NATURE, 4), c.dialogue(NATURE, 4))
    terse = [[user("Go on.") if t.role == "user" else t for t in turns[1:]] for turns in both]
    return [c.turn(prompt, [turns[0], *rest]) for turns, rest in zip(both, terse, strict=True)]


@scenario(None, chat="gpt-5.6-sol", responses="gpt-4o")
def features_with_their_own_prompts_and_tools(c):
    features = [(SUPPORT, shop_tools()), (FINANCE, warehouse_tools()), (CODING, coding_tools())]
    return interleave(*(c.talk(topic, 3, tools) for topic, tools in features))


@scenario(None, chat="gpt-4o")
def different_prompts_that_open_with_one_sentence(c):
    head = "You are a helpful assistant. Answer in British English.\n"
    prompts = [(head + c.document(topic), topic) for topic in (LEGAL, NATURE, TRIAGE)]
    return [c.ask(prompt, topic) for prompt, topic in prompts * 2]


@scenario(None, responses="gpt-5")
def one_question_put_to_different_prompts(c):
    asked = [user("List the three rules above that matter most.")]
    return [c.ask(c.prompt(topic), asked) for topic in (LEGAL, SUPPORT, FINANCE)]


@scenario(None, chat="gpt-4.1", messages="claude-sonnet-4-5")
def a_subagent_with_fewer_tools_and_its_own_prompt(c):
    main, helper = c.prompt(CODING), f"Report what the files say.\n{c.document(FINANCE)}"
    outer = [c.turn(main, turns, coding_tools()) for turns in c.loop(4)]
    inner = [c.turn(helper, turns, coding_tools()[:1]) for turns in c.loop(3, FINANCE)]
    return outer[:2] + inner + outer[2:]


@scenario(None, responses="gpt-5.6-sol")
def a_request_is_retried(c):
    lines = c.talk(FINANCE, 3, warehouse_tools())
    return [lines[index] for index in (0, 1, 1, 1, 2)]


@scenario(None, chat="gpt-4o", messages="claude-opus-4-6")
def the_user_edits_the_last_turn(c):
    prompt, histories = c.prompt(LEGAL), c.dialogue(LEGAL, 4)
    edited = [*histories[-1][:-1], user(f"Sorry, I meant this: {c.question(LEGAL)}")]
    after = [*edited, assistant(c.text(LEGAL, 300)), user(c.question(LEGAL))]
    return [c.turn(prompt, turns) for turns in [*histories, edited, after]]


@scenario(None, chat="gpt-5", responses="gpt-4.1")
def the_user_regenerates_a_reply_and_goes_on(c):
    prompt, histories = c.prompt(NATURE), c.dialogue(NATURE, 4)
    other = [*histories[2], assistant(c.text(NATURE, 300)), user(c.question(NATURE))]
    return [c.turn(prompt, turns) for turns in [*histories, histories[2], other]]


@scenario(None, responses="gpt-5")
def a_search_forks_from_one_state(c):
    prompt, trunk = c.prompt(CODING), c.loop(3)
    forks = [trunk[-1] + c.step() for _ in range(3)]
    histories = trunk + forks + [fork + c.step() for fork in forks]
    return [c.turn(prompt, turns, coding_tools()) for turns in histories]


@scenario(None, chat="gpt-4o", messages="claude-sonnet-4-5")
def temperature_and_the_output_cap_change(c):
    lines = enumerate(c.talk(CODING, 4), 1)
    return [body | {"temperature": n / 5, "max_tokens": 500 * n} for n, body in lines]


@scenario(None, responses="gpt-4.1")
def metadata_and_streaming_change(c):
    lines = enumerate(c.talk(SUPPORT, 4, prompt_cache_key="support"))
    return [body | {"metadata": {"trace": c.uuid()}, "stream": n % 2 == 0} for n, body in lines]


@scenario(None, chat="gpt-4.1", responses="gpt-5")
def top_level_keys_come_in_another_order(c):
    lines = c.talk(FINANCE, 4, warehouse_tools())
    return [dict(c.rng.sample(list(body.items()), len(body))) for body in lines]


@scenario(None, chat="gpt-4o")
def role_and_content_swap_places_in_the_json(c):
    lines = c.talk(LEGAL, 4)
    for body in lines[1::2]:
        body["messages"] = [dict(reversed(message.items())) for message in body["messages"]]
    return lines


@scenario(None, responses="gpt-4o", messages="claude-haiku-4-5")
def too_short_to_cache_with_a_changing_clock(c):
    prompt = c.text(TRIAGE, 1500 if c.dialect == "messages" else 350)
    systems = [f"Time: {at.isoformat()}\n{prompt}" for at in moments(4, seconds=5)]
    return [c.body(system, [user(c.question(TRIAGE))]) for system in systems]


@scenario(None, chat="gpt-4.1")
def too_short_to_cache_with_shuffled_tools(c):
    sets = [warehouse_tools()[:2], warehouse_tools()[1::-1], warehouse_tools()[1:3]]
    return [c.ask(FINANCE.opening, FINANCE, tools) for tools in sets]


@scenario(None, chat="gpt-4o")
def too_short_to_cache_with_a_sliding_window(c):
    return [c.turn(SUPPORT.opening, turns[-5:]) for turns in c.dialogue(SUPPORT, 6, 50)]


@scenario(None, responses="gpt-4.1", messages="claude-sonnet-4-5")
def other_passages_are_retrieved_behind_a_stable_prefix(c):
    prompt, closing = c.prompt(NATURE), "Cite the passages by their ids."

    def passages():
        return [f'<doc id="{c.token(8)}">{c.text(NATURE, 400)}</doc>' for _ in range(3)]

    return [c.ask(prompt, [user(*passages(), c.question(NATURE), closing)]) for _ in range(4)]


@scenario(None, chat="gpt-4o", messages="claude-opus-5")
def long_documents_are_each_summarised_once(c):
    order = "Summarise the document in five lines."
    return [c.body(order, [user(c.document(topic))]) for topic in (LEGAL, LEGAL, NATURE, LEGAL)]


@scenario(None, chat="gpt-4.1", responses="gpt-4o")
def few_shot_examples_then_a_new_input(c):
    prompt, labels = c.prompt(TRIAGE), ["outage", "noise", "security", "degradation"] * 3
    shots = [turn for label in labels for turn in (user(c.question(TRIAGE)), assistant(label))]
    return [c.ask(prompt, [*shots, user(c.question(TRIAGE))]) for _ in range(4)]


@scenario(None, responses="gpt-5")
def the_provider_holds_the_history(c):
    prompt = c.prompt(SUPPORT)
    later = [c.ask(prompt, SUPPORT, previous_response_id=f"resp_{c.token(24)}") for _ in range(3)]
    return [c.ask(prompt, SUPPORT), *later]


@scenario(None, responses="gpt-5.6-sol")
def only_tool_outputs_follow_a_stored_response(c):
    prompt = c.prompt(CODING)
    lines = [c.body(None, [user(c.question(CODING))], coding_tools(), instructions=prompt)]
    for _ in range(3):
        chain = {"instructions": prompt, "previous_response_id": f"resp_{c.token(24)}"}
        lines.append(c.body(None, c.step()[1:], coding_tools(), **chain))
    return lines


@scenario(None, chat="gpt-4o")
def two_models_each_keep_their_own_conversations(c):
    prompt = c.prompt(SUPPORT)
    first = [c.turn(prompt, turns) for turns in c.dialogue(SUPPORT, 3)]
    return interleave(first, [c.turn(prompt, t, model="gpt-4.1") for t in c.dialogue(SUPPORT, 3)])


@scenario(None, chat="gpt-5.6-sol")
def features_each_keep_their_own_effort_and_key(c):
    quick = c.talk(NATURE, 3, reasoning_effort="low", prompt_cache_key="guide")
    return interleave(quick, c.talk(LEGAL, 3, reasoning_effort="high", prompt_cache_key="legal"))
