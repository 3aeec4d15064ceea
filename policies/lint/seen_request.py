"""One request on its way to one model, as the lint remembers it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple
from zlib import crc32

from policies.lint.caches import LIFETIMES_S, MAX_MARKERS, CacheBehaviour, PromptSection
from policies.lint.outline import Outline


class LintModel(NamedTuple):
    name: str
    """Two calls share a cache only if this is the same."""
    cache: CacheBehaviour
    token_ratio: float = 1.0
    """Real tokens per estimated token."""

    @property
    def minimum(self) -> float:
        """The shortest cacheable prefix, in estimated tokens."""
        return self.cache.minimum / self.token_ratio


class Asked(NamedTuple):
    """The request before the gateway changed it, in digests."""

    model: int
    settings: dict[str, int]
    repairs: int
    """A digest of the content repairs that were on, whether or not they changed anything."""
    has_top_marker: bool


class Marker(NamedTuple):
    blocks: int
    """How many blocks the marker covers."""
    lifetime: str
    on_a_block: bool = True
    is_the_authors: bool = True


@dataclass(eq=False)
class SeenRequest:
    outline: Outline
    model: LintModel
    at_s: float | None = None
    asked: Asked | None = None
    source: str = ""
    """The request's location in a file."""

    # What its review found, for those that follow it.
    shareable: float = 0
    """The tokens that it had in common with an earlier request, breaks aside."""
    suspicion: tuple[str, str] | None = None
    shed: float = 0
    """The tokens that its conversation has dropped so far."""
    one_offs: int = 0
    """How many calls in a row have had its prefix without continuing a conversation."""

    serial: int = field(default=0, repr=False)
    generation: int = field(default=-1, repr=False)

    @cached_property
    def markers(self) -> list[Marker]:
        outline, cache = self.outline, self.model.cache
        if cache.marker is None:
            return []
        markers = [
            Marker(index + 1, cache.lifetime(block.marker or outline.lifetime))
            for index, block in enumerate(outline.blocks)
            if block.marker is not None
        ]
        if outline.top_marker is not None:
            is_own = self.asked is None or self.asked.has_top_marker
            markers.append(Marker(len(outline), cache.lifetime(outline.top_marker), False, is_own))
        elif (cache.marks_the_end or outline.wants_caching) and not outline.explicit_only:
            markers.append(Marker(len(outline), cache.lifetime(outline.lifetime), False, False))
        return markers[-MAX_MARKERS:]

    @cached_property
    def salts(self) -> list[int]:
        """For each section, a hash of everything besides the blocks that a hit depends on."""
        settings, matter = self.outline.settings, self.model.cache.settings
        salt = crc32(self.model.name.encode())
        return [
            hash((salt, *[settings.get(name, 0) for name in matter if matter[name] <= section]))
            for section in PromptSection
        ]

    def key(self, blocks: int) -> int:
        """The cache key of the prefix that is `blocks` long."""
        return self.outline.prefixes[blocks] ^ self.salts[self.outline.section(blocks - 1)]

    def marked(self, within: int | None = None) -> float:
        """The tokens up to its last marker, or the last one among so many blocks."""
        reach = [m.blocks for m in self.markers if within is None or m.blocks <= within]
        return self.outline.ends[max(reach, default=0)]

    @property
    def lifetime(self) -> str:
        """The lifetime of the last prefix that the request writes."""
        if self.markers:
            return self.markers[-1].lifetime
        return self.model.cache.lifetime(self.outline.lifetime)

    def idle_s(self, since_s: float | None) -> float:
        """The seconds since `since_s`, or 0 if either time is unknown."""
        return 0 if self.at_s is None or since_s is None else self.at_s - since_s

    def soon_after(self, earlier: "SeenRequest", at_best: bool = False) -> bool:
        """Whether what the earlier one wrote could still be there, or could have been made to."""
        lifetimes = [earlier.lifetime, *(marker.lifetime for marker in earlier.markers)]
        lifetimes += [earlier.model.cache.longest_lifetime] * at_best
        return 0 <= self.idle_s(earlier.at_s) <= max(LIFETIMES_S[each] for each in lifetimes)
