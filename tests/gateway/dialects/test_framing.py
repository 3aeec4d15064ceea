"""Cutting streams into events, and measuring a body's depth."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.dialects.body import MAX_DEPTH, Body
from gateway.dialects.sse import EventSplitter, data_of
from gateway.errors import CallError

_LINES = st.lists(st.sampled_from(["data: é🙂", "data:{}", ": note", "event: x"]), min_size=1)


@given(st.lists(_LINES, min_size=1), st.sampled_from(["\n", "\r\n", "\r"]), st.data())
def test_events_are_the_same_wherever_the_bytes_are_cut(events, newline, data):
    expected = [(newline.join(lines) + newline * 2).encode() for lines in events]
    content = b"".join(expected) + b"data: unfinished"
    cuts = data.draw(st.lists(st.integers(0, len(content))))
    splitter = EventSplitter()
    edges = pairwise([0, *sorted(cuts), len(content)])
    assert [event for a, b in edges for event in splitter.feed(content[a:b])] == expected
    assert splitter.rest() == b"data: unfinished"


def test_data_may_span_lines():
    assert data_of(b"event: x\r\ndata: a\r\n: note\r\ndata:b\r\n\r\n") == b"a\nb"


@given(st.integers(MAX_DEPTH - 2, MAX_DEPTH + 2), st.text('[]{}"\\,a'), st.randoms())
def test_depth_is_counted_outside_strings(depth, text, random):
    value = text
    for _ in range(depth - 1):
        value = [text, value] if random.random() < 0.5 else {text: value}
    content = json.dumps({"a": value}).encode()
    if depth > MAX_DEPTH:
        with pytest.raises(CallError, match="nested deeper"):
            Body(content)
    else:
        assert Body(content).names() == ["a"]


def test_a_block_type_is_seen_through_escapes_but_not_inside_text():
    body = Body(rb'{"a": [{"t\u0079pe" : "im\u0061ge"}, {"text": "\"type\": \"file\""}]}')
    assert body.marks == {b"image": 1}
