"""Cuts text into a model's tokens: with its own tokenizer where there is one, else by a guess."""

import math
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

from gateway.catalog.counting import guess_ends, slices_of
from gateway.catalog.vocabularies import LOAD_WITHIN_S, Vocabularies
from gateway.config.endpoints import LocalEndpoint
from gateway.config.loader import Target
from gateway.errors import OperatorError
from gateway.simulation.simulator import Simulator

_Spell = Callable[[str], list[bytes]]


class Cut(NamedTuple):
    tokens: int
    exact: bool
    ends: list[int]
    """Where each token ends, in characters. One that ends inside a character takes all of it."""


Cutter = Callable[[str], Cut]


def cutter(simulator: Simulator, target: Target, vocabularies: Vocabularies) -> Cutter:
    endpoint, family = (
        simulator.config.providers[target.provider],
        simulator.catalog.model(target).family,
    )
    if isinstance(endpoint, LocalEndpoint):
        return _exact(_local(endpoint.source))
    if encoding := family.vocabulary and vocabularies.get(family.vocabulary, LOAD_WITHIN_S):
        return _exact(
            lambda text: encoding.decode_tokens_bytes(
                [token for part in slices_of(text) for token in encoding.encode_ordinary(part)]
            )
        )

    def guessed(text: str) -> Cut:
        ends = guess_ends(text)
        return Cut(math.ceil(len(ends) * family.token_ratio), False, ends)

    return guessed


def _exact(spell: _Spell) -> Cutter:
    def cut(text: str) -> Cut:
        tokens = spell(text)
        ends = list(accumulate(sum(byte & 0xC0 != 0x80 for byte in token) for token in tokens))
        added = max(0, ends[-1] - len(text)) if ends else 0  # Some put a space before the text.
        return Cut(len(tokens), True, [max(0, end - added) for end in ends])

    return cut


def _local(source: str) -> _Spell:
    from local_engine.chat import spelling_of
    from local_engine.checkpoint import CheckpointError

    try:
        return spelling_of(source)
    except CheckpointError as error:
        raise OperatorError(str(error)) from None
