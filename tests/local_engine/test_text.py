"""From conversations to prompts, and from tokens to text and calls."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from local_engine.batcher import Batcher
from local_engine.protocol import (
    Demands,
    FunctionCall,
    Generate,
    GeneratedText,
    Sampling,
    ToolSpec,
    Turn,
    Unservable,
)
from local_engine.text_stream import TextStream
from local_engine.tool_calls import CallReader
from tests.support.engine import complete, load
from tests.support.tiny_model import TEMPLATE, write_tiny_model

TOOLS = Demands((ToolSpec("f", "Does it.", {"type": "object"}),), ("f",))
ROUND = [
    Turn("user", "Hi"),
    Turn("assistant", "", (FunctionCall("f", {"x": "é"}), FunctionCall("f", {}))),
    Turn("tool", "1"),
    Turn("tool", "2"),
]


def prompt_text(folder, template, turns, demands):
    return bytes(load(write_tiny_model(folder, template)).chat.encode(turns, "", demands)).decode()


def test_the_prompt_follows_the_models_chat_template(real):
    prompt = real.chat.encode([Turn("system", "Be brief."), Turn("user", "Hi")], prefill="Well")
    assert real.chat.tokenizer.decode(prompt, skip_special_tokens=False) == (
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n"
        "<|im_start|>assistant\nWell"
    )


def test_a_template_cannot_leave_its_sandbox(tmp_path):
    escape = "{{ messages.__class__.__mro__[1].__subclasses__() }}"
    with pytest.raises(Unservable, match="unsafe"):
        prompt_text(tmp_path / "tiny", escape, ROUND, Demands())


def test_a_template_that_knows_tools_is_given_them(tmp_path):
    template = (
        "{{ tools[0].function.name }}{% for m in messages %}|{{ m.role }}"
        "{% for c in m.tool_calls %}<tool_call>{{ c.function.arguments | tojson }}{% endfor %}"
        "{% endfor %}"
    )
    assert prompt_text(tmp_path / "tiny", template, ROUND, TOOLS) == (
        'f|user|assistant<tool_call>{"x": "é"}<tool_call>{}|tool|tool'
    )


@pytest.mark.parametrize("first", ["system", "user"])
def test_any_other_is_told_of_them_in_words(tmp_path, first):
    refusal = f"{{% if messages[0].role != '{first}' %}}{{{{ raise_exception('') }}}}{{% endif %}}"
    text = prompt_text(tmp_path / "tiny", refusal + TEMPLATE, ROUND, TOOLS)
    assert text.startswith(f'{first}: You can call these functions:\n<tools>\n{{"name": "f"')
    assert text.endswith(
        'Hi\nassistant: <tool_call>\n{"name": "f", "arguments": {"x": "é"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>\n'
        "user: <tool_response>\n1\n</tool_response>\n<tool_response>\n2\n</tool_response>\n"
        "assistant: "
    )


def test_each_tokens_bytes_spell_the_text(real):
    text = "Grüße 🙂👩‍🔬 世界\n\t☃ <|im_end|>".encode()
    tokens = real.vocabulary(text)
    assert b"".join(real.vocabulary.tokens[token] for token in tokens) == text
    assert not real.chat.end_tokens.intersection(tokens)


def test_streaming_never_splits_a_character(tmp_path):
    decoder = load(write_tiny_model(tmp_path / "tiny", tie_word_embeddings=True))
    halves = Sampling(seed=1, logit_bias={0xC3: 100, 0xA9: 100}, temperature=2, frequency_penalty=2)
    reports = complete(Batcher(decoder), Generate(1, [65], 60, halves, logprobs=0))[1]
    texts = [each for each in reports if isinstance(each, GeneratedText)]
    spelt = b"".join(logprobs.token for each in texts for logprobs in each.logprobs)
    assert len(spelt) == 60
    assert all(len(each.logprobs) > 1 for each in texts if "é" in each.text)


@pytest.mark.parametrize(
    ("stop", "shown", "stopped_by"),
    [
        (["two th"], "one ", "two th"),
        (["four", "wo"], "one t", "wo"),
        (["two four", ""], "one two three four", None),
        (["four five"], "one two three four", None),
    ],
)
def test_no_part_of_a_stop_sequence_is_shown(stop, shown, stopped_by):
    stream = TextStream(stop)
    pieces = [
        stream.push(each) for each in ("one", " two", " three", " four") if not stream.stopped_by
    ]
    assert ("".join(pieces) + stream.flush(), stream.stopped_by) == (shown, stopped_by)


@given(st.sets(st.integers(0, 160)))
def test_calls_are_found_wherever_tokens_end(cuts):
    tricky = '{"a": {"b": "}\\n</tool_call><tool_call>"}}'
    call = '<tool_call>\n{{"name": "{}", "arguments": {}}}\n</tool_call>'.format
    text = f"a < b{call('f', tricky)}\n{call('go', '{}')}"
    reader, ends, parts = CallReader("anywhere"), [0, *sorted(cuts), len(text)], []
    for start, end in zip(ends, ends[1:], strict=False):  # noqa: RUF007
        for part, piece in reader.push(text[start:end]):
            joins = parts and parts[-1][0] == part
            parts.append((part, parts.pop()[1] + piece if joins else piece))
    assert [*parts, *reader.flush()] == [
        ("text", "a < b"),
        *(("name", "f"), ("arguments", tricky), ("name", "go"), ("arguments", "{}")),
    ]
