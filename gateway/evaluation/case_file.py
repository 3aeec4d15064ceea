"""Reads cases from JSON Lines, a JSON list, or a table that a spreadsheet may have saved."""

import json
import re
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from typing import Any, NamedTuple

from gateway.errors import OperatorError
from gateway.evaluation.case import FIELDS, Case
from gateway.reports.spreadsheets import Table, plain_header
from gateway.text import as_label, refuse_code_fence

MAX_BYTES = 32 << 20
MAX_CASES = 10_000

_SYNONYMS = {"input": "prompt", "question": "prompt", "expected": "exact", "regex": "pattern"}
_JSON_IN_A_CELL = ("messages", "request", "schema")
_BETWEEN_VALUES = re.compile(r"(?:[\s,\[\]\ufeff]|(?:#|//).*)*")

CaseRecord = tuple[int, list[tuple[str, Any]]]
"""A line's number, and its names and values."""


class CaseFile(NamedTuple):
    cases: list[Case]
    unused: list[str]
    """Fields that are the team's own, such as notes."""


def read_cases(text: str) -> CaseFile:
    refuse_code_fence(text)
    is_json = text.startswith("{", _skip(text, 0))
    records = _json_records(text) if is_json else _table_records(text)
    cases: list[Case] = []
    unused: dict[str, None] = {}
    for line, pairs in records:
        if len(cases) == MAX_CASES:
            raise OperatorError(f"There are more than {MAX_CASES:,} cases. Split the file.")
        try:
            cases.append(Case.of(_fields(pairs, is_json), f"line {line}"))
        except ValueError as error:
            raise OperatorError(f"Line {line}: {error}") from None
        unused |= {as_label(name): None for name, _ in pairs if name and not _field(name)}
    if not cases:
        raise OperatorError(
            "There are no cases. Give each a `prompt`, and a check such as `exact`."
        )
    return CaseFile(cases, list(unused))


def _skip(text: str, at: int) -> int:
    between = _BETWEEN_VALUES.match(text, at)
    assert between
    return between.end()


def _json_records(text: str) -> Iterator[CaseRecord]:
    decoder, line, start, end = json.JSONDecoder(parse_constant=_not_json), 1, 0, 0
    while (at := _skip(text, end)) < len(text):
        line, start = line + text.count("\n", start, at), at
        try:
            value, end = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            raise OperatorError(f"Line {line}: The case is not JSON: {error}.") from None
        if not isinstance(value, dict):
            raise OperatorError(f"Line {line}: A case must be a JSON object.")
        yield line, list(value.items())


def _table_records(text: str) -> Iterator[CaseRecord]:
    if not text.strip(' \t\r\n,;"[]'):
        return
    table = Table(text, lambda names: not {"prompt", "messages"}.isdisjoint(map(_field, names)))
    if {"prompt", "messages"}.isdisjoint(map(_field, table.names)):
        raise OperatorError("No column is named `prompt`. Start the table with a row of names.")
    for line, cells in table.rows:
        yield line, list(zip(table.names, cells, strict=False))


def _field(name: str) -> str | None:
    plain = plain_header(name)
    return plain if plain in FIELDS else _SYNONYMS.get(plain)


def _fields(pairs: Iterable[tuple[str, Any]], is_json: bool) -> dict[str, Any]:
    """Picks out a case's fields. A near miss is an error: a misspelt check would always pass."""
    fields: dict[str, Any] = {}
    for name, value in pairs:
        field = _field(name)
        if not field and (near := get_close_matches(plain_header(name), FIELDS, 1, 0.8)):
            raise ValueError(f"There is no field {as_label(name)!r}. Did you mean {near[0]!r}?")
        if not field or value in (None, ""):
            continue
        if field in fields:
            raise ValueError(f"`{field}` is given twice, once as {as_label(name)!r}. Remove one.")
        fields[field] = value if is_json or field not in _JSON_IN_A_CELL else _cell(field, value)
    return fields


def _cell(field: str, text: str) -> Any:
    try:
        return json.loads(text, parse_constant=_not_json)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"`{field}` is not JSON: {error}.") from None


def _not_json(constant: str) -> None:
    raise ValueError(f"{constant} is no JSON value")
