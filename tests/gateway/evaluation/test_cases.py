"""Files of cases, their checks, and the intervals."""

import json
import random

import pytest

from gateway.errors import OperatorError
from gateway.evaluation import comparison
from gateway.evaluation.case_file import MAX_CASES, read_cases

CASE = {"prompt": "Où?", "exact": "Zürich, CH"}


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(CASE),
        json.dumps([CASE | {"pattern": None}], indent=2),
        f"# Ours\r\n{json.dumps(CASE)}\r\n\r\n",
        'prompt,exact,pattern\nOù?,"Zürich, CH"\n',
        "Our cases\r\n\r\nQuestion;Expected;Notes\r\nOù?;Zürich, CH;x\r\n;;\r\n",
        "PROMPT\tExact \nOù?\tZürich,\xa0CH",
    ],
)
def test_an_ordinary_file_just_works(content):
    [case] = read_cases(content).cases
    assert case.body == {"messages": [{"role": "user", "content": "Où?"}]}
    assert [case.failed_check(each) for each in ("Zu\u0308rich, CH\n", "Bern")] == [None, "exact"]


def test_a_table_has_json_in_its_cells_and_columns_of_its_own():
    table = """system,messages,prompt,request,schema,owner
Be brief.,"[{""role"": ""user"", ""content"": ""A""}]","B
C","{""temperature"": 0}","{""type"": ""array""}",ann
"""
    [case], unused = read_cases(table)
    assert [each["content"] for each in case.body["messages"]] == ["Be brief.", "A", "B\nC"]
    assert (case.body["temperature"], unused) == (0, ["owner"])
    assert [case.failed_check(each) for each in ("[]", "{}", "[")] == [None, "schema", "schema"]


@pytest.mark.parametrize(
    ("checks", "passes", "fails"),
    [
        ({"exact": "Yes"}, " Yes\n", "yes"),
        ({"exact": 1}, "1.0", "true"),
        ({"exact": 0}, "0", ""),
        ({"exact": False}, "false", "0"),
        ({"exact": {"a": 1, "b": [2]}}, '{"b":[2],"a":1}', '{"a": 1}'),
        ({"pattern": r"^\d+$"}, "12\n", "12 cats"),
        ({"pattern": "7", "schema": {"type": "array"}}, "[7]", "[8]"),
        ({"schema": {"type": "null"}}, "null", "not JSON"),
    ],
)
def test_checks(checks, passes, fails):
    [case] = read_cases(json.dumps({"prompt": "?"} | checks)).cases
    assert (case.failed_check(passes), case.failed_check(fails)) == (None, next(iter(checks)))


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ({"prompt": "?"}, "no check"),
        ({"exact": "!"}, "asks nothing"),
        (CASE | {"patern": "a"}, "Did you mean 'pattern'"),
        (CASE | {"expected": "a"}, "given twice"),
        (CASE | {"pattern": "("}, "no regular expression"),
        (CASE | {"schema": {"type": "word"}}, "valid JSON Schema"),
        (CASE | {"schema": {"$ref": "http://127.0.0.1:9/s"}}, "or remote"),
        (CASE | {"messages": "Hi"}, "a JSON list"),
        (CASE | {"request": {"model": "m"}}, "cannot set `model`"),
        ('{"prompt": "?", ', "not JSON"),
        ('{"prompt": "?", "exact": NaN}', "not JSON"),
        ('{"a":' * 5_000, "not JSON"),
        (7, "JSON object"),
    ],
    ids=lambda each: str(each)[:30],
)
def test_a_bad_case_is_named_by_its_line(bad, words):
    lines = json.dumps(CASE), "", bad if isinstance(bad, str) else json.dumps(bad)
    with pytest.raises(OperatorError, match=f"^Line 3: .*{words}"):
        read_cases("\n".join(lines))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "no cases"),
        ("[]", "no cases"),
        ("prompt,exact\n", "no cases"),
        ("Hi,Hello\n", "named `prompt`"),
        ("prompt,exact\nHi, you,Hello\n", "more cells"),
        ("prompt,schema\nHi,{\n", "Line 2: `schema` is not JSON"),
        ("prompt,exact\n" + "a,b\n" * (MAX_CASES + 1), "more than 10,000"),
    ],
    ids=lambda each: str(each)[:30],
)
def test_a_bad_file(content, words):
    with pytest.raises(OperatorError, match=words):
        read_cases(content)


@pytest.mark.parametrize("agreement", [0.05, 1, 20], ids=["repeats agree", "mixed", "independent"])
def test_the_intervals_hold_the_truth_95_times_in_100(agreement):
    chance, repeats, held = random.Random(1), 5, [0, 0]

    def rates(mean):
        odds = [chance.betavariate(mean * agreement, (1 - mean) * agreement) for _ in range(40)]
        return [sum(chance.random() < p for _ in range(repeats)) / repeats for p in odds]

    for _ in range(1_000):
        worse, better = rates(0.8), rates(0.9)
        low, high = comparison.of_pass_rate(worse, repeats)
        held[0] += low <= 0.8 <= high
        low, high = comparison.of_difference([a - b for a, b in zip(worse, better, strict=True)])
        held[1] += low <= -0.1 <= high
    assert all(930 <= each <= 990 for each in held), held
