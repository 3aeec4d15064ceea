"""Finds the ids of stored objects anywhere in a request."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from msgspec import Raw
from msgspec.json import Decoder, decode

from gateway.dialects.body import Body


class Reference(NamedTuple):
    """The id of something that a provider stores."""

    kind: str
    id: str
    path: str = ""
    """The dotted path of the id in the body."""
    optional: bool = False
    """The request still works without this id. Its path is then two keys long."""


_KINDS = {
    **dict.fromkeys(("file_id", "file_ids"), "file"),
    **dict.fromkeys(("vector_store_id", "vector_store_ids"), "vector_store"),
    **dict.fromkeys(("container", "container_id"), "container"),
    **dict.fromkeys(("cached_content", "cachedContent"), "object"),
    "approval_request_id": "item",
    "skill_id": "object",
}
"""The kind of object, by the key that holds its id at any depth."""
_FOR_DIAGNOSIS = ("diagnostics.previous_message_id", "prompt_cache_options.comparison_response_id")
_IN_A_TOOL = re.compile(r"(input\.)?tools\.|mcp_servers\.")
_ID_OF_A_TOOL = re.compile(r"(?!connector_id|tool_id).*_ids?")
"""Any id in a hosted tool counts, bar vendors' own names, since new tools appear often."""
_INERT = re.compile(
    r"(client_)?metadata|response_format|text|output_(config|format)|functions|prediction"
    r"|messages\.(tool_calls|content\.input)|input\.(arguments|results)"
    r"|(input\.content|messages|messages\.content)\.(annotations|citations)"
    r"|(input\.)?tools\.(.*\.)?"
    r"(function|parameters|(in|out)put_schema|input_examples|annotations|headers|filters)"
)
"""Paths of the caller's own data and of citations, where a provider looks nothing up."""
_AN_ID_KEY = re.compile(rb'_ids?"(?<!call_id")(?<!use_id")\s*:\s*["\[]')
_OTHER_KEYS = (b'"container"', b'"audio"', b'"cached_content"', b'"cachedContent"')
_OBJECTS: Decoder[dict[str, Raw] | list[dict[str, Raw]]] = Decoder(
    dict[str, Raw] | list[dict[str, Raw]]
)


def references_in(body: Body, places: Mapping[str, str]) -> Iterator[Reference]:
    """Yields the body's references. `places` maps a dialect's own id paths to their kinds.

    A top-level field with an empty kind is always searched.
    """
    for name in body.names():
        if name in places or name in _KINDS or _may_name_one(body, name):
            yield from walk(body, name, places)


def walk(body: Body, name: str, places: Mapping[str, str]) -> Iterator[Reference]:
    """Searches one field, with both values of a repeated key: a provider may take either."""
    value = json.loads(bytes(body.fields[name]), object_pairs_hook=tuple, parse_int=float)
    return _references(value, name, name, places)


def without(body: Body, dropped: Collection[Reference]) -> dict[str, object]:
    """The fields to set, so that these optional references are left out."""
    changes: dict[str, object] = {}
    ids = {each.id for each in dropped}
    for name, key in {tuple(each.path.split(".")) for each in dropped}:
        changes[name] = given = body.require(name, _OBJECTS)
        for part in given if isinstance(given, list) else [given]:
            if bytes(part.get(key, b"")).startswith(b'"') and decode(part[key]) in ids:
                del part[key]
    return changes


def _may_name_one(body: Body, name: str) -> bool:
    """Searches a field's bytes for an id key, which is much faster than decoding it."""
    if memoryview(body.fields[name])[0] not in b"[{" or _INERT.fullmatch(name):
        return False
    plain = body.unescaped(name)
    return bool(_AN_ID_KEY.search(plain)) or any(key in plain for key in _OTHER_KEYS)


def _references(
    value: object, path: str, key: str, places: Mapping[str, str]
) -> Iterator[Reference]:
    if isinstance(value, list):
        for each in value:
            yield from _references(each, path, key, places)
    elif isinstance(value, tuple):
        for name, each in value:
            if not _INERT.fullmatch(inner := f"{path}.{name}"):
                yield from _references(each, inner, name, places)
    elif isinstance(value, str) and value and not _is_the_vendors(key, value):
        if kind := places.get(path) or _KINDS.get(key):
            yield Reference(kind, value, path, path in _FOR_DIAGNOSIS and path in places)
        elif _IN_A_TOOL.match(path) and _ID_OF_A_TOOL.fullmatch(key):
            yield Reference("object", value, path)


def _is_the_vendors(key: str, value: str) -> bool:
    """Whether this is a built-in name, such as the skill `xlsx`, rather than a stored id."""
    if key == "skill_id":
        return "skill" not in value.lower()
    return (key, value) == ("container", "auto")
