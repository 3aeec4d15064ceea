"""The tools and the other models that a Messages request lets Anthropic run, and their limits."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.json import Decoder

from gateway.catalog.prompt import Fallback, HostedTool, RequestFeatures
from gateway.catalog.usage import TOOL
from gateway.dialects import fields
from gateway.dialects.base import Outgoing
from gateway.dialects.body import Body
from gateway.dialects.definitions import Definitions, checked
from gateway.dialects.neutral.conversation import Json
from gateway.text import as_label
from policies.model_names import plain_name

# The client runs these. Anthropic only adds their instructions to the prompt.
_CLIENT_TOOLS = ("bash_", "text_editor_", "computer_", "browser_toolset_", "memory_", "wait_")
_PREAMBLES = {"computer": 5, "browser": 8, "code": 3, "web": 3}
"""How many times the usual allowance a tool's instructions take, by its first word."""
_DATE = re.compile(r"_\d{8}$")
# Anthropic chooses among these for `fallbacks: "default"`.
_OPUS = ("claude-opus-5", "claude-opus-4-8")
_DEFAULT_FALLBACKS = {
    "claude-opus-": _OPUS,
    "claude-sonnet-": ("claude-sonnet-5",),
    "claude-haiku-": (),
    "": ("claude-fable-5-1", *_OPUS),
}


class _Tool(msgspec.Struct):
    type: str
    max_uses: fields.Uses | None = None
    max_content_tokens: fields.TokenLimit | None = None
    model: fields.ModelName | None = None
    max_tokens: fields.TokenLimit | None = None


class _Fallback(msgspec.Struct):
    model: fields.ModelName
    max_tokens: fields.TokenLimit | None = None
    speed: str | None = None


_FALLBACKS: Decoder[list[_Fallback] | str] = Decoder(list[_Fallback] | str)


def read_tools(body: Body) -> tuple[tuple[HostedTool, ...], int]:
    """Returns the hosted tools, and how many preambles Anthropic adds for all of the tools."""
    definitions = _definitions(body)
    hosted = [_hosted(tool) for _, tool in _run_by_anthropic(definitions)]
    if body.has_items("mcp_servers"):
        hosted.append(HostedTool())
    preambles = sum(_PREAMBLES.get(t["type"].split("_")[0], 1) for _, t in definitions.found)
    return tuple(hosted), preambles + (definitions.any or b"json_schema" in body.marks)


def read_fallbacks(body: Body, model: str) -> tuple[Fallback, ...]:
    given = body.get("fallbacks", _FALLBACKS) or []
    if isinstance(given, list):
        return tuple(Fallback((each.model,), each.max_tokens, each.speed) for each in given)
    models = next(
        m for start, m in _DEFAULT_FALLBACKS.items() if plain_name(model).startswith(start)
    )
    return (Fallback(models),) if models else ()


def write_limits(body: Body, asked: RequestFeatures, limited: RequestFeatures) -> Outgoing:
    changes: Json = {}
    changed = []
    definitions = _definitions(body)
    pairs = zip(_run_by_anthropic(definitions), asked.tools, limited.tools, strict=False)
    for (place, tool), before, after in pairs:
        for name, old, new in (
            ("max_uses", before.uses, after.uses),
            ("max_content_tokens", before.result_tokens, after.result_tokens),
            ("max_tokens", before.cap, after.cap),
        ):
            if new != old:
                tool[name], changes[place] = new, definitions.field(place)
                changed.append(f"{place}.{name}")
    if limited.fallbacks != asked.fallbacks:
        entries = zip(body.require("fallbacks", fields.OBJECTS), limited.fallbacks, strict=True)
        changes["fallbacks"] = [
            {n: v for n, v in (entry | {"max_tokens": fallback.cap}).items() if v is not None}
            for entry, fallback in entries
        ]
        changed.append("fallbacks.max_tokens")
    return Outgoing(changes, changed)


def _definitions(body: Body) -> Definitions:
    definitions = Definitions(body, lambda kind: kind in (None, "", "custom"))
    definitions.look_in("messages", b"tool_definition", _added_tools)
    return definitions


def _added_tools(value: Any) -> Iterator[Any]:
    """Yields the tools in `tool_addition` blocks, inside a message or a compaction."""
    match value:
        case list():
            for each in value:
                yield from _added_tools(each)
        case {"type": "tool_definition", "definition": {"type": str()} as definition}:
            yield definition
        case dict():
            for name in ("content", "tool_changes", "tool"):
                yield from _added_tools(value.get(name))


def _run_by_anthropic(definitions: Definitions) -> list[tuple[str, Json]]:
    return [each for each in definitions.found if not each[1]["type"].startswith(_CLIENT_TOOLS)]


def _hosted(definition: Json) -> HostedTool:
    tool = checked(definition, _Tool)
    match name := _DATE.sub("", tool.type):
        case "web_search":
            return HostedTool("search", "web_search", uses=tool.max_uses, takes_limit=True)
        case "web_fetch":
            most = tool.max_content_tokens
            return HostedTool("fetch", uses=tool.max_uses, takes_limit=True, result_tokens=most)
        case "advisor":
            model, cap = tool.model or "", tool.max_tokens
            return HostedTool("advisor", uses=tool.max_uses, takes_limit=True, model=model, cap=cap)
        case "code_execution":
            return HostedTool(fee=TOOL + name, fee_once=True)
        case "mcp_toolset":
            return HostedTool()
        case _ if name.startswith("tool_search_tool"):  # What it finds is in the request already.
            return HostedTool(result_tokens=0)
    return HostedTool(fee=TOOL + as_label(name.lower()))
