"""What a request says reaches the provider, or the reply says that it did not."""

import base64
import json

import anthropic
import pytest

from tests.support.harness import HELLO, MESSAGES
from tests.support.sdk_clients import SCHEMA, TALKS, ChatTalk, MessagesTalk
from tests.support.strict.gemini import SIGNATURE
from tests.support.strict.model import Call, Thought, signature
from tests.support.strict.vendors import MODELS

PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJ"
PNG += "AAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
PDF = base64.b64encode(b"%PDF-1.4 nothing to see").decode()
CLOSED = SCHEMA | {"additionalProperties": False}
MARK = {"cache_control": {"type": "ephemeral"}}
CLAUDE, GEMINI, BEDROCK = MODELS["anthropic"], MODELS["gemini"], MODELS["bedrock"]
GPT, GPU = MODELS["openai-responses"], MODELS["compatible"]
FOREIGN = ["openai-chat", "openai-responses", "compatible", "gemini", "vertex-gemini", "bedrock"]


@pytest.fixture(autouse=True)
async def started(gateway, vendors):
    await gateway.start()


def text(words, **more):
    return {"type": "text", "text": words} | more


def media(kind, media_type, data):
    return {"type": kind, "source": {"type": "base64", "media_type": media_type, "data": data}}


def after_a_call(result, before=(), **marks):
    call = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {}}
    answer = {"type": "tool_result", "tool_use_id": "toolu_1", "content": result} | marks
    turns = [
        {"role": "assistant", "content": [*before, call]},
        {"role": "user", "content": [answer]},
    ]
    return {"messages": [*HELLO, *turns]} | MessagesTalk.TOOLS


def ok(answer):
    assert answer.status == 200, answer.content
    return answer


async def test_a_signature_with_no_text_arrives_unchanged_and_in_its_place(gateway, vendors):
    answer = [Thought(""), "One.", Call("weather", {}), Thought("More."), Call("weather", {})]
    vendors.model = lambda heard: ["Done."] if heard.results else answer
    for kind in TALKS.values():
        for model in (CLAUDE, BEDROCK):
            for stream in (False, True):
                talk = kind(gateway, model, tools=True, thinking=True)
                talk.results(dict.fromkeys((await talk.ask("Go", stream)).call_ids, "Fine"))
                await talk.go_on()
                blocks = [json.dumps(each) for each in vendors.sent["messages"][1]["content"]]
                expected = [signature("claude", ""), "One.", "weather", "More.", "weather"]
                assert all(e in block for e, block in zip(expected, blocks, strict=True))


async def test_redacted_thinking_crosses_between_claudes_hosts(gateway, vendors, provider):
    history = after_a_call("Fine", [{"type": "redacted_thinking", "data": "Eu8E"}])
    ok(await gateway.message(model=BEDROCK, **history))
    block = vendors.sent["messages"][1]["content"][0]
    assert block == {"reasoningContent": {"redactedContent": base64.b64encode(b"Eu8E").decode()}}
    provider.replies({"output": {"message": {"content": [block]}}, "stopReason": "end_turn"})
    answer = await gateway.message(model=BEDROCK, **history)
    assert answer.json["content"] == [{"type": "redacted_thinking", "data": "Eu8E"}]


async def test_a_signature_on_geminis_last_text_comes_back(gateway, vendors):
    talk = ChatTalk(gateway, GEMINI)
    await talk.ask("Hello")
    await talk.ask("Again")
    said = [{"text": "Hello there.", "thoughtSignature": SIGNATURE}]
    assert vendors.sent["contents"][1]["parts"] == said


async def test_a_client_that_did_not_ask_for_thinking_finds_its_text_first(gateway):
    for model in (GPT, GEMINI):
        assert ok(await gateway.message(model=model)).json["content"] == [text("Hello there.")]


