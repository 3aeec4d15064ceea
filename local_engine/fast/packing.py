"""Rounds a checkpoint's weights to int8 in the kernels' layout, once, and keeps them on disk."""

import hashlib
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from local_engine.architecture import Architecture
from local_engine.cache_folder import cache_folder
from local_engine.checkpoint import CheckpointError, Tensor
from local_engine.fast.instructions import LANES
from local_engine.fast.records import GROUP, Array, Matrices, ModelWeights
from local_engine.tensors import Tensors

_LAYOUT = 1
"""The version of the packed format. Raise it with any change to what is written."""
_ROWS_AT_ONCE = 512
_EMBEDDING = "model.embed_tokens"
_PARTS = {
    "query_key_value": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "output": ("self_attn.o_proj",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}

Stack = Sequence[Sequence[str]]
"""For each layer, the names of the matrices whose outputs lie side by side."""


def padded(width: int) -> int:
    return -(-width // GROUP) * GROUP


def load_weights(tensors: Tensors, architecture: Architecture) -> tuple[Matrices, ModelWeights]:
    """Returns the embeddings, and the other weights."""
    layers = [f"model.layers.{index}" for index in range(architecture.layers)]
    stacks = {
        name: [[f"{layer}.{part}" for part in parts] for layer in layers]
        for name, parts in _PARTS.items()
    }
    stacks["unembedding"] = [[_EMBEDDING if architecture.tied_embeddings else "lm_head"]]
    if not architecture.tied_embeddings:
        stacks["embedding"] = [[_EMBEDDING]]
    matrices = _cached(tensors, stacks)
    embedding = matrices.pop("embedding", matrices["unembedding"])

    def read(names: Sequence[str]) -> Tensor:
        return np.array([tensors.read(f"{name}.weight") for name in names], np.float32)

    kinds = ("input_layernorm", "post_attention_layernorm")
    norms = read([*(f"{layer}.{kind}" for layer in layers for kind in kinds), "model.norm"])
    has_head_norms = f"{layers[0]}.self_attn.q_norm.weight" in tensors
    heads = [f"{layer}.self_attn.{kind}_norm" for layer in layers for kind in "qk"]
    head_norms = read(heads if has_head_norms else []).reshape(-1, 2, architecture.head_size)
    return embedding, ModelWeights(**matrices, norms=_widened(norms), head_norms=head_norms)


def unpack_rows(matrices: Matrices, rows: Array) -> Tensor:
    """Rows of the first matrix, as floats again."""
    panels, lanes = np.divmod(rows, LANES)
    values = matrices.values[0, panels, :, :, lanes].reshape(len(rows), -1, GROUP)
    scales = (matrices.scales[0, panels, :, lanes].astype(np.uint32) << 16).view(np.float32)
    return np.reshape(values * scales[..., None], (len(rows), -1))


def _cached(tensors: Tensors, stacks: dict[str, list[list[str]]]) -> dict[str, Matrices]:
    """Loads the packed weights, or packs them anew in place of the checkpoint's older ones."""
    files = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in tensors.files]
    model_folder = cache_folder() / "weights" / _digest(tensors.files[0].parent)
    folder = model_folder / _digest((_LAYOUT, files, stacks))
    try:
        with FileLock(model_folder.with_suffix(".lock")):
            with suppress(OSError, ValueError, EOFError):  # Not there, or damaged.
                return {name: _open(folder, name) for name in stacks}
            shutil.rmtree(model_folder, ignore_errors=True)
            (draft := model_folder / "draft").mkdir(parents=True)
            for name, stack in stacks.items():
                _write(draft, name, tensors, stack)
            draft.rename(folder)
            return {name: _open(folder, name) for name in stacks}
    except OSError as error:
        shutil.rmtree(model_folder, ignore_errors=True)
        raise CheckpointError(
            f"The packed weights cannot be written to {model_folder} ({error.strerror}). "
            "Free some space, or set TALLYGATE_CACHE_DIR to another folder."
        ) from error


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _open(folder: Path, name: str) -> Matrices:
    return Matrices(*(np.load(folder / f"{name}.{field}.npy") for field in Matrices._fields))


def _write(folder: Path, name: str, tensors: Tensors, stack: Stack) -> None:
    # The activation reads the gate and then `up`, each a whole number of groups wide.
    apart = name == "gate_up"
    arrays: list[Array] = []
    for layer, names in enumerate(stack):
        shapes = [tensors.shape(f"{each}.weight") for each in names]
        outputs = padded(sum(padded(rows) if apart else rows for rows, _ in shapes))
        if not arrays:
            size = len(stack), outputs // LANES, padded(shapes[0][1]) // GROUP
            arrays = [
                np.zeros((*size, GROUP // 2, LANES, 2), np.int8),
                np.zeros((*size, LANES), np.uint16),
                np.zeros((*size[:2], LANES), np.float32),
            ]
        values, scales, biases = (array[layer] for array in arrays)
        for rows, weights, bias in _pieces(tensors, names, apart):
            panels, lanes = np.divmod(rows, LANES)
            values[panels, :, :, lanes], scales[panels, :, lanes] = _rounded(weights)
            biases[panels, lanes] = bias
    for field, array in zip(Matrices._fields, arrays, strict=True):
        np.save(folder / f"{name}.{field}.npy", array)


def _pieces(
    tensors: Tensors, names: Sequence[str], apart: bool
) -> Iterator[tuple[Array, Tensor, Tensor | float]]:
    """Yields a few outputs at a time, to spare memory: their places, weights and biases."""
    first = 0
    for name in names:
        count = tensors.shape(f"{name}.weight")[0]
        for start in range(0, count, _ROWS_AT_ONCE):
            rows = range(start, min(start + _ROWS_AT_ONCE, count))
            bias = tensors.read(f"{name}.bias", rows) if f"{name}.bias" in tensors else 0.0
            yield first + np.array(rows), tensors.read(f"{name}.weight", rows), bias
        first += padded(count) if apart else count


def _rounded(weights: Tensor) -> tuple[Array, Array]:
    """Quantises to int8. Each scale is rounded up to a bfloat16 first, so it is stored exactly."""
    groups = _widened(weights).reshape(len(weights), -1, GROUP)
    exact = np.maximum(np.abs(groups).max(axis=-1), np.float32(1e-20)) / np.float32(127)
    bits = (exact.view(np.uint32) + 0xFFFF) >> 16
    values = np.rint(groups / (bits << 16).view(np.float32)[..., None]).astype(np.int8)
    return values.reshape(len(weights), -1, GROUP // 2, 2), bits.astype(np.uint16)


def _widened(rows: Tensor) -> Tensor:
    return np.pad(rows, [(0, 0), (0, padded(rows.shape[1]) - rows.shape[1])])
