"""Decides which tokens each step of the model reads. It handles integers, never tensors."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from local_engine.pages import PAGE_TOKENS, Pages, page_hash, pages_for, root_hash
from local_engine.protocol import MOST_ACTIVE

PREFILL_ALONE = 192
"""Prompt tokens in a step. It bounds the wait of a new call, and of a cancellation."""
PREFILL_BESIDE_ANSWERS = 48
"""A smaller chunk, for when running answers would have to wait for it."""
MAX_STEP_TOKENS = PREFILL_ALONE + MOST_ACTIVE


class StepSlice(NamedTuple):
    """One sequence's part of a step."""

    tokens: list[int]
    start: int
    """The position of the first of them."""
    pages: list[int]
    wants_logits: bool


@dataclass(eq=False)
class Sequence:
    """A prompt and its answer so far. Whoever picks the next token appends it to `tokens`."""

    tokens: list[int]
    salt: str = ""
    cached: int = 0
    """Tokens that it never had to compute."""
    read: int = 0
    """Tokens whose keys and values are in its pages."""
    pages: list[int] = field(default_factory=list)
    _furthest: int = 0
    _hashes: list[bytes] = field(default_factory=list)

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.read

    @property
    def pages_lacking(self) -> int:
        return pages_for(len(self.tokens)) - len(self.pages)

    @property
    def next_hash(self) -> bytes | None:
        """The next page's hash, if a cached page could be used. The last token must always run."""
        can_share = self.read == len(self.pages) * PAGE_TOKENS and self.unread > PAGE_TOKENS
        return self.hash_of(len(self.pages)) if can_share else None

    def hash_of(self, page: int) -> bytes:
        while (at := len(self._hashes)) <= page:
            parent = self._hashes[-1] if at else root_hash(self.salt)
            self._hashes.append(page_hash(parent, self.tokens[at * PAGE_TOKENS :][:PAGE_TOKENS]))
        return self._hashes[page]

    def advance(self, count: int, from_cache: bool = False) -> None:
        """Marks tokens as read. Its own pages, found again after preemption, are no cache hit."""
        self.read += count
        if from_cache:
            self.cached += max(0, self.read - self._furthest)
        self._furthest = max(self._furthest, self.read)


class Scheduler:
    """Sequences start in order of arrival. When pages run out, the newest gives its own up.

    The oldest thus always moves on, as long as no sequence is longer than all the pages together.
    """

    def __init__(self, pages: Pages, max_active: int) -> None:
        self._pages = pages
        self._max_active = max_active
        self._active: list[Sequence] = []
        self._waiting: deque[Sequence] = deque()

    @property
    def census(self) -> dict[str, int]:
        return {"active": len(self._active), "waiting": len(self._waiting)}

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        (self._active if sequence in self._active else self._waiting).remove(sequence)
        self._empty(sequence)

    def plan(self) -> dict[Sequence, StepSlice]:
        """The next step: a token of every answer under way, and a chunk of the prompts."""
        for sequence in self._active:
            self._share_pages(sequence)
        while self._spare_pages < 0:
            self._waiting.appendleft(newest := self._active.pop())
            self._empty(newest)
        self._admit()
        counts = {sequence: 1 for sequence in self._active if sequence.unread == 1}
        prompts = [sequence for sequence in self._active if sequence.unread > 1]
        counts |= _chunks(prompts, PREFILL_BESIDE_ANSWERS if counts else PREFILL_ALONE)
        return {sequence: self._piece(sequence, count) for sequence, count in counts.items()}

    def commit(self, step: dict[Sequence, StepSlice]) -> None:
        """Records that the model has run the step, and publishes the pages that it filled."""
        for sequence, piece in step.items():
            sequence.advance(len(piece.tokens))
            for page in range(piece.start // PAGE_TOKENS, sequence.read // PAGE_TOKENS):
                self._pages.publish(sequence.pages[page], sequence.hash_of(page))

    @property
    def _spare_pages(self) -> int:
        return self._pages.available - sum(sequence.pages_lacking for sequence in self._active)

    def _admit(self) -> None:
        while self._waiting and len(self._active) < self._max_active:
            self._share_pages(first := self._waiting[0])
            # A spare page for each answer under way keeps it from being preempted at once.
            if first.pages_lacking + len(self._active) > self._spare_pages:
                self._empty(first)
                return
            self._active.append(self._waiting.popleft())

    def _share_pages(self, sequence: Sequence) -> None:
        while (digest := sequence.next_hash) and (page := self._pages.share(digest)) is not None:
            sequence.pages.append(page)
            sequence.advance(PAGE_TOKENS, from_cache=True)

    def _empty(self, sequence: Sequence) -> None:
        self._pages.release(sequence.pages)
        sequence.pages, sequence.read = [], 0

    def _piece(self, sequence: Sequence, count: int) -> StepSlice:
        start, end = sequence.read, sequence.read + count
        while len(sequence.pages) < pages_for(end):
            sequence.pages.append(self._pages.take())
        return StepSlice(
            sequence.tokens[start:end], start, sequence.pages, count == sequence.unread
        )


def _chunks(prompts: Iterable[Sequence], budget: int) -> dict[Sequence, int]:
    """Shares out prefill tokens: a page for the oldest prompt, then those nearest their end.

    Of prompts that go on alike, one is read and the others take its pages.
    """
    leaders: dict[object, Sequence] = {}
    for prompt in prompts:
        leaders.setdefault(prompt.next_hash or prompt, prompt)
    readers = list(leaders.values())
    counts = {oldest: min(PAGE_TOKENS, oldest.unread) for oldest in readers[:1]}
    for prompt in sorted(readers, key=lambda each: each.unread):
        left = budget - sum(counts.values()) + counts.get(prompt, 0)
        if count := prompt.unread if prompt.unread <= left else left - left % PAGE_TOKENS:
            counts[prompt] = count
    return counts
