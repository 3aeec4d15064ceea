"""Reviews requests in the order sent, each against those before it."""

from collections.abc import Callable
from dataclasses import dataclass

from policies.lint.breaks import find_break
from policies.lint.findings import Miss
from policies.lint.history import PromptHistory
from policies.lint.memory import LintMemory
from policies.lint.misses import continues, find_miss, useless_marker
from policies.lint.outline import Outliner
from policies.lint.seen_request import SeenRequest


@dataclass(frozen=True)
class Review:
    misses: list[Miss]
    shared: int
    """How many of its blocks some earlier request began with."""
    relatives: list[SeenRequest]
    """The earlier requests that have some of its prompt."""
    parted_from: list[SeenRequest]
    """The relatives that it was seen to differ from, which leaves nothing to guess."""


class Linter:
    def __init__(self, memory_bytes: int, count_tokens: Callable[[str], int] | None = None) -> None:
        self.memory = LintMemory(memory_bytes)
        self.outliner = Outliner(self.memory, count_tokens)
        self.history = PromptHistory(self.memory)

    def review(self, now: SeenRequest) -> Review:
        """Finds the first place where a request differs from its relatives. Remembers nothing."""
        outline = now.outline
        shared, nearest = self.history.longest(outline)
        related = filter(None, [nearest, *self.history.relatives(outline, shared)])
        relatives = list(dict.fromkeys(related))
        found = []
        if nearest and len(outline):
            kept = self.history.kept(now, shared)
            # One that is older than its own last turn can tell nothing about this one.
            oldest = nearest.serial if continues(now, nearest, shared) else 0
            others = [each for each in relatives if each.serial >= oldest]
            breaks = (find_break(now, each, shared, outline.ends[kept.read]) for each in others)
            found = sorted(filter(None, breaks), key=_weight, reverse=True)[:1]
            if not any(map(_is_proven, found)):
                found += filter(None, [find_miss(now, nearest, shared, kept)])
            # Tools come first, so new ones are a new application, with no past to go by.
            is_one_off = not oldest and (shared or not outline.tools)
            now.one_offs = nearest.one_offs + 1 if is_one_off else 0
        proven = [miss for miss in found if _is_proven(miss)]
        now.suspicion = next(
            (miss.cause for miss in (*proven, *found)), _carried(now, nearest, shared)
        )
        now.shed = max((miss.dropped for miss in proven), default=0)
        now.shareable = max([outline.ends[shared], *(miss.possible for miss in proven)])
        misses = [*proven, *filter(None, [useless_marker(now)])]
        return Review(misses, shared, relatives, [miss.earlier for miss in found if miss.earlier])


def _carried(now: SeenRequest, nearest: SeenRequest | None, shared: int) -> tuple[str, str] | None:
    """Carries a suspected setting through a conversation, since it shows only on first turns."""
    if nearest and nearest.suspicion and continues(now, nearest, shared):
        return nearest.suspicion if nearest.suspicion[0] == "parameter-change" else None
    return None


def _is_proven(miss: Miss) -> bool:
    return miss.recurs or not miss.needs_a_repeat


def _weight(miss: Miss) -> tuple[bool, int, int]:
    """The sort key for misses: proven ones, then larger ones, then more recent ones."""
    return _is_proven(miss), int(miss.possible) // 16, miss.earlier.serial if miss.earlier else 0
