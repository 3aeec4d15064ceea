"""One sequence's keys and values, side by side, as the float32 model wants them."""

from dataclasses import dataclass

import numpy as np

from local_engine.architecture import Architecture
from local_engine.checkpoint import Tensor


@dataclass
class KVCache:
    store: Tensor
    """Position, layer, key or value, KV head, dimension."""
    length: int

    @classmethod
    def empty(cls, a: Architecture, capacity: int) -> "KVCache":
        return cls(np.empty((capacity, a.layers, 2, a.kv_heads, a.head_size), np.float32), 0)

    def write(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Fill a layer's newest positions, and return its keys and values so far."""
        all_keys, all_values = self.store[: self.length, layer].transpose(1, 2, 0, 3)
        count = keys.shape[1]
        all_keys[:, -count:] = keys
        all_values[:, -count:] = values
        return all_keys, all_values
