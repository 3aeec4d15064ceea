"""Takes other vendors' reasoning out of a history bound for Anthropic, which would refuse it."""

from typing import Any

import msgspec

from gateway.dialects.base import Outgoing, Request, tolerant
from gateway.dialects.fields import ANYTHING
from gateway.dialects.neutral import seals


def without_seals(request: Request) -> Outgoing:
    """Messages that have none keep their bytes."""
    kept: list[Any] = []
    unsealed_at = None
    for message in request.body.stamped("messages"):
        content = message.get("content") if isinstance(message, dict) else None
        if isinstance(content, list) and any(map(_is_sealed, content)):
            unsealed_at = len(kept)
            message["content"] = [block for block in content if not _is_sealed(block)]
            if not message["content"]:
                continue
        kept.append(message)
    if unsealed_at is None:
        return Outgoing({})
    if request.thinking_budget and not any(map(_starts_a_turn, kept[unsealed_at:])):
        # With a budget, a run of tool calls must have begun with Claude's own thinking.
        needs_it = any(mark.startswith(b"clear_thinking") for mark in request.body.marks)
        dropped = ["thinking", *["context_management"] * needs_it]
        return Outgoing(
            {"messages": kept, **dict.fromkeys(dropped)}, ["messages.thinking", *dropped]
        )
    return Outgoing({"messages": kept}, ["messages.thinking"])


def _is_sealed(block: object) -> bool:
    return isinstance(block, dict) and seals.is_wrapped(block.get("signature") or block.get("data"))


def _starts_a_turn(message: Any) -> bool:
    match tolerant(ANYTHING, message) if isinstance(message, msgspec.Raw) else message:
        case {"role": "user", "content": [{"type": "tool_result"}, *_]}:
            return False
        case {"role": "user"}:
            return True
    return False
