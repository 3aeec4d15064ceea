"""Checks a document against its schema, and reports every mistake with its line."""

from typing import TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from gateway.config.document import Document
from gateway.config.values import Section
from gateway.errors import OperatorError

_S = TypeVar("_S", bound=Section)


def validate(document: Document, schema: type[_S]) -> _S:
    errors = [
        document.error_at(location, f"The environment variable {name} is not set. Export it.")
        for location, name in document.unset
    ]
    if not errors:
        try:
            return schema.model_validate(document.data)
        except ValidationError as error:
            errors = [_describe(document, details) for details in error.errors()]
    raise OperatorError("\n".join(errors))


def _describe(document: Document, details: ErrorDetails) -> str:
    location = (*details["loc"], *details.get("ctx", {}).get("inside", ()))
    match details["type"]:
        case "missing":
            message = "This is required. Add it."
        case "model_type" | "dict_type":
            message = "This must be a mapping of `key: value` pairs."
        case _:
            message = details["msg"].removeprefix("Value error, ").replace("Input", "This", 1)
    return document.error_at(location, message if message[-1] in ".?" else f"{message}.")