async def test_a_client_that_keeps_no_reasoning_can_go_on_and_is_told(gateway, vendors):
    call = {"id": "a.b|c", "type": "function", "function": {"name": "weather", "arguments": ""}}
    turn = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a.b|c", "content": ""},
    ]
    asked = {"messages": [*HELLO, *turn, *turn], "reasoning_effort": "low"} | ChatTalk.TOOLS
    assert ok(await gateway.chat(model=CLAUDE, **asked)).changed == {
        "reasoning_effort",
        "messages.tool_calls.id",
    }
    assert "messages.reasoning_details" in ok(await gateway.chat(model=GEMINI, **asked)).changed


async def test_cache_markers_arrive_or_are_reported(gateway, vendors):
    hour = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    asked = after_a_call("Fine", **MARK) | {"system": [text("Be brief.", **MARK)]} | MARK
    asked["tools"] = [asked["tools"][0] | hour]
    asked["messages"][-1]["content"].append(text("And?"))

    for model in (CLAUDE, MODELS["vertex-claude"]):
        assert not ok(await gateway.message(model=model, **asked)).changed
        assert asked.items() < vendors.sent.items()

    assert not ok(await gateway.message(model=BEDROCK, **asked)).changed
    point, sent = {"cachePoint": {"type": "default"}}, vendors.sent
    assert sent["toolConfig"]["tools"][1] == {"cachePoint": {"type": "default", "ttl": "1h"}}
    assert [sent["system"][1], *sent["messages"][-1]["content"][1::2]] == [point] * 3

    assert ok(await gateway.message(model=GPT, **asked)).changed == {"cache_control"}  # The tool's.
    system, _, _, result, _ = vendors.sent["input"]
    assert "prompt_cache_breakpoint" in system["content"][0].keys() & result["output"][0].keys()

    for model in (GEMINI, GPU, MODELS["openai-chat"]):
        assert "cache_control" in ok(await gateway.message(model=model, **asked)).changed
        assert b"cache_control" not in vendors.seen[-1].content


async def test_markers_past_claudes_rules_are_trimmed_and_reported(gateway, vendors):
    ttls = ["30m", "30m", "12h", "30m", "12h"]
    parts = [text(t, prompt_cache_breakpoint={"mode": "explicit", "ttl": t}) for t in ttls]
    answer = ok(await gateway.chat(model=CLAUDE, messages=[{"role": "user", "content": parts}]))
    assert answer.changed == {"prompt_cache_breakpoint", "prompt_cache_breakpoint.ttl"}
    marked = ["cache_control" in block for block in vendors.sent["messages"][0]["content"]]
    assert marked == [False, True, True, True, True]


async def five_turns(send):
    """The marker moves to the end at each turn, as a coding agent moves it."""
    history = []
    for number in range(5):
        question = f"Question {number}. " + "word " * 200
        last = {"role": "user", "content": [text(question, **MARK)]}
        await send([text("Rules. " * 600, **MARK)], [*history, last])
        history += [
            {"role": "user", "content": [text(question)]},
            {"role": "assistant", "content": [text("Hello there.")]},
        ]


async def test_moving_markers_cache_as_much_as_in_a_direct_call(gateway, vendors, provider):
    async def share(send):
        vendors.counts.clear()
        await five_turns(send)
        return sum(c.read for c in vendors.counts) / sum(c.input for c in vendors.counts)

    async def direct(system, messages):
        body = {"model": "claude-direct", "max_tokens": 9, "system": system, "messages": messages}
        headers = {
            "x-api-key": gateway.config["providers"]["anthropic"]["api_key"],
            "anthropic-version": "2023-06-01",
        }
        await gateway.http.post(f"{provider.url}/anthropic{MESSAGES}", json=body, headers=headers)

    def by_messages(model):
        return lambda system, messages: gateway.message(
            model=model, system=system, messages=messages
        )

    def by_chat(system, messages):
        turns = [{"role": "system", "content": system}, *messages]
        return gateway.chat(model="anthropic/claude-opus-4-7", messages=turns)

    def as_codex_does(model):
        def send(system, messages):
            turns = [{"role": m["role"], "content": m["content"][0]["text"]} for m in messages]
            rules = system[0]["text"]
            return gateway.respond(
                model=model, instructions=rules, input=turns, prompt_cache_key="a"
            )

        return send

    expected = await share(direct)
    assert expected > 0.7
    for send in (
        *map(by_messages, (CLAUDE, BEDROCK, MODELS["bedrock-nova"], GPT, GEMINI, GPU)),
        by_chat,
        *map(as_codex_does, ("anthropic/claude-sonnet-4-6", "bedrock/anthropic.claude-opus-5")),
    ):
        assert await share(send) == pytest.approx(expected, abs=0.001)


