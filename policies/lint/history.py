"""Earlier requests, indexed so that a new one finds its relatives in any mix of traffic.

It also follows what each provider's cache should be holding. Every key is derived from a team's
own digests, so one team's requests cannot be found by another's.
"""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import count, repeat
from typing import NamedTuple

from policies.lint.caches import LIFETIMES_S
from policies.lint.memory import ENTRY_BYTES, LintMemory, MemoryTable
from policies.lint.outline import Outline
from policies.lint.seen_request import SeenRequest
from policies.lint.texts import anchors

_MAX_RELATIVES = 6
_ANCHORED_BLOCKS = 3
_ANCHORED_FROM_TOKENS = 100
_REQUEST_BYTES = 2_500
_BYTES_PER_BLOCK = 110


class CachedPrefix(NamedTuple):
    used_at_s: float | None
    lifetime: str


class ExpectedCache(NamedTuple):
    """What the provider should have of a request's prefix, in blocks."""

    read: int = 0
    lapsed: int = 0
    """A longer prefix that has expired. `idle_s` is how long it went unused."""
    idle_s: float = 0
    lifetime: str = ""


class PromptHistory:
    def __init__(self, memory: LintMemory) -> None:
        self._memory = memory
        self._by_prefix: MemoryTable[int, SeenRequest] = memory.table()
        self._by_block: MemoryTable[int, SeenRequest] = memory.table()
        self._blocks_by_anchor: MemoryTable[int, int] = memory.table()
        self._entries: MemoryTable[int, CachedPrefix] = memory.table()
        self._serials = count(1)

    def longest(self, outline: Outline) -> tuple[int, SeenRequest | None]:
        """The length in blocks of the longest prefix seen before, and the last request with it."""
        prefixes, find = outline.prefixes, self._by_prefix.get
        length = bisect_left(range(1, len(prefixes)), True, key=lambda n: not find(prefixes[n]))
        return length, find(prefixes[length])

    def relatives(self, outline: Outline, shared: int) -> list[SeenRequest]:
        """Requests that have something of what follows its first `shared` blocks."""
        weights: dict[SeenRequest, float] = {}
        for block in outline.blocks[shared:]:
            if earlier := self._by_block.get(block.digest):
                weights[earlier] = weights.get(earlier, 0) + block.tokens
        for anchor, _, tokens in self._anchors(outline, shared):
            if earlier := self._by_block.get(self._blocks_by_anchor.get(anchor) or 0):
                weights[earlier] = weights.get(earlier, 0) + tokens / 8
        furthest = [each for each in weights if outline.has_history][-1:]
        heaviest = sorted(weights, key=weights.__getitem__, reverse=True)[:_MAX_RELATIVES]
        return list(dict.fromkeys([*heaviest, *furthest]))

    def kept(self, now: SeenRequest, shared: int) -> ExpectedCache:
        found = ExpectedCache()
        for blocks in _searched(now, shared):
            if now.outline.ends[blocks] < now.model.minimum:
                break
            if entry := self._entries.get(now.key(blocks)):
                idle_s = now.idle_s(entry.used_at_s)
                if idle_s <= LIFETIMES_S[entry.lifetime]:
                    return found._replace(read=blocks)
                if not found.lapsed:
                    found = ExpectedCache(0, blocks, idle_s, entry.lifetime)
        return found

    def remember(self, now: SeenRequest, was_sent: bool = True) -> None:
        outline = now.outline
        shared, nearest = self.longest(outline)
        before = self._size()
        if was_sent:
            self._write(now, self.kept(now, shared).read)
        for anchor, digest, _ in self._anchors(outline, shared):
            self._blocks_by_anchor.new[anchor] = digest
        self._by_prefix.new.update(zip(outline.prefixes, repeat(now)))
        self._by_block.new.update(zip(outline.digests, repeat(now)))
        now.serial, now.generation = next(self._serials), self._memory.generation
        grown = _bytes_of(now) + ENTRY_BYTES * (self._size() - before)
        if nearest and len(nearest.outline) == shared and nearest.generation == now.generation:
            grown -= _bytes_of(nearest)  # Nothing points to it any more.
        self._memory.charge(grown)

    def _write(self, now: SeenRequest, read: int) -> None:
        entries = self._entries
        if now.model.cache.marker is None:
            outline, entry = now.outline, CachedPrefix(now.at_s, now.lifetime)
            bounds = (0, outline.tools, outline.head, len(outline))
            for salt, start, end in zip(now.salts, bounds, bounds[1:], strict=False):
                keys = map(salt.__xor__, outline.prefixes[start + 1 : end + 1])
                entries.new.update(zip(keys, repeat(entry)))
            return
        if read and (hit := entries.get(now.key(read))):
            entries.new[now.key(read)] = hit._replace(used_at_s=now.at_s)
        for marker in now.markers:
            if marker.blocks:
                entries.new[now.key(marker.blocks)] = CachedPrefix(now.at_s, marker.lifetime)

    def _anchors(self, outline: Outline, shared: int) -> Iterator[tuple[int, int, float]]:
        """Yields (anchor, block digest, tokens) for the large new blocks of the opening."""
        new = [
            block
            for block in outline.blocks[shared : outline.opening]
            if block.tokens >= _ANCHORED_FROM_TOKENS and not self._by_block.get(block.digest)
        ]
        for block in sorted(new, key=lambda block: -block.tokens)[:_ANCHORED_BLOCKS]:
            for anchor in anchors(block.text) if block.text else ():
                yield anchor ^ outline.root, block.digest, block.tokens

    def _size(self) -> int:
        tables = (self._by_prefix, self._by_block, self._blocks_by_anchor, self._entries)
        return sum(len(table.new) for table in tables)


def _searched(now: SeenRequest, shared: int) -> list[int] | range:
    """The lengths of prefix that the provider looks for, longest first."""
    cache = now.model.cache
    if cache.marker is None:
        return range(shared, 0, -1)
    if cache.lookback is None:
        return range(min(shared, max((m.blocks for m in now.markers), default=0)), 0, -1)
    windows = (range(m.blocks, m.blocks - cache.lookback, -1) for m in now.markers)
    return sorted({n for window in windows for n in window if 0 < n <= shared}, reverse=True)


def _bytes_of(seen: SeenRequest) -> int:
    return _REQUEST_BYTES + _BYTES_PER_BLOCK * len(seen.outline)
