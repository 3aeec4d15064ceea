"""Looks through a JSON schema for what a provider could not enforce."""

from collections.abc import Iterator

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


def is_closed(schema: Json) -> bool:
    """Whether each object requires all its properties and no other: OpenAI's rule for `strict`."""
    for each in subschemas(schema):
        properties, required = each.get("properties", {}), each.get("required", [])
        if each.get("type") == "object" or properties:
            listed = isinstance(properties, dict) and isinstance(required, list)
            if not listed or each.get("additionalProperties") is not False:
                return False
            if any(name not in required for name in properties):
                return False
    return True
