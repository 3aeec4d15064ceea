"""The calls that a probe makes. All are known before the first, and so is their worst cost."""

import random
from typing import NamedTuple

LEAST_INPUT, LEAST_OUTPUT = 64, 16

_SHORT_OUTPUT = 32
_CACHE_REPEATS, _SAME_REPEATS = 2, 5
_TEMPLATE_TOKENS = 100
"""The most tokens that a chat template adds to a prompt."""
_USUAL_TOKENS = 50
"""The approximate number of a prompt's tokens that are not filler."""
_WORDS = (  # Each is one token to the common tokenizers.
    "air art bed book box car city day door eye fire fish game hand home idea king land life "
    "line map moon name night rain road room sea ship side song star sun time town tree war wind"
)
_GO_ON = "Now write a story of at least 20,000 words that uses all of these things."
_OPEN = "Invent a name for a harbour town, and describe it in three sentences."


class Point(NamedTuple):
    """Calls of one kind and size. One row of the result."""

    series: str
    prompts: list[str]
    cap: int

    @property
    def most_input(self) -> int:
        return max(len(prompt.encode()) for prompt in self.prompts) + _TEMPLATE_TOKENS


def plan(most_input: int, most_output: int, repeats: int) -> list[Point]:
    """Plans the calls. The first only warms up the connection and the model."""

    def sized(series: str, size: int, cap: int) -> Point:
        return Point(series, [_unseen(_filler(size)) for _ in range(repeats)], cap)

    inputs = sorted({max(LEAST_INPUT, most_input // part) for part in (64, 8, 4, 2, 1)})
    outputs = sorted({max(LEAST_OUTPUT, most_output // part) for part in (16, 4, 1)})
    short, prefix = min(_SHORT_OUTPUT, most_output), _filler(most_input)
    stable, changing = _unseen(prefix), [_unseen(prefix) for _ in range(_CACHE_REPEATS)]
    return [
        Point("warm-up", [_unseen("")], LEAST_OUTPUT),
        *(sized("input", size, short) for size in inputs),
        *(sized("output", LEAST_INPUT, cap) for cap in outputs),
        sized("both", max(LEAST_INPUT, most_input // 2), max(LEAST_OUTPUT, most_output // 2)),
        Point("new prefix", [stable], LEAST_OUTPUT),
        Point("same prefix", [stable] * _CACHE_REPEATS, LEAST_OUTPUT),
        Point("changing prefix", changing, LEAST_OUTPUT),
        Point("temperature 0", [_OPEN] * _SAME_REPEATS, min(128, most_output)),
    ]


def _filler(tokens: int) -> str:
    """Returns about that many tokens of text, in sentences of seven."""
    pairs = (random.sample(_WORDS.split(), 2) for _ in range((tokens - _USUAL_TOKENS) // 7))
    return " ".join(f"The {one} is by the {other}." for one, other in pairs)


def _unseen(filler: str) -> str:
    """Makes a prompt with a random start, which no cache can hold."""
    return f"{random.randrange(10**9)} {filler}\n\n{_GO_ON}"