@pytest.mark.parametrize("inbound", TALKS)
async def test_a_growing_conversation_keeps_its_bytes(gateway, vendors, inbound):
    for outbound in ("openai-responses", "compatible", "anthropic", "gemini", "bedrock"):
        talk, prefix = TALKS[inbound](gateway, MODELS[outbound], tools=True, thinking=True), b""
        talk.history.append({"role": "user", "content": "Hello"})
        for number in range(4):
            said = await talk.go_on()
            content = vendors.seen[-1].content
            name = next(n for n in ("messages", "input", "contents") if n in vendors.sent)
            rest = vendors.sent | {name: None}
            if number == 0:
                first = rest
            assert rest == first and prefix in content
            prefix = json.dumps(vendors.sent[name], separators=(",", ":"), ensure_ascii=False)[
                :-1
            ].encode()
            if said.calls:
                talk.results(dict.fromkeys(said.call_ids, "Sunny"))
            else:
                talk.history.append({"role": "user", "content": f"And {number}?"})
                if (inbound, outbound) != ("chat", "compatible"):
                    talk.history.append({"role": "system", "content": "A late rule."})


@pytest.mark.parametrize("outbound", FOREIGN)
async def test_images_and_pdfs_arrive_in_a_turn_and_in_a_tool_result(gateway, vendors, outbound):
    both = [
        text("Look."),
        media("image", "image/png", PNG),
        media("document", "application/pdf", PDF),
    ]
    ok(await gateway.message(model=MODELS[outbound], messages=[{"role": "user", "content": both}]))
    in_result = ok(await gateway.message(model=MODELS[outbound], **after_a_call(both)))
    for seen in vendors.seen:
        assert seen.content.count(PNG.encode()) == seen.content.count(PDF.encode()) == 1
        assert not any(PNG in str(each) for each in texts_in(seen.body))
    moved = outbound in ("openai-chat", "compatible", "vertex-gemini")
    assert ("messages.content.tool_result" in in_result.changed) == moved


def texts_in(value):
    if isinstance(value, dict):
        yield from (
            v for k, v in value.items() if k in ("text", "content", "output") and isinstance(v, str)
        )
        value = list(value.values())
    for each in value if isinstance(value, list) else []:
        yield from texts_in(each)


async def test_openais_media_reach_claude(gateway, vendors):
    image, pdf = f"data:image/png;base64,{PNG}", f"data:application/pdf;base64,{PDF}"
    chat = [
        {"type": "image_url", "image_url": {"url": image}},
        {"type": "file", "file": {"file_data": pdf}},
    ]
    responses = [
        {"type": "input_image", "image_url": image},
        {"type": "input_file", "file_data": pdf},
    ]
    ok(await gateway.chat(model=CLAUDE, messages=[{"role": "user", "content": chat}]))
    ok(await gateway.respond(model=CLAUDE, input=[{"role": "user", "content": responses}]))
    expected = [media("image", "image/png", PNG), media("document", "application/pdf", PDF)]
    assert [seen.body["messages"][0]["content"] for seen in vendors.seen] == [expected] * 2


