"""Recognises content that tends to change from call to call."""

import re
from typing import NamedTuple

from policies.lint.caches import BILLING_HEADER

PER_CALL = ("time", "uuid", "counter", "random-token", "billing-header")
"""Kinds of content that a program changes on every call, and nobody edits by hand."""

_NEAR_CHARS = 64
_TOP_CHARS = 200
_SEARCHED_CHARS = 65_536

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DAY = r"\d{1,2}(?:st|nd|rd|th)?"
_DATE = (
    r"(?:19|20)\d\d([-/.])[01]?\d\1[0-3]?\d|[0-3]?\d([-/.])[0-3]?\d\2(?:19|20)\d\d"
    r"|[0-3]?\d/[0-3]?\d/\d\d|20\d\d年\d{1,2}月\d{1,2}日|20[2-9]\d[01]\d[0-3]\d"
    rf"|(?:{_MONTH} {_DAY},? |{_DAY}[ .-]+(?:of )?{_MONTH},?[ -])(?:19|20)\d\d"
)
_CLOCK = r"[012]?\d:[0-5]\d(?::[0-5]\d(?:[.,]\d{1,9})?)?(?: ?[ap]\.?m\b)?"
_COUNTED = "request|turn|call|attempt|iteration|message|session|run|step|seq(?:uence)?|counter"


class _Pattern(NamedTuple):
    kind: str
    regex: re.Pattern[str]
    needs_a_cue: bool = False
    """The match counts only if the words before it refer to the present."""


def _pattern(kind: str, regex: str, needs_a_cue: bool = False) -> _Pattern:
    return _Pattern(kind, re.compile(rf"(?<![a-z\d])(?:{regex})", re.I | re.A), needs_a_cue)


_PATTERNS = (
    _pattern("billing-header", rf"{BILLING_HEADER}[^\n]*"),
    _pattern("uuid", r"[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}\b"),
    _pattern("time", rf"(?:{_DATE})(?:T|,? (?:at )?){_CLOCK}|20\d{{6}}T\d{{6}}"),
    _pattern("time", r"[012]?\d:[0-5]\d:[0-5]\d(?:\.\d+)?|[12]\d{9}(?:\d{3}|\.\d+)?\b", True),
    _pattern("date", rf"(?:{_DATE})(?!\d)", True),
    _pattern("date", rf"(?:mon|tues|wednes|thurs|fri|satur|sun)day(?:,? {_MONTH} {_DAY})?", True),
    _pattern("time-of-day", _CLOCK, True),
    _pattern(
        "counter",
        rf"(?:{_COUNTED})(?:[ _]?(?:number|no\.|count|id|#)[ :=#]{{0,3}}\d+\b| ?[:=] ?\d+\b)"
        r"|(?:request|turn|attempt|iteration) \d+\b",
    ),
    _pattern(
        "random-token", r"(?=[a-z]{0,40}\d)(?=[a-z\d]{0,40}?\d[a-z]{1,20}\d)[a-z\d]{12,256}\b"
    ),
)
_PLACEHOLDER = _Pattern("placeholder", re.compile(r"\{\{ ?[\w.]+[^{}\n]{0,60}\}\}|\$?\{[\w.]+\}"))
_CUE = re.compile(
    r"\b(today|now|current(ly)?|as of|generated)\b|\b(time|date)(stamp|time)?\W{1,4}(is\W+)?$"
    r"|\bit(\Ws| is) $",
    re.IGNORECASE,
)
_WORD_BEFORE, _WORD_AFTER = re.compile(r"[\w-]*\Z"), re.compile(r"[\w-]*")


class Suspect(NamedTuple):
    offset: int
    kind: str


def first_suspect(text: str, is_a_template: bool = False) -> Suspect | None:
    found = []
    for kind, regex, needs_a_cue in (*_PATTERNS, *[_PLACEHOLDER] * is_a_template):
        for match in regex.finditer(text, 0, _SEARCHED_CHARS):
            if not needs_a_cue or _refers_to_now(text, match.start(), match[0]):
                found.append(Suspect(match.start(), kind))
                break
    return min(found, key=lambda suspect: suspect.offset, default=None)


def _refers_to_now(text: str, start: int, matched: str) -> bool:
    """Whether a date or time means the present. A complete one at the very top needs no cue."""
    line = text[max(0, start - _NEAR_CHARS // 2) : start].rpartition("\n")[2]
    is_whole = sum(map(str.isdigit, matched)) >= 5
    return bool(_CUE.search(line)) or (start < _TOP_CHARS and is_whole)


def kind_at(text: str, offset: int, changed: int) -> str:
    """Classifies the content that changed at `offset`."""
    start = max(0, offset - 2 * _NEAR_CHARS)
    near, at = text[start : offset + _NEAR_CHARS], offset - start
    if text.startswith(BILLING_HEADER) and "\n" not in text[:offset]:
        return "billing-header"
    for kind, regex, _ in _PATTERNS:
        if any(match.start() <= at < match.end() for match in regex.finditer(near)):
            return kind
    before, after = _WORD_BEFORE.search(near, 0, at), _WORD_AFTER.match(near, at)
    word = (before[0] if before else "") + (after[0] if after else "")
    if word.isdigit():
        return "number"
    if len(word) >= 5 and any(map(str.isdigit, word)):
        return "identifier"
    return "name" if word.istitle() and 0 < changed <= _NEAR_CHARS // 2 else "text"
