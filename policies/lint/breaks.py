"""Misses that changed content causes, and how they differ from a new or another prompt."""

from dataclasses import replace

from policies.lint.alignment import Alignment, align
from policies.lint.blocks import BYTES_PER_TOKEN
from policies.lint.differences import KEY_ORDER, Difference, difference
from policies.lint.findings import LEAST_TOKENS, LEAST_UNMARKED_TOKENS, LintRule, Miss
from policies.lint.outline import Outline
from policies.lint.patterns import PER_CALL
from policies.lint.seen_request import SeenRequest
from policies.lint.texts import overlap

_GENERATED = (*PER_CALL, "date", "time-of-day")
_SHARED_PER_CHANGED_IN_A_TURN = 8
_COMPACTED = 4
"""A history that drops this many times what it keeps was compacted on purpose."""


def find_break(now: SeenRequest, earlier: SeenRequest, shared: int, read: float) -> Miss | None:
    """Finds a content miss, given `shared` known blocks and `read` tokens expected in cache."""
    outline = now.outline
    lined = align(outline, earlier.outline, shared) if now.soon_after(earlier, True) else None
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
    # Something else would have lost it too, so it counts only if it is sure to be a fault.
    is_moot = not now.soon_after(earlier) or (now.salts != earlier.salts and not lined.continues)
    if is_moot and (named.where.kind not in PER_CALL or named.needs_a_repeat):
        return None
    miss = replace(named, possible=possible, read=read, earlier=earlier)
    if now.asked and earlier.asked and now.asked.repairs != earlier.asked.repairs:
        return replace(miss, rule="gateway-edit", where=miss.where._replace(kind="repair"))
    return replace(miss, dropped=earlier.shed + lined.dropped) if in_history else miss


def _may_be_the_same_prompt(now: SeenRequest, earlier: SeenRequest, shared: int) -> bool:
    """Whether the likeness is real: not if `now` continues a conversation of its own."""
    blocks = now.outline.blocks
    grew = 0 < shared < len(blocks) and blocks[shared].role == "assistant"
    return now.model.name == earlier.model.name and not (grew and blocks[shared - 1].role == "user")


def _spoils_its_block(now: SeenRequest, lined: Alignment, read: float) -> bool:
    """Whether a change at a block's end loses the whole block, as in a cache with markers."""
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
    if index < outline.opening and is_generated and lined.continues:
        return Miss("volatile-content", where)
    if lined.continues:
        return Miss("history-rewritten", where)
    if was_moved and not outline.has_history:
        return None  # Such as retrieved documents, of which some come up again.
    return _in_another_conversation(outline, lined, where, is_generated)


def _in_another_conversation(
    outline: Outline, lined: Alignment, where: Difference, is_generated: bool
) -> Miss | None:
    """Judges a change between conversations: only a few words before a long text are a fault."""
    index, ends = lined.index, outline.ends
    removed = overlap(where.earlier_text, where.text).changed / BYTES_PER_TOKEN
    if max(lined.changed, removed) > max(LEAST_TOKENS, lined.after / _SHARED_PER_CHANGED_IN_A_TURN):
        return None
    is_long = lined.after >= LEAST_UNMARKED_TOKENS
    if not outline.has_history or index >= outline.last_turn:
        miss = Miss("volatile-content", where, needs_a_repeat=outline.has_history)
        return replace(miss, is_a_users_turn=True) if is_long else None
    opens_with_a_text = ends[outline.opening] - ends[index] >= LEAST_UNMARKED_TOKENS
    is_context = index < outline.opening and is_long and (is_generated or opens_with_a_text)
    return Miss(
        "volatile-content" if is_context else "history-rewritten", where, is_a_users_turn=True
    )


def _is_doubtful(lined: Alignment) -> bool:
    return not (lined.continues or lined.is_slight)


def _among_tools(outline: Outline, earlier: Outline, lined: Alignment) -> Miss | None:
    index = lined.index
    ours, theirs = outline.blocks[: outline.tools], earlier.blocks[: earlier.tools]
    path = outline.place(index).path if index < len(ours) else f"tools[{index}]"
    names, earlier_names = ([tool.name for tool in tools] for tools in (ours, theirs))
    if sorted(tool.shape for tool in ours) == sorted(tool.shape for tool in theirs):
        rule: LintRule = "key-order" if ours[index].shape == theirs[index].shape else "tool-order"
        return Miss(rule, Difference(path, kind="tools"))
    if names == earlier_names:
        where = difference(outline.place(index), theirs[index])
        if where.kind in (*_GENERATED, "identifier"):
            return Miss("volatile-content", where, needs_a_repeat=_is_doubtful(lined))
    changed = Miss("tools-changed", Difference(path, kind="tools"))
    if lined.continues:
        return changed
    system, earlier_system = (each.digests[each.tools : each.head] for each in (outline, earlier))
    if system != earlier_system:
        return None  # Another feature, which has some of the same parts.
    is_the_same_call = outline.digests[outline.head :] == earlier.digests[earlier.head :]
    is_related = is_the_same_call or bool(set(names) & set(earlier_names))
    return replace(changed, needs_a_repeat=lined.changed > lined.after or not is_related)