async def test_strict_one_call_and_the_developer_role_are_mapped_or_reported(gateway, vendors):
    asked = {
        "input": [{"role": "developer", "content": "Be brief."}, *HELLO],
        "tools": [{"type": "function", "name": "f", "parameters": CLOSED, "strict": True}],
        "parallel_tool_calls": False,
    }

    async def sent(model, *changed):
        assert ok(await gateway.respond(model=model, **asked)).changed == set(changed)
        return vendors.sent

    body = await sent(CLAUDE)
    assert (body["system"], body["tools"][0]["strict"]) == ([text("Be brief.")], True)
    assert body["tool_choice"] == {"type": "auto", "disable_parallel_tool_use": True}
    for model in (GPU, MODELS["azure-versioned"]):
        body = await sent(model)
        assert body["messages"][0] == {"role": "system", "content": "Be brief."}
        assert (body["tools"][0]["function"]["strict"], body["parallel_tool_calls"]) == (
            True,
            False,
        )
    body = await sent(GEMINI, "parallel_tool_calls")
    assert body["systemInstruction"] == {"parts": [{"text": "Be brief."}]}
    assert body["toolConfig"] == {"functionCallingConfig": {"mode": "VALIDATED"}}
    body = await sent(BEDROCK, "parallel_tool_calls")
    assert body["toolConfig"]["tools"][0]["toolSpec"]["strict"]
    await sent(MODELS["bedrock-nova"], "parallel_tool_calls", "tools.strict")
    ok(await gateway.chat(model=MODELS["responses-only"], messages=asked["input"]))
    assert [item["role"] for item in vendors.sent["input"]] == ["developer", "user"]


async def test_compatible_vendors_get_the_history_in_the_shape_that_each_demands(gateway, vendors):
    gpu = gateway.config["providers"]["gpu"]
    await gateway.stop()
    await gateway.start(
        providers={n: gpu | {"kind": n} for n in ("mistral", "deepseek", "openrouter")}
    )
    asked = after_a_call("Fine", **MARK)
    asked["messages"][-1]["content"].append(text("And?"))
    ok(await gateway.message(model="mistral/mistral-large", **asked))
    _, _, result, between, _ = vendors.sent["messages"]
    assert (len(result["tool_call_id"]), between["role"]) == (9, "assistant")
    ok(await gateway.message(model="deepseek/deepseek-v4", **asked))
    assert vendors.sent["messages"][1]["reasoning_content"] == ""
    await gateway.message(model="openrouter/anthropic/claude-sonnet-4.6", **asked)
    assert vendors.sent["messages"][2]["content"] == [text("Fine", **MARK)]


async def test_a_forced_tool_and_a_schema_arrive(gateway, vendors):
    asked = MessagesTalk.TOOLS | {"tool_choice": {"type": "tool", "name": "weather"}}
    asked["output_config"] = {"format": {"type": "json_schema", "schema": CLOSED}}
    strict = {"name": "answer", "schema": CLOSED, "strict": True}
    ok(await gateway.message(model=GPU, **asked))
    assert vendors.sent["tool_choice"] == {"type": "function", "function": {"name": "weather"}}
    assert vendors.sent["response_format"] == {"type": "json_schema", "json_schema": strict}
    ok(await gateway.message(model=GPT, **asked))
    assert vendors.sent["tool_choice"] == {"type": "function", "name": "weather"}
    assert vendors.sent["text"] == {"format": {"type": "json_schema"} | strict}
    ok(await gateway.message(model=GEMINI, **asked))
    assert vendors.sent["toolConfig"]["functionCallingConfig"]["allowedFunctionNames"] == [
        "weather"
    ]
    assert vendors.sent["generationConfig"]["responseJsonSchema"] == CLOSED
    ok(await gateway.message(model=BEDROCK, **asked))
    assert vendors.sent["toolConfig"]["toolChoice"] == {"tool": {"name": "weather"}}
    described = vendors.sent["outputConfig"]["textFormat"]["structure"]["jsonSchema"]
    assert json.loads(described["schema"]) == CLOSED
    form = {"type": "json_schema", "json_schema": strict}
    ok(
        await gateway.chat(
            model=CLAUDE, response_format=form, tool_choice="required", **ChatTalk.TOOLS
        )
    )
    assert vendors.sent["output_config"] == asked["output_config"]
    assert vendors.sent["tool_choice"] == {"type": "any"}


