"""Finds a checkpoint in Hugging Face format and reads its files."""

from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np
import safetensors
from huggingface_hub import snapshot_download
from numpy.typing import NDArray

Tensor = NDArray[np.float32]
_T = TypeVar("_T")

_DESCRIPTIONS = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "model.safetensors.index.json",
]
_WEIGHTS = ["model*.safetensors"]


class CheckpointError(Exception):
    """A checkpoint cannot be used. The message says why, and what to do."""


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class Checkpoint:
    """A folder, or a Hugging Face repository. Weights download last, once the rest is accepted."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._is_folder = Path(source).is_absolute() or Path(source).is_dir()
        self.folder = self._fetch(_DESCRIPTIONS, proof="config.json")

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
        folder = self._fetch(_WEIGHTS, proof=files[-1])
        if not all((folder / file).is_file() for file in files):
            folder = self._fetch(_WEIGHTS, proof=None)
        return {
            name: tensor for file in files for name, tensor in _read_tensors(folder / file).items()
        }

    def _fetch(self, patterns: list[str], proof: str | None) -> Path:
        """The folder with these files. The hub is not asked when the cache holds `proof`."""
        if self._is_folder:
            return Path(self.source)
        if proof and (cached := self._cached(patterns)) and (cached / proof).is_file():
            return cached
        try:
            return Path(snapshot_download(self.source, allow_patterns=patterns))
        except Exception as error:  # The hub's client raises many unrelated types.
            cause = str(error).strip().partition("\n")[0]
            raise CheckpointError(
                f"{self.source} could not be downloaded from Hugging Face ({cause}). Check the id "
                "and the network, set HF_TOKEN for a gated model, or name a local folder."
            ) from error

    def _cached(self, patterns: list[str]) -> Path | None:
        try:
            return Path(
                snapshot_download(self.source, allow_patterns=patterns, local_files_only=True)
            )
        except (OSError, ValueError):
            return None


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
