"""Checks a value against a caller's JSON Schema, which can neither fetch anything nor run long."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import regex
from jsonschema import Draft202012Validator, SchemaError, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry
from referencing.exceptions import Unresolvable

WITHIN_S = 1.0

Keyword = Callable[[Any, Any, Any, Any], Iterator[ValidationError] | None]


class Uncheckable(Exception):
    pass


class Schema:
    def __init__(self, schema: object) -> None:
        """Raises Uncheckable for one that is invalid, or that could not be stopped."""
        self._draft: Any = Draft202012Validator
        if isinstance(schema, dict) and isinstance(schema.get("$schema"), str):
            self._draft = validators.validator_for(schema, Draft202012Validator)
        self._schema = _plain(schema)
        try:
            self._draft.check_schema(self._schema, format_checker=None)
        except (SchemaError, RecursionError):
            raise Uncheckable from None

    def complaint(self, value: object) -> str | None:
        """Why the value does not match, or None. It can take WITHIN_S, so call it in a thread."""
        deadline = time.monotonic() + WITHIN_S

        def pattern(_: Any, wanted: str, text: Any, __: Any) -> Iterator[ValidationError]:
            if isinstance(text, str) and not regex.search(wanted, text, timeout=WITHIN_S):
                yield ValidationError(f"{text!r} does not match {wanted!r}")

        def timed(keyword: Keyword) -> Keyword:
            def check(*arguments: Any) -> Iterator[ValidationError] | None:
                if time.monotonic() > deadline:
                    raise TimeoutError
                return keyword(*arguments)

            return check

        keywords = {**self._draft.VALIDATORS, "pattern": pattern}
        limited = {name: timed(keyword) for name, keyword in keywords.items()}
        bounded = validators.extend(self._draft, limited)  # type: ignore[no-untyped-call]
        try:
            error = best_match(bounded(self._schema, registry=Registry()).iter_errors(value))
        except (TimeoutError, RecursionError, ArithmeticError, Unresolvable, regex.error):
            return "the schema could not be applied to it"
        return error and f"at {error.json_path}, {error.message}"


def _plain(schema: Any) -> Any:
    """Strips `$schema`, at which the library would go back to keywords that have no deadline."""
    if isinstance(schema, list):
        return list(map(_plain, schema))
    if not isinstance(schema, dict):
        return schema
    reference = schema.get("$ref")
    if "patternProperties" in schema or (isinstance(reference, str) and reference[:1] != "#"):
        raise Uncheckable
    return {k: _plain(v) for k, v in schema.items() if not (k == "$schema" and isinstance(v, str))}
