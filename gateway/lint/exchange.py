"""Shares seen requests between replicas, as keyed hashes and sizes with no text.

Each request is posted under a few of its blocks, by which the next turn will look for it. Posts
go into a fixed number of slots, so the space that they take in Redis has a bound.
"""

import base64
from collections.abc import Iterable, Sequence
from contextlib import suppress

import msgspec

from gateway.storage.key_value import KeyValueStore
from policies.lint.blocks import Block, BlockRole
from policies.lint.outline import Outline
from policies.lint.seen_request import Asked, LintModel, Marker, SeenRequest

SLOTS = 4_096
MAX_BLOCKS = 500
KEPT_S = 7_200

_HEAD_HANDLES = 2


class _Post(msgspec.Struct, array_like=True):
    root: int
    blocks: list[tuple[int, BlockRole, int, int, int]]
    settings: dict[str, int]
    markers: list[Marker]
    lifetime: str
    model: LintModel
    at_s: float | None
    asked: Asked | None
    shareable: float
    suspicion: tuple[str, str] | None
    one_offs: int


_decode = msgspec.msgpack.Decoder(_Post).decode


class Exchange:
    """Posts and fetches seen requests. Its methods may raise StoreUnavailable."""

    def __init__(self, kv: KeyValueStore) -> None:
        self._kv = kv

    async def post(self, requests: Iterable[SeenRequest]) -> None:
        slots = {
            _slot(handle): each
            for each in requests
            if len(each.outline) <= MAX_BLOCKS
            for handle in _handles(each.outline)
        }
        packed = {each: _packed(each) for each in set(slots.values())}
        if slots:
            await self._kv.put_all({slot: packed[each] for slot, each in slots.items()}, KEPT_S)

    async def fetch(self, outlines: Sequence[Outline]) -> list[SeenRequest]:
        """Fetches related requests, oldest first. Another team's post in a slot is ignored."""
        wanted = {
            (_slot(handle), outline.root)
            for outline in outlines
            for handle in (*_handles(outline), *_last_said(outline, outline.last_turn))
        }
        slots = list({slot for slot, _ in wanted})
        posts = {}
        for slot, value in zip(slots, await self._kv.get_all(slots) if slots else (), strict=True):
            with suppress(ValueError, msgspec.DecodeError):  # Another version's.
                if value and (slot, (post := _decode(base64.b64decode(value))).root) in wanted:
                    posts[value] = post
        return sorted(map(_unpacked, posts.values()), key=lambda each: each.at_s or 0)


def _slot(handle: int) -> str:
    return f"lint:{handle % SLOTS}"


def _handles(outline: Outline) -> list[int]:
    largest = sorted(outline.blocks[: outline.head], key=lambda block: -block.tokens)
    return [*(b.digest for b in largest[:_HEAD_HANDLES]), *_last_said(outline, len(outline))]


def _last_said(outline: Outline, before: int) -> list[int]:
    back = (outline.blocks[index] for index in range(before - 1, outline.head - 1, -1))
    return next(([block.digest] for block in back if block.role == "user"), [])


def _packed(seen: SeenRequest) -> str:
    outline = seen.outline
    blocks = [(b.digest, b.role, round(b.tokens), b.name, b.shape) for b in outline.blocks]
    post = _Post(
        root=outline.root,
        blocks=blocks,
        settings=outline.settings,
        markers=seen.markers,
        lifetime=seen.lifetime,
        model=seen.model,
        at_s=seen.at_s,
        asked=seen.asked,
        shareable=seen.shareable,
        suspicion=seen.suspicion,
        one_offs=seen.one_offs,
    )
    return base64.b64encode(msgspec.msgpack.encode(post)).decode()


def _unpacked(post: _Post) -> SeenRequest:
    blocks = [
        Block(d, role, tokens, None, name, shape) for d, role, tokens, name, shape in post.blocks
    ]
    seen = SeenRequest(
        Outline(post.root, blocks, post.settings, lifetime=post.lifetime),
        post.model,
        post.at_s,
        post.asked,
        shareable=post.shareable,
        suspicion=post.suspicion,
        one_offs=post.one_offs,
    )
    seen.markers = post.markers
    return seen
