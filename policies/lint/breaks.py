"""Misses that changed content causes, and how they differ from a new or another prompt."""

from dataclasses import replace

from policies.lint.alignment import Alignment, align
from policies.lint.differences import KEY_ORDER, Difference, difference
from policies.lint.findings import LEAST_TOKENS, LEAST_UNMARKED_TOKENS, Miss, Rule
from policies.lint.outline import Outline
from policies.lint.patterns import PER_CALL
from policies.lint.sighting import Sighting

_GENERATED = (*PER_CALL, "date")
_COMPACTED = 4
"""A history that sheds so many times what it keeps was shortened to save money, and does."""


def find_break(now: Sighting, earlier: Sighting, shared: int, read: float) -> Miss | None:
    """Some request had its first `shared` blocks, and the provider should find `read` tokens."""
    outline = now.outline
    lined = align(outline, earlier.outline, shared) if now.soon_after(earlier) else None
    if lined is None or not (lined.continues or _may_be_the_same_prompt(now, earlier, shared)):
        return None
    before = outline.ends[lined.index] + lined.within
    in_history = lined.continues and lined.index >= outline.head
    possible = before + lined.after + (lined.changed if in_history else 0)
    if now.model.cache.marker is None:
        read = max(read, before if before >= now.model.minimum else 0)
    elif possible - now.marked() < LEAST_UNMARKED_TOKENS:
        possible = min(possible, now.marked())
    at_stake = possible - max(before, outline.ends[shared])
    if at_stake < max(LEAST_TOKENS, now.model.cache.step) and not _spoils_its_block(
        now, lined, read
    ):
        return None
    if lined.lost_turns and lined.dropped > _COMPACTED * (possible - read):
        return None
    if possible < now.model.minimum or not (named := _name(outline, earlier.outline, lined)):
        return None
    miss = replace(named, possible=possible, read=read, earlier=earlier)
    if now.asked and earlier.asked and now.asked.repairs != earlier.asked.repairs:
        return replace(miss, rule="gateway-edit", where=miss.where._replace(kind="repair"))
    return replace(miss, dropped=lined.dropped) if in_history else miss


def _may_be_the_same_prompt(now: Sighting, earlier: Sighting, shared: int) -> bool:
    """Not if it goes on from a request of its own: then the likeness is a coincidence."""
    blocks = now.outline.blocks
    grew = 0 < shared < len(blocks) and blocks[shared].role == "assistant"
    return now.salts == earlier.salts and not (grew and blocks[shared - 1].role == "user")


def _spoils_its_block(now: Sighting, lined: Alignment, read: float) -> bool:
    """A cache with markers takes a block whole, so a change at its very end loses all of it."""
    outline, index = now.outline, lined.index
    differs = outline.blocks[index].tokens - lined.within - lined.after
    is_marked = now.marked() > outline.ends[index]
    mostly_here = lined.within >= max(LEAST_TOKENS, outline.ends[index] - read)
    return index < outline.head and is_marked and mostly_here and differs <= LEAST_TOKENS


def _name(outline: Outline, earlier: Outline, lined: Alignment) -> Miss | None:
    index = lined.index
    if index < max(outline.tools, earlier.tools):
        return _among_tools(outline, earlier, lined)
    place = outline.place(index)
    was_moved = earlier.digests[index] in outline.digests[index:]
    was_moved |= outline.digests[index] in earlier.digests[index:]
    where = difference(place, earlier.blocks[index])
    if was_moved and where.kind not in _GENERATED:
        where = where._replace(kind="text")
    if where.kind == KEY_ORDER:
        return Miss("key-order", where)
    is_generated = where.kind in _GENERATED and lined.is_slight and not was_moved
    if index < max(outline.head, earlier.head):
        return Miss("volatile-content", where, needs_a_repeat=_is_doubtful(lined))
    if index < outline.opening and (is_generated or not lined.continues):
        return Miss("volatile-content", where, needs_a_repeat=_is_doubtful(lined))
    if index >= outline.last_turn and not lined.continues:
        return Miss("volatile-content", where, needs_a_repeat=not is_generated)
    return Miss("history-rewritten", where, needs_a_repeat=_is_doubtful(lined))


def _is_doubtful(lined: Alignment) -> bool:
    return not (lined.continues or lined.is_slight)


def _among_tools(outline: Outline, earlier: Outline, lined: Alignment) -> Miss | None:
    index = lined.index
    ours, theirs = outline.blocks[: outline.tools], earlier.blocks[: earlier.tools]
    path = outline.place(index).path if index < len(ours) else f"tools[{index}]"
    names, earlier_names = ([tool.name for tool in tools] for tools in (ours, theirs))
    if sorted(tool.shape for tool in ours) == sorted(tool.shape for tool in theirs):
        rule: Rule = "key-order" if ours[index].shape == theirs[index].shape else "tool-order"
        return Miss(rule, Difference(path, kind="tools"))
    if names == earlier_names:
        where = difference(outline.place(index), theirs[index])
        if where.kind in (*_GENERATED, "identifier"):
            return Miss("volatile-content", where, needs_a_repeat=_is_doubtful(lined))
    changed = Miss("tools-changed", Difference(path, kind="tools"))
    if lined.continues:
        return changed
    system, earlier_system = (each.digests[each.tools : each.head] for each in (outline, earlier))
    if system != earlier_system or not set(names) & set(earlier_names):
        return None  # Another feature, which has some of the same parts.
    return replace(changed, needs_a_repeat=lined.changed > lined.after)
