"""The arrays that kernels work on. Every width is padded with zeros to a whole number of groups."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

Array = NDArray[Any]

GROUP = 64
"""Inputs that share a weight's scale. 64 products of an int8 and an int16 fit an int32."""


class Matrices(NamedTuple):
    """One matrix for each layer, cut into panels of 16 outputs."""

    values: Array
    """int8: layer, panel, group, pair of inputs, output, input of the pair."""
    scales: Array
    """bfloat16: layer, panel, group, output."""
    biases: Array
    """float32: layer, panel, output."""


class ModelWeights(NamedTuple):
    query_key_value: Matrices
    output: Matrices
    gate_up: Matrices
    down: Matrices
    unembedding: Matrices
    norms: Array
    """Before each layer's attention, before its MLP, and so on, and at the end."""
    head_norms: Array
    """Layer, query or key, dimension. It has no layers if the model has no such norms."""


class ModelShape(NamedTuple):
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    sliding_window: int
    norm_epsilon: float


class Quantised(NamedTuple):
    """The input of a matrix product."""

    values: Array
    """int16: group, row, input."""
    scales: Array
    """One for each row."""


class Workspace(NamedTuple):
    """Room for a step's rows, and for a tile that reaches past the last of them."""

    stream: Array
    """The residual stream."""
    quantised: Quantised
    update: Array
    """What attention or the MLP adds to the stream."""
    heads: Array
    """A row's queries, keys and values."""
    attended: Array
    gate_up: Array
    logits: Array


class Scratch(NamedTuple):
    """One thread's scratch space."""

    row: Array
    queries: Array
    """Dimension, row of the tile."""
    scores: Array
    """Page, row of the tile, token of the page."""
    mixed: Array
    """Sixteen dimensions, row of the tile, dimension."""
    totals: Array


class StepBatch(NamedTuple):
    """One step's tokens, a row for each."""

    positions: Array
    tables: Array
    """For each row, where its sequence's pages start in `pages`."""
    pages: Array
    cos: Array
    sin: Array
    query_tiles: Array
    """The first and the count of the queries that attend together, for any one KV head."""
    wanted: Array
    """The rows to give logits for."""
