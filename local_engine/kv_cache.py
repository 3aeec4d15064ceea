"""The keys and values of the tokens that one sequence has already seen."""

import numpy as np

from local_engine.architecture import Architecture
from local_engine.checkpoint import Tensor


class KVCache:
    def __init__(self, architecture: Architecture) -> None:
        self.length = 0
        # layer, key or value, KV head, position, head dimension
        self._store: Tensor = np.empty(
            (architecture.layers, 2, architecture.kv_heads, 0, architecture.head_size), np.float32
        )

    def extend(self, count: int) -> None:
        """Open `count` more positions, for `write` to fill in every layer."""
        used, self.length = self.length, self.length + count
        *outer, capacity, head_size = self._store.shape
        if self.length > capacity:
            grown = np.empty((*outer, max(self.length, 2 * capacity), head_size), np.float32)
            grown[..., :used, :] = self._store[..., :used, :]
            self._store = grown

    def write(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Fill a layer's newest positions, and return its keys and values so far."""
        all_keys, all_values = self._store[layer, :, :, : self.length]
        count = keys.shape[1]
        all_keys[:, -count:] = keys
        all_values[:, -count:] = values
        return all_keys, all_values
