"""Reads tensors from safetensors files, a part at a time and as float32.

The safetensors library gives NumPy no BF16 tensor, short of holding the whole file in memory.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from local_engine.checkpoint import CheckpointError, Tensor

_STORED_AS = {n: np.dtype(k) for n, k in {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}.items()}
_MAX_HEADER_BYTES = 100 * 2**20

_Count = Annotated[int, msgspec.Meta(ge=0)]


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[_Count, ...]
    data_offsets: tuple[_Count, _Count]


class _Place(NamedTuple):
    file: Path
    start: int
    entry: _Entry


class Tensors:
    def __init__(self, files: Sequence[Path]) -> None:
        self.files = files
        self._places = {name: place for file in files for name, place in _index(file).items()}

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def shape(self, name: str) -> tuple[int, ...]:
        return self._place(name).entry.shape

    def read(self, name: str, rows: range | None = None) -> Tensor:
        file, start, entry = self._place(name)
        if (kind := _STORED_AS.get(entry.dtype)) is None:
            raise CheckpointError(
                f"Tensor {name} is stored as {entry.dtype}. Use a checkpoint in BF16, F16 or F32."
            )
        rows, width = rows or range(entry.shape[0]), math.prod(entry.shape[1:])
        start += rows.start * width * kind.itemsize
        stored = np.fromfile(file, kind, len(rows) * width, offset=start)
        if entry.dtype == "BF16":  # The upper half of a float32.
            stored = (stored.astype(np.uint32) << 16).view(np.float32)
        return stored.astype(np.float32, copy=False).reshape(len(rows), *entry.shape[1:])

    def _place(self, name: str) -> _Place:
        if name not in self._places:
            raise CheckpointError(
                f"The checkpoint lacks the tensor {name!r}. Use a whole causal language model."
            )
        return self._places[name]


def _index(file: Path) -> dict[str, _Place]:
    try:
        with file.open("rb") as content:
            length = min(int.from_bytes(content.read(8), "little"), _MAX_HEADER_BYTES)
            header = msgspec.json.decode(content.read(length), type=dict[str, msgspec.Raw])
        header.pop("__metadata__", None)
        places, size = {}, file.stat().st_size
        for name, raw in header.items():
            entry = msgspec.json.decode(raw, type=_Entry)
            start, end = (8 + length + offset for offset in entry.data_offsets)
            kind = _STORED_AS.get(entry.dtype)
            if end > size or (kind and end - start != math.prod(entry.shape) * kind.itemsize):
                raise ValueError(f"{name} is cut short")
            places[name] = _Place(file, start, entry)
        return places
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise CheckpointError(
            f"{file} is missing or damaged ({error}). The decoder reads safetensors weights."
        ) from error
