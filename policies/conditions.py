"""Conditions in CEL. No other module knows the library."""

import re
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, tzinfo
from functools import cache, lru_cache
from typing import Any

from cel_expr_python import cel

from policies.facts import APIS, EFFORTS, Facts

MAX_CHARS = 4_000

_TEXTS = ("team", "key", "user", "feature", "run", "model", "api", "effort", "weekday")
VARIABLES = {
    **dict.fromkeys(_TEXTS, cel.Type.STRING),
    **dict.fromkeys(("input_tokens", "max_tokens", "steps", "hour"), cel.Type.INT),
    **dict.fromkeys(("stream", "tools", "images"), cel.Type.BOOL),
    "tags": cel.Type.Map(cel.Type.STRING, cel.Type.STRING),
    "budget_used": cel.Type.DOUBLE,
    "now": cel.Type.TIMESTAMP,
}
_WEEKDAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
_VALUES = {"weekday": _WEEKDAYS, "api": APIS, "effort": ("", *EFFORTS)}
_COMPARISON = re.compile(
    r"""(?<![\w."'])(model|weekday|api|effort)\s*([=!]=|[<>]=?|in)\s*("[^"]*"|'[^']*'|\[[^]]*])"""
)
_COMPLAINT = re.compile(r"<input>:(\d+):(\d+): (.*)")
_UNKNOWN = re.compile(r"undeclared reference to '(\w+)'.*")
_MISMATCH = re.compile(r"found no matching overload for '[_@]?(.+?)_?' applied to '(.*)'")
_STRING_OR_NAME = re.compile(r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|//.*|(\w+)""")
_AT_ONCE = 100


class BadCondition(Exception):
    """`line` and `column` count from 0. `name` is one that nothing bears."""

    def __init__(self, message: str, line: int = 0, column: int = 0, name: str = "") -> None:
        super().__init__(message)
        self.line, self.column, self.name = line, column, name


@cache
def _environment() -> cel.Env:
    return cel.NewEnv(variables=VARIABLES)


def check(text: str) -> None:
    if len(text) > MAX_CHARS:
        raise BadCondition(f"A condition may have {MAX_CHARS:,} characters. Split the rule.")
    try:
        kind = _environment().compile(text).return_type()
        _together([text])
    except RuntimeError as error:
        raise _reworded(str(error)) from None
    if kind != cel.Type.BOOL:
        raise BadCondition("A condition must be true or false. Compare this with something.")


@lru_cache(maxsize=4096)
def variables_in(text: str) -> frozenset[str]:
    return frozenset(m[1] for m in _STRING_OR_NAME.finditer(text) if m[1] in VARIABLES)


def doubts(text: str) -> Iterator[str]:
    """Comparisons that are well typed, and can never do what they seem to."""
    for name, operator, compared in _COMPARISON.findall(text):
        if operator[0] in "<>":
            yield f"compares `{name}` by the alphabet. List its values with `in`."
        for value in re.findall(r"""["']([^"']*)["']""", compared):
            if name == "model" and value != value.lower():
                yield f"compares `model`, which is in lower case, with {value!r}."
            elif name in _VALUES and value not in _VALUES[name]:
                known = ", ".join(filter(None, _VALUES[name]))
                yield f"compares `{name}` with {value!r}. Its values are: {known}."


class Conditions:
    """Checked conditions. They are evaluated as one list, which is ten times as fast as apart."""

    def __init__(self, texts: Sequence[str], zone: tzinfo) -> None:
        self.variables = frozenset(name for text in texts for name in variables_in(text))
        self._zone = zone
        self._groups = [
            (_together(group), [_environment().compile(text) for text in group])
            for group in (texts[at : at + _AT_ONCE] for at in range(0, len(texts), _AT_ONCE))
        ]

    def evaluate(self, facts: Facts) -> list[bool | None]:
        """None for one that fails, as on a missing tag. The library returns a true value then."""
        if not self._groups:
            return []
        given = _environment().Activation(self.values(facts))
        outcomes: list[Any] = []
        for together, apart in self._groups:
            if (result := together.eval(given)).type() != cel.Type.ERROR:
                outcomes += result.plain_value()
            else:
                results = (each.eval(given) for each in apart)
                outcomes += [r.value() if r.type() == cel.Type.BOOL else None for r in results]
        return outcomes

    def values(self, facts: Facts) -> dict[str, Any]:
        """Of the variables that are used. One that is not known is left out, and so fails."""
        values = {}
        for name in self.variables:
            if (value := self._value(name, facts)) is not None:
                values[name] = value
        return values

    def _value(self, name: str, facts: Facts) -> object:
        if name in Facts._fields:
            return facts.model.lower() if name == "model" else getattr(facts, name)
        if name not in ("now", "hour", "weekday"):
            return getattr(facts.traits, name)
        moment = datetime.fromtimestamp(facts.traits.at_s, UTC if name == "now" else self._zone)
        return {"now": moment, "hour": moment.hour, "weekday": _WEEKDAYS[moment.weekday()]}[name]


def _together(texts: Sequence[str]) -> cel.Expression:
    return _environment().compile("[" + ",".join(f"({text}\n)" for text in texts) + "]")


def _reworded(complaint: str) -> BadCondition:
    if (found := _COMPLAINT.search(complaint)) is None:
        return BadCondition(complaint.removeprefix("INVALID_ARGUMENT: ").partition("\n")[0])
    line, column, words = int(found[1]) - 1, int(found[2]) - 1, found[3]
    if unknown := _UNKNOWN.fullmatch(words):
        return BadCondition(f"Unknown name {unknown[1]!r}.", line, column, unknown[1])
    if mismatch := _MISMATCH.fullmatch(words):
        words = f"`{mismatch[1]}` does not take {mismatch[2]}"
        if "double" in mismatch[2] and "int" in mismatch[2]:
            words += ". A share has a decimal point, as in 1.0, and a count has none"
    elif words.startswith("Syntax"):
        words += ". Compare with ==, join with && and ||, and put text in straight quotes"
    return BadCondition(f"{words}.", line, column)
