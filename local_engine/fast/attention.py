"""Attention over paged keys and values, for a tile of queries that share a KV head.

A page's 16 tokens are a row's 16 lanes. A token that a query may not see gets a weight of exactly
0, so a query's result is the same however far the others in its tile reach.
"""

import math
from typing import NamedTuple

import numpy as np

from local_engine.fast import tiles
from local_engine.fast.instructions import LANES
from local_engine.fast.records import Array, ModelShape, Scratch, StepBatch, Workspace
from local_engine.fast.rows import LOG2_E
from local_engine.fast.target import HEIGHTS, TALLEST, kernel


class _Past(NamedTuple):
    """The keys and values that any query of the tile attends to."""

    keys: Array
    values: Array
    pages: Array
    first_page: int
    end: int


@kernel
def attend(
    task: int, kv: Array, shape: ModelShape, batch: StepBatch, work: Workspace, own: Scratch
) -> None:
    tile, kv_head = divmod(task, shape.kv_heads)
    first, count = batch.query_tiles[tile, 0], batch.query_tiles[tile, 1]
    size, group = shape.head_size, shape.heads // shape.kv_heads
    start = max(0, batch.positions[first // group] + 1 - shape.sliding_window)
    end = batch.positions[(first + count - 1) // group] + 1
    pages = batch.pages[batch.tables[first // group] :][: -(-end // LANES)]
    past = _Past(kv[kv_head, 0], kv[kv_head, 1], pages, start // LANES, end)

    scale = np.float32(LOG2_E / math.sqrt(size))
    for index in range(count):
        row, head = divmod(first + index, group)
        query = work.heads[row][(kv_head * group + head) * size :]
        for at in range(size):
            own.queries[at, index] = query[at] * scale

    _score_all(count, past, own)
    for index in range(count):
        position = batch.positions[(first + index) // group]
        _softmax(index, position + 1 - shape.sliding_window, position + 1, past, own)
    _mix_all(count, past, own)

    for index in range(count):
        row, head = divmod(first + index, group)
        out, share = work.attended[row][(kv_head * group + head) * size :], 1 / own.totals[index]
        for at in range(size):
            out[at] = own.mixed[at // LANES, index, at % LANES] * share


@kernel
def _score_all(count: int, past: _Past, own: Scratch) -> None:
    if count <= HEIGHTS[1]:
        _score(tiles.low_zeros(), past, own)
    elif count <= HEIGHTS[2]:
        _score(tiles.middle_zeros(), past, own)
    else:
        _score(tiles.tall_zeros(), past, own)


@kernel
def _score(zeros: tiles.Tile, past: _Past, own: Scratch) -> None:
    for page in range(past.first_page, len(past.pages)):
        scores, keys = zeros, past.keys[past.pages[page]]
        soon = past.keys[past.pages[min(page + 2, len(past.pages) - 1)]]
        for at in range(len(own.queries)):
            tiles.prefetch(soon, at * LANES)
            queries = tiles.column(zeros, own.queries, at * TALLEST, 1)
            scores = tiles.multiply_add(queries, tiles.load_float16(keys, at * LANES), scores)
        tiles.store(own.scores[page], 0, LANES, scores)


@kernel
def _softmax(index: int, start: int, end: int, past: _Past, own: Scratch) -> None:
    """Applies softmax to one query's scores, over the tokens from `start` up to `end`."""
    for token in range(past.first_page * LANES, start):
        own.scores[token // LANES, index, token % LANES] = -np.inf
    for token in range(end, len(past.pages) * LANES):
        own.scores[token // LANES, index, token % LANES] = -np.inf
    places = range(
        (past.first_page * TALLEST + index) * LANES,
        len(past.pages) * TALLEST * LANES,
        TALLEST * LANES,
    )
    peaks = tiles.zero_row() - np.inf
    for at in places:
        peaks = tiles.maximum(peaks, tiles.load(own.scores, at))
    peak, sums = tiles.largest(peaks), tiles.zero_row()
    for at in places:
        weights = tiles.exp2(tiles.load(own.scores, at) - peak)
        tiles.store(own.scores, at, 0, weights)
        sums = sums + weights
    own.totals[index] = tiles.total(sums)


@kernel
def _mix_all(count: int, past: _Past, own: Scratch) -> None:
    if count <= HEIGHTS[1]:
        _mix(tiles.low_zeros(), past, own)
    elif count <= HEIGHTS[2]:
        _mix(tiles.middle_zeros(), past, own)
    else:
        _mix(tiles.tall_zeros(), past, own)


@kernel
def _mix(zeros: tiles.Tile, past: _Past, own: Scratch) -> None:
    """Sums the weighted values. Lanes past the head's size are computed and ignored."""
    size = len(own.queries)
    for part in range(len(own.mixed)):
        tiles.store(own.mixed[part], 0, LANES, zeros)
    for page in range(past.first_page, len(past.pages)):
        values, scores = past.values[past.pages[page]], own.scores[page]
        soon = past.values[past.pages[min(page + 2, len(past.pages) - 1)]]
        for part in range(len(own.mixed)):
            mixed = tiles.load_rows(zeros, own.mixed[part], 0, LANES)
            for token in range(min(LANES, past.end - page * LANES)):
                tiles.prefetch(soon, (part * LANES + token) * LANES)
                value = tiles.load_float16(values, token * size + part * LANES)
                mixed = tiles.multiply_add(tiles.column(zeros, scores, token, LANES), value, mixed)
            tiles.store(own.mixed[part], 0, LANES, mixed)
