"""One case: what to ask, and what a right answer looks like."""

import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import regex

from policies.checks import parsed
from policies.schemas import WITHIN_S, Schema, Uncheckable

CHECKS = ("exact", "pattern", "schema")
FIELDS = ("id", "prompt", "system", "messages", "request", *CHECKS)
_SET_BY_THE_RUN = ("model", "messages", "stream", "stream_options", "n")

Grader = Callable[[str], bool]


@dataclass(frozen=True)
class Case:
    name: str
    body: Mapping[str, object]
    """A Chat Completions request without its model."""
    checks: Mapping[str, Grader]

    @classmethod
    def of(cls, fields: Mapping[str, Any], default_name: str) -> "Case":
        """Builds a case from its fields, or raises a ValueError that gives the fix."""
        makers = {"exact": _exact, "pattern": _pattern, "schema": _schema}
        checks = {name: makers[name](fields[name]) for name in CHECKS if name in fields}
        if not checks:
            raise ValueError("The case has no check. Give it `exact`, `pattern` or `schema`.")
        return cls(str(fields.get("id", default_name)), _body(fields), checks)

    def failed_check(self, answer: str) -> str | None:
        return next((name for name, check in self.checks.items() if not check(answer)), None)


def _body(fields: Mapping[str, Any]) -> dict[str, object]:
    for name, kind, words in (
        ("prompt", str, "text"),
        ("system", str, "text"),
        ("messages", list, "a JSON list"),
        ("request", dict, "a JSON object"),
    ):
        if not isinstance(fields.get(name, kind()), kind):
            raise ValueError(f"`{name}` must be {words}.")
    if not (fields.get("prompt") or fields.get("messages")):
        raise ValueError("The case asks nothing. Give it a `prompt` or `messages`.")
    request = fields.get("request", {})
    if taken := next((name for name in _SET_BY_THE_RUN if name in request), None):
        raise ValueError(f"`request` cannot set `{taken}`. Remove it.")
    system, prompt = (
        [{"role": role, "content": fields[name]}] if fields.get(name) else []
        for role, name in (("system", "system"), ("user", "prompt"))
    )
    return {**request, "messages": [*system, *fields.get("messages", []), *prompt]}


def _exact(wanted: object) -> Grader:
    if not isinstance(wanted, str):
        return _schema({"const": wanted})
    return lambda answer: _plain(answer) == _plain(wanted)


def _pattern(wanted: object) -> Grader:
    if not isinstance(wanted, str):
        raise ValueError("`pattern` must be text.")
    try:
        compiled = regex.compile(_normalized(wanted))
    except (regex.error, RecursionError) as error:
        raise ValueError(f"`pattern` is no regular expression: {error}.") from None

    def check(answer: str) -> bool:
        try:
            return bool(compiled.search(_plain(answer), timeout=WITHIN_S))
        except TimeoutError:
            return False

    return check


def _schema(wanted: object) -> Grader:
    try:
        schema = Schema(wanted)
    except Uncheckable:
        raise ValueError(
            "`schema` must be a valid JSON Schema, with no `patternProperties` or remote `$ref`."
        ) from None

    def check(answer: str) -> bool:
        value, not_json = parsed(answer)
        return not (not_json or schema.complaint(value))

    return check


def _plain(text: str) -> str:
    return _normalized(text).strip()


def _normalized(text: str) -> str:
    return regex.sub(r"\p{Zs}", " ", unicodedata.normalize("NFC", text)).replace("\r\n", "\n")
