"""What each team's recent calls to each model were like, to estimate those that a stop cuts."""

from typing import NamedTuple

from gateway.catalog.usage import Tokens
from gateway.config.loader import Target

ENOUGH_CALLS = 10
_MAX_REMEMBERED = 10_000
_KEPT = 0.98  # Of each sum, with every new call.


class Usual(NamedTuple):
    input_ratio: float
    """The input that was reported, over the input that was guessed."""
    cached_share: float
    output: int
    """The length of an answer that is under way at some moment, which is more often a long one."""


class RecentCalls:
    def __init__(self) -> None:
        self._sums: dict[tuple[str, Target], tuple[int, list[float]]] = {}

    def add(self, team: str, target: Target, guessed_input: int, tokens: Tokens) -> None:
        new = guessed_input, tokens.input, tokens.cache_read, tokens.output, tokens.output**2
        calls, sums = self._sums.pop((team, target), (0, [0.0] * len(new)))
        self._sums[team, target] = (
            calls + 1,
            [s * _KEPT + n for s, n in zip(sums, new, strict=True)],
        )
        if len(self._sums) > _MAX_REMEMBERED:
            del self._sums[next(iter(self._sums))]

    def usual(self, team: str, target: Target) -> Usual | None:
        calls, sums = self._sums.get((team, target), (0, []))
        if calls < ENOUGH_CALLS:
            return None
        guessed, read, cached, output, squares = sums
        return Usual(
            read / (guessed or 1), min(1, cached / (read or 1)), round(squares / (output or 1))
        )
