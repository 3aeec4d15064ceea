"""Serves with the plain float32 model, one sequence after another."""

from collections.abc import Sequence

import numpy as np

from local_engine.architecture import Architecture
from local_engine.checkpoint import Tensor
from local_engine.model import KVCache, Model
from local_engine.pages import PAGE_TOKENS
from local_engine.scheduler import StepSlice
from local_engine.tensors import Tensors


class FloatRunner:
    description = "float32"

    def __init__(self, architecture: Architecture, tensors: Tensors, pages: int) -> None:
        self._model = Model(architecture, tensors)
        token = architecture.layers, 2, architecture.kv_heads, architecture.head_size
        self._kv = np.zeros((pages * PAGE_TOKENS, *token), np.float32)

    def run(self, pieces: Sequence[StepSlice]) -> Tensor:
        last = [(self._read(piece), piece.wants_logits) for piece in pieces]
        return np.array([self._model.logits(hidden) for hidden, wanted in last if wanted])

    def _read(self, piece: StepSlice) -> Tensor:
        pages, places = np.divmod(np.arange(piece.start + len(piece.tokens)), PAGE_TOKENS)
        slots = np.array(piece.pages)[pages] * PAGE_TOKENS + places
        cache = KVCache(self._kv[slots], piece.start)
        hidden = self._model.forward(piece.tokens, cache)
        self._kv[slots[piece.start :]] = cache.store[piece.start :]
        return np.asarray(hidden[-1])