async def test_tools_that_may_not_be_called_cannot_be_on_bedrock(gateway, vendors):
    answer = await gateway.message(
        model=BEDROCK, **after_a_call("Sunny"), tool_choice={"type": "none"}
    )
    assert ok(answer).changed == {"messages.content.tool_use"}
    assert "toolConfig" not in vendors.sent and b"Sunny" in vendors.seen[0].content


async def test_effort_and_budgets_become_what_each_model_takes(gateway, vendors):
    async def chat(model, effort, **more):
        answer = ok(await gateway.chat(model=model, reasoning_effort=effort, **more))
        return vendors.sent, answer.changed

    body, changed = await chat(CLAUDE, "medium", temperature=0.5)
    assert (body["thinking"]["budget_tokens"], changed) == (8192, {"temperature"})
    body, changed = await chat(CLAUDE, "high", max_tokens=4000)
    assert (body["thinking"]["budget_tokens"], changed) == (2000, {"reasoning_effort"})
    body, changed = await chat(CLAUDE, "high", max_tokens=500)
    assert ("thinking" in body, changed) == (False, {"reasoning_effort"})
    body, changed = await chat("anthropic/claude-opus-4-7", "xhigh")
    assert (body["thinking"], body["output_config"], changed) == (
        {"type": "adaptive"},
        {"effort": "xhigh"},
        set(),
    )
    body, changed = await chat("anthropic/claude-fable-5", "none")
    assert (body["output_config"], changed) == ({"effort": "low"}, {"reasoning_effort"})
    for model, effort, config in [
        (GEMINI, "minimal", {"thinkingLevel": "MINIMAL"}),
        ("gemini/gemini-2.5-flash", "none", {"thinkingBudget": 0}),
        ("gemini/gemini-2.5-pro", "low", {"thinkingBudget": 2048}),
    ]:
        body, changed = await chat(model, effort)
        assert (body["generationConfig"]["thinkingConfig"], changed) == (config, set())

    thinking = {"max_tokens": 9000, "thinking": {"type": "enabled", "budget_tokens": 5000}}
    assert ok(await gateway.message(model=GPT, **thinking)).changed == {"thinking"}
    assert vendors.sent["reasoning"] == {"effort": "medium", "summary": "auto"}
    assert not ok(await gateway.message(model=BEDROCK, **thinking)).changed
    assert vendors.sent["additionalModelRequestFields"] == {"thinking": thinking["thinking"]}


async def test_a_cap_below_the_providers_least_is_raised_held_and_reported(gateway, vendors):
    answer = ok(await gateway.message(model=GPT, max_tokens=1))
    assert (answer.changed, answer.headers["x-tallygate-max-tokens"]) == ({"max_tokens"}, "16")
    assert vendors.sent["max_output_tokens"] == (await gateway.row())["max_tokens"] == 16


async def test_unknown_fields_are_named_at_any_depth(gateway):
    messages = [{"role": "user", "name": "ann", "content": [text("Hi", colour="red")]}]
    answer = await gateway.chat(
        model=CLAUDE, messages=messages, seed=1, temperature=1.5, top_p=0.9, new=1
    )
    named = {"messages.name", "messages.content.colour", "seed", "temperature", "top_p", "new"}
    assert ok(answer).changed == named


