"""The work between matrix products, a token at a time."""

import math

import numpy as np

from local_engine.fast import tiles
from local_engine.fast.instructions import LANES
from local_engine.fast.records import Array, ModelShape, StepBatch
from local_engine.fast.target import kernel
from local_engine.pages import PAGE_TOKENS

LOG2_E = math.log2(math.e)


@kernel
def add_and_norm(
    stream: Array, update: Array, weight: Array, shape: ModelShape, out: Array
) -> None:
    squares = tiles.zero_row()
    for at in range(0, len(stream), LANES):
        lanes = tiles.load(stream, at) + tiles.load(update, at)
        tiles.store(stream, at, 0, lanes)
        squares = tiles.multiply_add(lanes, lanes, squares)
    scale = 1 / math.sqrt(tiles.total(squares) / shape.hidden + shape.norm_epsilon)
    for at in range(0, len(stream), LANES):
        tiles.store(out, at, 0, tiles.load(stream, at) * scale * tiles.load(weight, at))


@kernel
def activate(gate_up: Array, out: Array) -> None:
    """silu(gate) * up."""
    for at in range(0, len(out), LANES):
        gate = tiles.load(gate_up, at)
        divisor = tiles.exp2(tiles.maximum(gate, -60.0) * -LOG2_E) + 1.0
        tiles.store(out, at, 0, gate / divisor * tiles.load(gate_up, len(out) + at))


@kernel
def rotate(
    heads: Array, norms: Array, layer: int, shape: ModelShape, batch: StepBatch, row: int
) -> None:
    """Give the queries and keys their position."""
    size, cos, sin = shape.head_size, batch.cos[row], batch.sin[row]
    for index in range(shape.heads + shape.kv_heads):
        head = heads[index * size : (index + 1) * size]
        if len(norms):
            _norm_head(head, norms[layer, int(index >= shape.heads)], shape.norm_epsilon)
        first, second = head[: size // 2], head[size // 2 :]
        for at in range(len(first)):
            x, y = first[at], second[at]
            first[at], second[at] = x * cos[at] - y * sin[at], y * cos[at] + x * sin[at]


@kernel
def _norm_head(head: Array, weight: Array, epsilon: float) -> None:
    squares = np.float32(0)
    for at in range(len(head)):
        squares += head[at] * head[at]
    scale = np.float32(1 / math.sqrt(squares / len(head) + epsilon))
    for at in range(len(head)):
        head[at] *= scale * weight[at]


@kernel
def store_kv(heads: Array, kv: Array, shape: ModelShape, batch: StepBatch, row: int) -> None:
    """Stores a token's keys and values in its page: keys by dimension, and values by token."""
    size, position = shape.head_size, batch.positions[row]
    page, token = batch.pages[batch.tables[row] + position // PAGE_TOKENS], position % PAGE_TOKENS
    for head in range(shape.kv_heads):
        key, keys = heads[(shape.heads + head) * size :], kv[head, 0, page][token:]
        value = heads[(shape.heads + shape.kv_heads + head) * size :]
        values = kv[head, 1, page][token * size :]
        for at in range(size):
            keys[at * PAGE_TOKENS] = _float16(key[at])
        for at in range(size):
            values[at] = _float16(value[at])


@kernel
def _float16(number: np.float32) -> np.uint16:
    """Rounds to float16 bits. An overflow becomes the largest finite value."""
    size = np.float32(abs(number) * np.float32(2.0**-112)).view(np.uint32)
    return np.uint16(np.minimum((size + 0x1000) >> 13, 0x7BFF) | (0x8000 if number < 0 else 0))
