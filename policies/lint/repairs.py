"""Edits that let a request's prefix be cached. Each returns the fields to set in its body.

Those that change content depend on nothing but the request, so every turn gets the same.
"""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Raw

from policies.lint.blocks import MARKERS, TEXT_TYPES
from policies.lint.caches import BILLING_HEADER, MAX_MARKERS, CacheBehaviour
from policies.lint.findings import LEAST_UNMARKED_TOKENS
from policies.lint.outline import BlockLocation, Fields, decoded, items_in
from policies.lint.seen_request import SeenRequest

FieldChanges = dict[str, Any]

_ONE_OFFS = 3
"""After so many first turns with no second, a prompt's first turn is no longer written."""
_MARKS = {"cache_control": {"type": "ephemeral"}, "prompt_cache_breakpoint": {"mode": "explicit"}}

_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode


def sort_tools(fields: Fields) -> FieldChanges:
    """Sorts tools by name. A marker keeps its position, since it marks a prefix and not a tool."""
    raws = items_in(fields.get("tools"))
    tools = [decoded(raw) for raw in raws]
    if not all(isinstance(tool, dict) for tool in tools):
        return {}
    order = sorted(range(len(tools)), key=lambda index: _sort_key(tools[index]))
    if order == sorted(order):
        return {}
    result = []
    for place, index in enumerate(order):
        tool = {key: raw for key, raw in _decode_fields(raws[index]).items() if key not in MARKERS}
        result.append(tool | {key: tools[place][key] for key in MARKERS if key in tools[place]})
    return {"tools": result}


def _sort_key(tool: dict[str, Any]) -> tuple[bool, str, str]:
    """Orders by name, with deferred tools last, since they can carry no marker."""
    inner = tool.get(kind) if isinstance(kind := tool.get("type"), str) else None
    named = inner if isinstance(inner, dict) else tool
    name = named.get("name") or named.get("server_label") or ""
    return tool.get("defer_loading") is True, str(name), str(kind)


def drop_lines(fields: Fields, starts: Sequence[str], cache: CacheBehaviour) -> FieldChanges:
    """Drops the system prompt's lines that start with one of `starts`, and any emptied block."""
    changes: FieldChanges = {}
    for name in ("system", "instructions"):
        content, kept = decoded(fields.get(name)), []
        if name == "system" and cache.skips_billing_header and _opens_with_billing(content):
            kept, content = content[:1], content[1:]
        if (rest := _without(content, starts)) != content:
            changes[name] = ([*kept, *rest] if kept else rest) or None
    for name in ("messages", "input"):
        if messages := _drop_from_messages(items_in(fields.get(name)), starts):
            changes[name] = messages
    return changes


def _opens_with_billing(system: Any) -> bool:
    match system:
        case [{"text": str(text)}, *_]:
            return text.startswith(BILLING_HEADER)
    return False


def _drop_from_messages(raws: list[Raw], starts: Sequence[str]) -> list[Any]:
    """Drops lines from the leading system messages. Returns an empty list if nothing changes."""
    head, count, changed = [], 0, False
    for raw in raws:
        message = decoded(raw)
        if not isinstance(message, dict) or message.get("role") not in ("system", "developer"):
            break
        count += 1
        content = _without(message.get("content"), starts)
        changed |= content != message.get("content")
        if content:
            head.append(message | {"content": content})
    return [*head, *raws[count:]] if changed else []


def _without(content: Any, starts: Sequence[str]) -> Any:
    if isinstance(content, str):
        lowered, lines = tuple(start.lower() for start in starts), content.split("\n")
        kept = [line for line in lines if not line.lstrip().lower().startswith(lowered)]
        return "\n".join(kept) if len(kept) == len(lines) or any(map(str.strip, kept)) else ""
    if not isinstance(content, list):
        return content
    parts: list[Any] = []
    orphan: dict[str, Any] = {}
    for part in content:
        if not (isinstance(part, dict) and part.get("type") in TEXT_TYPES and part.get("text")):
            parts.append(part)
        elif text := _without(part["text"], starts):
            parts.append(part | {"text": text})
        else:
            orphan = orphan or {key: part[key] for key in MARKERS if key in part}
        # A dropped block's marker goes to the one before it, or else to the next, if that has none.
        if orphan and parts and isinstance(parts[-1], dict):
            parts[-1], orphan = orphan | parts[-1], {}
    return parts


def add_markers(fields: Fields, now: SeenRequest, shared: int, marker: str) -> FieldChanges:
    """Adds cache markers in the field `marker`. The first `shared` blocks are known to repeat.

    A write costs a quarter more, and a read saves nine tenths. So besides what has repeated, the
    whole is marked where another turn is likely: after tools or history, until shown otherwise.
    """
    outline, cache, minimum = now.outline, now.model.cache, now.model.minimum
    if cache.marker is None or outline.explicit_only or outline.ends[-1] < minimum:
        return {}
    # The provider also counts those that an outline has no block for.
    written = sum(
        bytes(raw).count(f'"{name}"'.encode()) for raw in fields.values() for name in MARKERS
    )
    room = MAX_MARKERS - written - sum(not each.on_a_block for each in now.markers)
    goes_on = bool(outline.tools or outline.has_history) and now.one_offs < _ONE_OFFS
    changes: FieldChanges = {}
    if now.marked() < outline.ends[-1] and room > 0 and (goes_on or shared == len(outline)):
        changes["cache_control"], room = _MARKS["cache_control"], room - 1
    if cache.binds_prefix:
        return changes
    # Only after the author's own, which may ask for a longer lifetime and must then come first.
    done = max((m.blocks for m in now.markers if m.on_a_block), default=0)
    if outline.top_marker == "1h":
        return changes
    for wanted in (outline.head if changes or outline.head <= shared else 0, shared):
        blocks = next((n for n in range(wanted, done, -1) if _markable(now, n - 1, marker)), 0)
        gain = outline.ends[blocks] - outline.ends[done]
        if room > 0 and outline.ends[blocks] >= minimum and gain >= LEAST_UNMARKED_TOKENS:
            place = outline.place(blocks - 1)
            changes[place.field] = _marked(
                changes.get(place.field) or fields[place.field], place, marker
            )
            done, room = blocks, room - 1
    return changes


def _markable(now: SeenRequest, index: int, marker: str) -> bool:
    block = now.outline.blocks[index]
    if not block.is_text and marker != "cache_control":
        return False
    place = now.outline.place(index)
    if place.field in ("instructions", "functions") or (place.field == "input" and not block.key):
        return False
    if block.is_text:
        is_an_answer = block.role == "assistant" and marker != "cache_control"
        return bool((block.text or "").strip()) and not is_an_answer
    return block.role in ("tool", "user") and (block.text or "").startswith("{")


def _marked(field: Raw | list[Any], place: BlockLocation, marker: str) -> list[Any]:
    """Adds a marker to one block. Everything else keeps its bytes."""
    block, text_type = place.block, "input_text" if place.field == "input" else "text"

    def parts_of(content: Raw | list[Any]) -> list[Any]:
        if isinstance(content, list):
            return content
        return [*items_in(content)] or [{"type": text_type, "text": content}]

    def opened(value: Any) -> dict[str, Any]:
        return _decode_fields(value) if isinstance(value, Raw) else value

    items = parts = parts_of(field)
    index = place.item or 0
    if block.key:
        items[index] = message = opened(items[index])
        message[block.key] = parts = parts_of(message[block.key])
        index = block.part or 0
    parts[index] = opened(parts[index]) | {marker: _MARKS[marker]}
    return items