async def test_an_unknown_beta_reaches_anthropic_and_is_filtered_elsewhere(gateway, vendors):
    known = "interleaved-thinking-2025-05-14"
    headers = {"anthropic-beta": f"{known},novel-2027-01-01"}
    assert not ok(await gateway.message(headers, model=CLAUDE)).changed
    assert vendors.seen[-1].headers["anthropic-beta"] == headers["anthropic-beta"]
    for model in (MODELS["vertex-claude"], BEDROCK):
        assert ok(await gateway.message(headers, model=model)).changed == {
            "anthropic-beta:novel-2027-01-01"
        }
    assert vendors.seen[1].headers["anthropic-beta"] == known
    assert vendors.sent["additionalModelRequestFields"] == {"anthropic_beta": [known]}
    assert ok(await gateway.message(headers, model=GPT)).changed == {"anthropic-beta"}
    assert not any("anthropic-beta" in seen.headers for seen in vendors.seen[2:])

    await gateway.stop()
    gateway.config["providers"]["vertex"]["betas"] = ["novel-*"]
    await gateway.start()
    headers["anthropic-beta"] += ",context-management-2025-06-27"
    answer = await gateway.message(
        headers, model=MODELS["vertex-claude"], context_management={"edits": []}
    )
    assert "context_management" in ok(answer).changed
    assert vendors.seen[-1].headers["anthropic-beta"] == "novel-2027-01-01"


@pytest.mark.parametrize("stream", [False, True])
async def test_namespaces_and_custom_tools_are_flattened_and_restored(gateway, vendors, stream):
    grammar = {"type": "grammar", "syntax": "regex", "definition": "[a-z]+"}
    inner = {"type": "function", "name": "read", "parameters": SCHEMA}
    tools = [
        {"type": "namespace", "name": "files", "description": "Files.", "tools": [inner]},
        {"type": "custom", "name": "patch", "format": grammar},
        {"type": "tool_search", "execution": "client", "parameters": SCHEMA},
        inner | {"name": "files__read", "strict": False},
        inner | {"name": "a.b/" + "c" * 80, "strict": False},
    ]
    given = [{"city": "Oslo"}, {"input": 'say "hi"'}, {"city": "Rome"}, {}, {}]
    vendors.model = lambda heard: heard.results or list(map(Call, heard.tools, given))
    talk = TALKS["responses"](gateway, GPU)
    talk.options["tools"] = tools
    await talk.ask("Go", stream)
    assert len({tool["function"]["name"] for tool in vendors.sent["tools"]}) == 5
    assert "[a-z]+" in vendors.sent["tools"][1]["function"]["description"]

    read, patch, search, twin, long = calls = talk.history[1:]
    assert (read["type"], read["namespace"], read["name"]) == ("function_call", "files", "read")
    assert (patch["type"], patch["name"], patch["input"]) == (
        "custom_tool_call",
        "patch",
        'say "hi"',
    )
    assert (search["type"], search["arguments"]) == ("tool_search_call", {"city": "Rome"})
    assert (twin["name"], "namespace" in twin, long["name"]) == (
        "files__read",
        False,
        tools[4]["name"],
    )

    for call in calls:
        found = {"execution": "client", "tools": [inner | {"name": "found", "strict": False}]}
        kind = call["type"].replace("search_call", "search") + "_output"
        talk.history.append(
            {"type": kind, "call_id": call["call_id"]}
            | (found if call is search else {"output": "Ok"})
        )
    await talk.go_on(stream)
    replayed = [call["function"] for call in vendors.sent["messages"][1]["tool_calls"]]
    names = [tool["function"]["name"] for tool in vendors.sent["tools"]]
    assert [(c["name"], json.loads(c["arguments"])) for c in replayed] == list(
        zip(names, given, strict=False)
    )
    assert names[5:] == ["found"]


