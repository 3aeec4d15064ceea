"""Remembers what a provider counted for a turn, so that the next one is held for little more.

A turn is known by a digest of its whole prompt. The next turn's prompt starts with that prompt,
whichever gateway it reaches and wherever its cache markers have moved.
"""

import hashlib
from contextlib import suppress

from gateway.catalog.counting import EarlierTurn
from gateway.catalog.prompt import Position, Prompt
from gateway.errors import StoreUnavailable
from gateway.storage.key_value import KeyValueStore

KEPT_S = 3_600
_LOOK_BACK = 64  # Messages. Each of a turn's parallel tool calls can add two.


def turn_keys(prompt: Prompt, *whose: str) -> dict[Position, str]:
    """For the ends of its last messages, the latest last."""
    digest, keys, start = hashlib.blake2b(repr(whose).encode(), digest_size=16), {}, Position()
    for end in prompt.ends:
        texts = (
            prompt.certain[start.certain : end.certain]
            + prompt.possible[start.possible : end.possible]
        )
        for media in prompt.media[start.media : end.media]:
            texts.append(f"{media.kind} {media.reference} {len(media.data)} {media.data[:256]}")
        for text in (*texts, str(end)):
            digest.update(text.encode(errors="replace") + b"\xff")
        keys[start := end] = f"turn:{digest.hexdigest()}"
    return dict(list(keys.items())[-_LOOK_BACK:])


async def find_earlier(kv: KeyValueStore, keys: dict[Position, str]) -> EarlierTurn | None:
    ends = list(keys)[-2::-1]
    with suppress(StoreUnavailable):
        found = await kv.get_all([keys[end] for end in ends]) if ends else []
        for end, counts in zip(ends, found, strict=True):
            if counts:
                return EarlierTurn(end, *map(int, counts.split()))
    return None


async def remember(kv: KeyValueStore, key: str, input_tokens: int, output_tokens: int) -> None:
    with suppress(StoreUnavailable):
        await kv.replace(key, f"{input_tokens} {output_tokens}", KEPT_S)
