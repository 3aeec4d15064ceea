"""What the lint reports, and how a miss is put in tokens and dollars."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from policies.lint.differences import Difference
from policies.lint.outline import Outline
from policies.lint.patterns import PER_CALL
from policies.lint.seen_request import LintModel, SeenRequest

LintRule = Literal[
    "volatile-content",
    "tool-order",
    "key-order",
    "tools-changed",
    "history-rewritten",
    "parameter-change",
    "model-switch",
    "missing-breakpoint",
    "misplaced-breakpoint",
    "below-minimum",
    "ttl-expired",
    "gateway-edit",
]
TokenRates = Mapping[str, int]
"""Nano-dollars per million tokens, by class."""

LEAST_TOKENS = 64
"""A smaller loss is within the error of the estimate."""
LEAST_UNMARKED_TOKENS = 512
"""What an author chose not to mark is a finding only from this size on."""

_ESTIMATE_ERROR = 0.1
_DEFECTS = (
    *("volatile-content", "tool-order", "key-order", "tools-changed", "history-rewritten"),
    *("parameter-change", "model-switch"),
)


@dataclass(frozen=True)
class Miss:
    """A cache miss and its cause. All sizes are estimated tokens."""

    rule: LintRule
    where: Difference
    possible: float = 0
    """The tokens that the provider would have read from its cache, had this been fixed."""
    read: float = 0
    """The tokens that it should read as things are."""
    earlier: SeenRequest | None = None
    needs_a_repeat: bool = False
    """It counts only if it recurs: once, it may be two different prompts or a user's edit."""
    is_a_guess: bool = False
    is_a_users_turn: bool = False
    """What changed may be an end user's own words."""
    dropped: float = 0
    """The tokens that the fix would put back in the prompt."""
    upgrade: tuple[str, str] | None = None
    """The fix writes the prefix once at the second price class in place of the first."""

    @property
    def cause(self) -> tuple[str, str]:
        return self.rule, self.where.path.partition("[")[0]

    @property
    def recurs(self) -> bool:
        return self.earlier is not None and self.earlier.suspicion == self.cause

    @property
    def is_a_defect(self) -> bool:
        """Whether the caller's code causes this on every call, unlike a one-off prompt edit."""
        if self.is_a_guess or self.is_a_users_turn or self.rule not in _DEFECTS:
            return False
        is_mechanical = self.rule in ("tool-order", "key-order") or self.where.kind in PER_CALL
        return self.recurs or (is_mechanical and self.rule != "history-rewritten")


class ReportedUsage(NamedTuple):
    """The provider's own counts for the call."""

    input: int
    read: int
    written: int


@dataclass(frozen=True)
class Finding:
    miss: Miss
    tokens_lost: int
    lost_nanos: int | None
    """None if the model has no price."""


def weigh(
    miss: Miss, now: SeenRequest, rates: TokenRates, reported: ReportedUsage | None = None
) -> Finding | None:
    """Prices a miss, or returns None if the provider's counts show that there was none."""
    if miss.rule == "below-minimum":
        worked = reported and (reported.read or reported.written)
        return None if worked else Finding(miss, 0, 0 if rates else None)
    ratio, step = now.model.token_ratio, now.model.cache.step
    possible, read = (int(tokens * ratio) // step * step for tokens in (miss.possible, miss.read))
    if reported:
        possible = min(possible, reported.input)
        if reported.read > read + (possible - read) * (1 - 2 * _ESTIMATE_ERROR):
            return None
        is_as_foreseen = abs(reported.read - read) <= 2 * _ESTIMATE_ERROR * read
        read = reported.read if is_as_foreseen else max(read, reported.read)
    if possible <= read or possible < now.model.cache.minimum:
        return None
    nanos = _nanos(miss, now, rates, read, possible, ratio) if "input" in rates else None
    return Finding(miss, possible - read, nanos)


def calibrated(model: LintModel, outline: Outline, reported: ReportedUsage) -> LintModel:
    """Corrects the model's token ratio from the provider's count of the whole prompt."""
    if outline.hides_history or any(block.has_media for block in outline.blocks):
        return model
    ratio = max(reported.input, 1) / max(outline.ends[-1], 1)
    # The provider's own tools add input that the request does not show.
    return model._replace(token_ratio=min(ratio, 2 * model.token_ratio))


def _nanos(
    miss: Miss, now: SeenRequest, rates: TokenRates, read: int, possible: int, ratio: float
) -> int:
    def rate(name: str) -> int:
        return rates.get(name, rates["input"])

    written = min(max(now.marked() * ratio, read), possible) - read
    write_class = now.model.cache.write_class(now.lifetime)
    paid = written * rate(write_class) + (possible - read - written) * rate("input")
    fixed = (possible - read + miss.dropped * ratio) * rate("cache_read")
    if miss.upgrade and miss.earlier:
        first_repeat = max(0, possible - max(read, miss.earlier.shareable * ratio))
        fixed += first_repeat * (rate(miss.upgrade[1]) - rate(miss.upgrade[0]))
    return max(0, round((paid - fixed) / 10**6))
