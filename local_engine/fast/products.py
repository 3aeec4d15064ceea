"""Matrix products of int16 rows and int8 weights."""

import numpy as np

from local_engine.fast import tiles
from local_engine.fast.instructions import LANES
from local_engine.fast.records import GROUP, Array, Matrices, Quantised
from local_engine.fast.target import HEIGHTS, TALLEST, kernel

_AHEAD = 4096
"""The prefetch distance in bytes. The processor's own prefetcher stops at each page's end."""


@kernel
def quantise(source: Array, x: Quantised, row: int) -> None:
    """Quantises a row to int16, which leaves room for outliers under a single scale."""
    peaks = tiles.zero_row()
    for at in range(0, len(source), LANES):
        lanes = tiles.load(source, at)
        peaks = tiles.maximum(peaks, tiles.maximum(lanes, lanes * -1.0))
    x.scales[row] = max(tiles.largest(peaks), np.float32(1e-20)) / 32767
    inverse = 1 / x.scales[row]
    for at in range(0, len(source), LANES):
        tiles.store_int16(x.values[at // GROUP, row], at % GROUP, tiles.load(source, at) * inverse)


@kernel
def multiply(x: Quantised, rows: int, by: Matrices, layer: int, panel: int, out: Array) -> None:
    """Computes 16 columns of `out`. The panel stays in the nearest cache while the rows go by."""
    for row in range(0, rows, TALLEST):
        if rows - row <= HEIGHTS[0]:
            _multiply_tile(tiles.zero_row(), x, row, by, layer, panel, out)
        elif rows - row <= HEIGHTS[1]:
            _multiply_tile(tiles.low_zeros(), x, row, by, layer, panel, out)
        elif rows - row <= HEIGHTS[2]:
            _multiply_tile(tiles.middle_zeros(), x, row, by, layer, panel, out)
        else:
            _multiply_tile(tiles.tall_zeros(), x, row, by, layer, panel, out)


@kernel
def _multiply_tile(
    sums: tiles.Tile, x: Quantised, row: int, by: Matrices, layer: int, panel: int, out: Array
) -> None:
    values, scales = by.values[layer, panel], by.scales[layer, panel]
    for group in range(len(values)):
        exact, inputs, weights = tiles.exact_zeros(sums), x.values[group, row], values[group]
        tiles.prefetch(scales, (group + 8) * LANES)
        for at in range(0, GROUP, 4):  # Two pairs are one cache line of weights.
            tiles.prefetch(weights, at * LANES + _AHEAD)
            exact = tiles.add_pair_products(exact, inputs, at, GROUP, weights, at * LANES)
            exact = tiles.add_pair_products(exact, inputs, at + 2, GROUP, weights, (at + 2) * LANES)
        scale = tiles.load_bfloat16(scales, group * LANES)
        sums = tiles.multiply_add(tiles.to_float(exact), scale, sums)
    bias = tiles.load(by.biases[layer, panel], 0)
    sums = tiles.multiply_add(sums, tiles.column(sums, x.scales, row, 1), bias)
    tiles.store(out[row], panel * LANES, out.shape[1], sums)
