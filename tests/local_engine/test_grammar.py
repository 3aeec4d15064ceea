"""A model that writes noise still gives JSON and calls that follow their schemas."""

import json

import jsonschema
import pytest

from local_engine.batcher import Batcher
from local_engine.grammar import Constraint
from local_engine.protocol import (
    Arguments,
    Calling,
    Completed,
    Demands,
    Encode,
    Generate,
    Sampling,
    ToolSpec,
    Turn,
    Unservable,
)
from tests.support.engine import complete, load, said
from tests.support.tiny_model import write_tiny_model

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 6},
        "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "minItems": 1, "maxItems": 3},
        "unit": {"enum": ["<tool_call>", 'a "b"\n', None]},
    },
    "$defs": {"day": {"type": "integer", "minimum": 1, "maximum": 31}},
    "required": ["city", "days", "unit"],
    "additionalProperties": False,
}
NOTHING = {"type": "object", "properties": {}, "additionalProperties": False}
TOOLS = (ToolSpec("weather", "", SCHEMA), ToolSpec("weather_now", "", NOTHING))
NAMES = ("weather", "weather_now")
UNIQUE = {"type": "object", "properties": {"x": {"type": "array", "uniqueItems": True}}}


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    folder = tmp_path_factory.mktemp("noise") / "tiny"
    return load(write_tiny_model(folder, eos_token_id=3, max_position_embeddings=4096))


def answers(decoder, demands, count=12, **sampling):
    """Each one's text, and its calls."""
    encoded = decoder.encode(Encode(1, [Turn("user", "Hi")], demands=demands))
    settings = Sampling(seed=1, **sampling)
    job = Generate(1, encoded.prompt[-20:], 900, settings, answers=count, grammar=encoded.grammar)
    reports = complete(Batcher(decoder), job)[1]
    assert [each.reason for each in reports if isinstance(each, Completed)] == ["end"] * count
    for index in range(count):
        calls = []
        for report in reports:
            if isinstance(report, Calling) and report.answer == index:
                calls.append([report.name, ""])
            elif isinstance(report, Arguments) and report.answer == index:
                calls[-1][1] += report.text
        for name, arguments in calls:
            jsonschema.validate(json.loads(arguments), SCHEMA if name == "weather" else NOTHING)
        yield said(reports, answer=index), [name for name, _ in calls]


def test_json_mode_gives_an_object(noise):
    hurry = {ord('"'): 4, ord("}"): 2, ord("]"): 3}
    texts = [text for text, _ in answers(noise, Demands(is_json=True), logit_bias=hurry)]
    assert all(isinstance(json.loads(text), dict) for text in texts)
    assert any(map(json.loads, texts))


def test_an_answer_follows_its_schema(noise):
    for text, _ in answers(noise, Demands(is_json=True, schema=SCHEMA)):
        jsonschema.validate(json.loads(text), SCHEMA)


def test_required_calls_follow_their_tools_schemas(noise):
    demands = Demands(TOOLS, NAMES, must_call=True)
    given = list(answers(noise, demands, 24, temperature=50, logit_bias={3: 50}))
    assert all(calls and not text for text, calls in given)
    assert {name for _, calls in given for name in calls} == set(NAMES)
    assert any(len(calls) > 1 for _, calls in given)


def test_one_named_tool_is_called_once(noise):
    demands = Demands(TOOLS, ("weather",), must_call=True, one_call=True)
    assert list(answers(noise, demands, 3)) == [("", ["weather"])] * 3


def test_with_tools_and_a_format_an_answer_is_one_or_the_other(noise):
    given = list(answers(noise, Demands(TOOLS, NAMES, False, True, True, SCHEMA), 30))
    assert {bool(calls) for _, calls in given} == {True, False}
    for text, calls in given:
        assert (
            not text
            if calls
            else jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text))
        )


@pytest.mark.parametrize(
    ("text", "may_end", "may_go_on_freely"),
    [
        ("", True, True),
        ("Sunny, <tool> and {warm}.\n", True, True),
        ("Let me see. <tool_call>", False, False),
        ('<tool_call>\n{"name": "weather_now", "arguments": {}}\n</tool_call>', True, False),
    ],
)
def test_text_is_free_until_a_call_opens(real, text, may_end, may_go_on_freely):
    grammar = real.encode(Encode(1, [Turn("user", "Hi")], demands=Demands(TOOLS, NAMES))).grammar
    constraint = Constraint.start(grammar, real.vocabulary)
    for token in real.vocabulary(text.encode()):
        constraint.take(token)
    allowed, [word] = constraint.allowed(), real.vocabulary(b" the")
    assert (allowed[real.vocabulary.eos_token_id], allowed[word]) == (may_end, may_go_on_freely)


def test_a_keyword_that_cannot_be_enforced_is_refused_unless_the_tool_is_not_strict(noise):
    def grammar(demands):
        return noise.encode(Encode(1, [Turn("user", "Hi")], demands=demands)).grammar

    assert grammar(Demands((ToolSpec("f", "", UNIQUE),), ("f",))).is_loose
    assert not grammar(Demands(TOOLS, NAMES)).is_loose
    with pytest.raises(Unservable, match=r"f: .*uniqueItems"):
        grammar(Demands((ToolSpec("f", "", UNIQUE, strict=True),), ("f",)))
    with pytest.raises(Unservable, match="uniqueItems"):
        grammar(Demands(is_json=True, schema=UNIQUE | {"x-guidance": {"lenient": True}}))
