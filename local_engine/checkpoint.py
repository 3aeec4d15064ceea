"""Finds a checkpoint in Hugging Face format and reads its files."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
import safetensors
from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars
from numpy.typing import NDArray
from tqdm import tqdm

Tensor = NDArray[np.float32]
_T = TypeVar("_T")

_ESSENTIAL = ["config.json", "tokenizer.json", "tokenizer_config.json"]
_DESCRIPTIONS = [
    *_ESSENTIAL,
    "generation_config.json",
    "chat_template.jinja",
    "model.safetensors.index.json",
]


class CheckpointError(Exception):
    """A checkpoint cannot be used. The message says why, and what to do."""


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class Checkpoint:
    """A folder, or a Hugging Face repository. Weights download last, once the rest is accepted."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._is_folder = Path(source).is_absolute() or Path(source).is_dir()
        self.folder = Path(source) if self._is_folder else self._fetch_descriptions()

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def read_text(self, name: str) -> str:
        try:
            return (self.folder / name).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise CheckpointError(
                f"{self.source} has no readable {name}. "
                "Name a Hugging Face id, or a folder that holds a whole checkpoint."
            ) from error

    def read_json(self, name: str, shape: type[_T]) -> _T:
        try:
            return msgspec.json.decode(self.read_text(name), type=shape)
        except msgspec.DecodeError as error:
            raise CheckpointError(f"{name} of {self.source} is not usable: {error}.") from error

    def read_weights(self) -> dict[str, Tensor]:
        """Every tensor, as float32."""
        files = ["model.safetensors"]
        if self.has("model.safetensors.index.json"):
            index = self.read_json("model.safetensors.index.json", _Index)
            files = sorted(set(index.weight_map.values()))
        paths = [self._fetch_weights(file) for file in files]
        return {name: tensor for path in paths for name, tensor in _read_tensors(path).items()}

    def _fetch_descriptions(self) -> Path:
        """The hub is not asked when the cache has them."""
        with suppress(OSError, ValueError):
            cached = snapshot_download(
                self.source, allow_patterns=_DESCRIPTIONS, local_files_only=True
            )
            if all(Path(cached, name).is_file() for name in _ESSENTIAL):
                return Path(cached)
        with self._downloading(), disable_progress_bars():
            return Path(snapshot_download(self.source, allow_patterns=_DESCRIPTIONS))

    def _fetch_weights(self, file: str) -> Path:
        if self._is_folder or self.has(file):
            return self.folder / file
        with self._downloading():
            return Path(hf_hub_download(self.source, file, tqdm_class=_Progress))

    @contextmanager
    def _downloading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The hub's client raises many unrelated types.
            cause = str(error).strip().partition("\n")[0]
            raise CheckpointError(
                f"{self.source} could not be downloaded from Hugging Face ({cause}). Check the id "
                "and the network, set HF_TOKEN for a gated model, or name a local folder."
            ) from error


class _Progress(tqdm):  # type: ignore[misc]
    """The hub's own bar shows nothing unless it is on a terminal. This one also suits a log."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options | ({} if sys.stderr.isatty() else {"mininterval": 5}))


def _read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        stored = safetensors.deserialize(path.read_bytes())  # type: ignore[no-untyped-call]
    except (OSError, safetensors.SafetensorError) as error:
        raise CheckpointError(
            f"{path} is missing or damaged ({error}). The decoder reads safetensors weights."
        ) from error
    tensors = {}
    while stored:  # Popping frees each stored copy as soon as it is widened.
        name, info = stored.pop()
        tensors[name] = _widen(name, info["dtype"], info["data"]).reshape(info["shape"])
    return tensors


def _widen(name: str, dtype: str, data: bytes) -> Tensor:
    match dtype:
        case "BF16":  # The upper half of a float32. NumPy has no such type.
            return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
        case "F16":
            return np.frombuffer(data, "<f2").astype(np.float32)
        case "F32":
            return np.frombuffer(data, "<f4").astype(np.float32)
    raise CheckpointError(
        f"Tensor {name} is stored as {dtype}. Use a checkpoint in BF16, F16 or F32."
    )
