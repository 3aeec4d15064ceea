"""Looks through a JSON schema, and rewrites it to what a provider can enforce."""

from collections.abc import Callable, Iterator
from typing import Any

from gateway.dialects.neutral.conversation import Json

_NAMED = ("properties", "$defs", "definitions")
_NESTED = ("items", "prefixItems", "anyOf", "oneOf", "allOf", "additionalProperties")


def subschemas(schema: object) -> Iterator[Json]:
    """The schema, and every schema inside it."""
    if isinstance(schema, list):
        for each in schema:
            yield from subschemas(each)
    elif isinstance(schema, dict):
        yield schema
        for key in _NESTED:
            yield from subschemas(schema.get(key))
        for key in _NAMED:
            if isinstance(named := schema.get(key), dict):
                yield from subschemas(list(named.values()))


def rewritten(schema: Any, change: Callable[[Json], Json]) -> Any:
    """A copy of the schema with `change` applied to every subschema."""
    if isinstance(schema, list):
        return [rewritten(each, change) for each in schema]
    if not isinstance(schema, dict):
        return schema
    inner = {key: rewritten(schema[key], change) for key in _NESTED if key in schema}
    for key in _NAMED:
        if isinstance(named := schema.get(key), dict):
            inner[key] = {name: rewritten(each, change) for name, each in named.items()}
    return change(schema | inner)


def has_a_map(schema: Json) -> bool:
    """Whether an object in it asks for properties that it does not name."""
    return any(each.get("additionalProperties") not in (None, False) for each in subschemas(schema))


def closed(schema: Json) -> Json:
    """Forbids unnamed properties in an object schema, which only narrows it."""
    is_object = schema.get("type") == "object" or "properties" in schema
    return schema | {"additionalProperties": False} if is_object else schema


def all_required(schema: Json) -> Json:
    """Closes a schema and makes every property required, as OpenAI's `strict` needs."""
    names, required = schema.get("properties"), schema.get("required")
    listed = required if isinstance(required, list) else []
    if isinstance(names, dict) and any(name not in listed for name in names):
        return closed(schema) | {"required": list(names)}
    return closed(schema)
