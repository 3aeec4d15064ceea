"""Chooses the output cap that is sent with a call."""

from bisect import bisect_right
from collections.abc import Callable

import msgspec

DEFAULT_CAP = 4_096
DEFAULT_REASONING_CAP = 32_768
FLOOR = 16
REASONING_FLOOR = 256

CEILING_WHEN_UNKNOWN = 128_000
"""Stands in for a model's output limit when that is not known, so that a hold stays bounded."""

FIT_PERCENT = 90
"""A fitted cap takes this much of what is left, so that the team's other calls can still run."""


class CapTooLow(Exception):
    """The limit leaves no room for an answer after the thinking budget."""


class CapRule(msgspec.Struct, frozen=True):
    """The operator's settings for the cap."""

    default: int | None = None
    limit: int | None = None
    floor: int | None = None


class CapRequest(msgspec.Struct, frozen=True):
    """The inputs from the request and its model."""

    asked: int | None = None
    thinking_budget: int = 0
    reasoning: bool = False
    output_limit: int | None = None
    room: int | None = None
    """The tokens that the prompt leaves of the context window."""
    room_is_exact: bool = False
    least: int = 0
    """The provider refuses any cap below this."""


class Cap(msgspec.Struct, frozen=True):
    tokens: int
    floor: int
    """Fitting to a budget stops here, since less would be no use or no valid request."""


def choose_cap(ask: CapRequest, rule: CapRule) -> Cap:
    default = rule.default or (DEFAULT_REASONING_CAP if ask.reasoning else DEFAULT_CAP)
    floor = rule.floor or (REASONING_FLOOR if ask.reasoning else FLOOR)
    if ask.thinking_budget:
        floor += ask.thinking_budget
        if default < floor:
            default += ask.thinking_budget
    wanted = default if ask.asked is None else ask.asked
    tokens = min(wanted, ask.output_limit or CEILING_WHEN_UNKNOWN, rule.limit or wanted)
    if 0 < tokens <= ask.thinking_budget < wanted and tokens == rule.limit:
        raise CapTooLow
    # A client's own cap is not lowered on a guess about the window. The provider knows better.
    if ask.room is not None and (ask.room_is_exact or tokens != ask.asked):
        tokens = min(tokens, ask.room if ask.room_is_exact else max(ask.room, floor))
    return Cap(max(tokens, ask.least), max(min(floor, tokens), ask.least))


def fit_cap(cap: Cap, cost: Callable[[int], int], left: int) -> int | None:
    """The cap to send when `left` remains of a budget, or None if not even the floor fits.

    `cost` gives the worst case for a cap, in the budget's unit, and never falls as the cap rises.
    """
    if cost(cap.tokens) <= left:
        return cap.tokens
    if cost(cap.floor) > left:
        return None
    share = cost(0) + (left - cost(0)) * FIT_PERCENT // 100
    return max(cap.floor, bisect_right(range(cap.tokens), share, key=cost) - 1)