async def test_a_schema_is_narrowed_to_what_the_model_enforces(gateway, vendors):
    stars = {"type": "integer", "minimum": 1}
    given = {"type": "object", "properties": {"stars": stars, "minimum": {"const": "a"}}}
    loose = {"type": "json_schema", "json_schema": {"name": "n", "schema": given}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": given, "strict": True}}]
    answer = await gateway.chat(model=CLAUDE, response_format=loose, tools=tools)
    assert ok(answer).changed == {"response_format", "tools.strict"}
    in_words = {"stars": {"type": "integer", "description": '{"minimum":1}'}}
    expected = given | {"properties": given["properties"] | in_words, "additionalProperties": False}
    assert vendors.sent["output_config"]["format"]["schema"] == expected

    output = {"format": {"type": "json_schema", "schema": given}}
    assert ok(await gateway.message(model=GPT, output_config=output)).changed == {
        "output_config.format"
    }
    assert vendors.sent["text"]["format"]["schema"]["required"] == ["stars", "minimum"]
    assert not ok(await gateway.message(model=GEMINI, output_config=output)).changed
    sent = vendors.sent["generationConfig"]["responseJsonSchema"]
    assert sent["properties"]["minimum"] == {"enum": ["a"]}


async def test_an_odd_history_is_mended_and_reported(gateway, vendors):
    said = {"role": "assistant", "content": "It is "}
    for model in (CLAUDE, GEMINI, BEDROCK):
        for turns in (
            [*HELLO, said],
            [*HELLO, said, {"role": "user", "content": ""}],
            [said, *HELLO],
        ):
            assert ok(await gateway.chat(model=model, messages=turns)).changed == {"messages"}
    assert vendors.seen[0].body["messages"][1]["content"] == [text("It is")]
    assert vendors.seen[4].body["contents"][-1]["role"] == "user"

    pdf = user(media("document", "application/pdf", PDF))
    assert ok(await gateway.message(model=BEDROCK, messages=pdf)).changed == {"messages"}
    ok(
        await gateway.message(
            model="bedrock/meta.llama4-scout-v1:0", **after_a_call("No", is_error=True)
        )
    )
    [block] = vendors.sent["messages"][-1]["content"]
    assert block["toolResult"] == {
        "toolUseId": "toolu_1",
        "content": [{"text": "Error:"}, {"text": "No"}],
    }

    half = await gateway.chat(model=CLAUDE, messages=[{"role": "user", "content": "a\ud83d"}])
    assert half.status == 400 and "half of a character" in half.message


async def test_geminis_thinking_leaves_room_for_an_answer(gateway, vendors):
    answer = await gateway.chat(
        model="gemini/gemini-2.5-flash", reasoning_effort="high", max_tokens=2000
    )
    assert ok(answer).changed == {"reasoning_effort"}
    assert vendors.sent["generationConfig"]["thinkingConfig"] == {"thinkingBudget": 1000}
    with_tools = await gateway.message(model=GEMINI, **after_a_call("Sunny"))
    assert with_tools.json["content"][0] == text("Sunny")


@pytest.mark.parametrize("outbound", ["openai-responses", "gemini", "vertex-claude", "bedrock"])
async def test_anthropics_tool_runner_goes_on_without_its_thread(gateway, outbound):
    @anthropic.beta_async_tool
    async def weather(city: str) -> str:
        """The weather in a city."""
        return f"Sun in {city}"

    runner = gateway.anthropic().beta.messages.tool_runner(
        model=MODELS[outbound], max_tokens=999, messages=HELLO, tools=[weather]
    )
    texts = [block.text for block in (await runner.until_done()).content if block.type == "text"]
    assert texts == ["Sun in Paris and Sun in Zürich"]


def user(*content):
    return [{"role": "user", "content": list(content)}]


async def test_what_would_change_the_meaning_is_a_400_that_names_it(gateway, vendors):
    chat, respond, message = gateway.chat, gateway.respond, gateway.message
    by_url = {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}
    in_bucket = {"type": "image", "source": {"type": "url", "url": "gs://operators/a.png"}}
    patterned = {"type": "object", "properties": {"a": {"type": "string", "pattern": "x"}}}

    def schema(given):
        return {"output_config": {"format": {"type": "json_schema", "schema": given}}}

    cases = [
        (
            chat,
            "bedrock/amazon.nova-micro-v1:0",
            {"messages": user(by_url)},
            "messages[0].content[0]",
        ),
        (chat, BEDROCK, {"messages": user(text("a"), by_url)}, "messages[0].content[1]"),
        (
            chat,
            CLAUDE,
            {"messages": user({"type": "file", "file": {"file_id": "f"}})},
            "file.file_id",
        ),
        (chat, CLAUDE, {"response_format": {"type": "json_object"}}, "response_format"),
        (chat, CLAUDE, {"n": 2}, "n"),
        (chat, CLAUDE, {"web_search_options": {}}, "web_search_options"),
        (
            message,
            "openai/gpt-3.5-turbo",
            after_a_call([media("image", "image/png", PNG)]),
            "content[0].content[0]",
        ),
        (message, GEMINI, {"messages": user(in_bucket)}, "messages[0].content[0]"),
        (message, GEMINI, schema(patterned), "output_config.format"),
        (message, GPT, schema(CLOSED | {"additionalProperties": SCHEMA}), "output_config.format"),
        (message, BEDROCK, schema({"type": "integer", "minimum": 1}), "output_config.format"),
        (
            message,
            MODELS["vertex-gemini"],
            schema(CLOSED) | MessagesTalk.TOOLS,
            "output_config.format",
        ),
        (message, MODELS["openai-chat"], {"stop_sequences": list("abcde")}, "stop_sequences"),
        (
            message,
            "bedrock/anthropic.claude-3-haiku-20240307-v1:0",
            schema(CLOSED),
            "output_config.format",
        ),
        (message, GPT, {"stop_sequences": ["END"]}, "stop_sequences"),
        (message, GPT, {"inference_geo": "us"}, "inference_geo"),
        (
            message,
            GPT,
            {"messages": [*HELLO, {"role": "assistant", "content": "{"}]},
            "messages[1]",
        ),
        (
            message,
            GPT,
            {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
            "tools[0]",
        ),
        (respond, CLAUDE, {"conversation": "conv_1"}, "conversation"),
        (respond, CLAUDE, {"background": True}, "background"),
        (respond, CLAUDE, {"tools": [{"type": "web_search"}]}, "tools[0]"),
        (
            respond,
            CLAUDE,
            {"input": [{"type": "compaction", "encrypted_content": "x"}]},
            "input[0]",
        ),
        (respond, CLAUDE, {"input": [{"id": "msg_1"}]}, "input[0]"),
    ]
    for send, model, fields, named in cases:
        answer = await send(model=model, **fields)
        assert answer.error == (400, "unsupported_parameter"), fields
        assert f"{named}`" in answer.message
    assert vendors.seen == []
    assert {row["status"] for row in await gateway.rows(len(cases))} == {"refused"}


async def test_input_is_counted_by_the_provider_or_else_estimated(gateway, provider):
    long = [{"role": "user", "content": "one two three " * 100}]
    provider.replies({"input_tokens": 7})
    for model, tokens in ((MODELS["vertex-claude"], range(7, 8)), (GEMINI, range(300, 400))):
        counted = await gateway.anthropic().messages.count_tokens(model=model, messages=long)
        assert counted.input_tokens in tokens
    for model, tokens in ((GPT, range(7, 8)), (CLAUDE, range(300, 400))):
        counted = await gateway.openai().responses.input_tokens.count(model=model, input=long)
        assert counted.input_tokens in tokens
    to_vertex, to_openai = provider.seen
    assert to_vertex.path.endswith("/models/count-tokens:rawPredict")
    assert to_vertex.body.keys() == {"model", "messages", "anthropic_version"}
    assert (to_openai.path, to_openai.body.keys()) == (
        "/openai/v1/responses/input_tokens",
        {"model", "input"},
    )
