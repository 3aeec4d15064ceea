"""Finds a checkpoint in Hugging Face format and reads its files."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import EntryNotFoundError
from huggingface_hub.utils.tqdm import disable_progress_bars
from numpy.typing import NDArray
from tqdm import tqdm

Tensor = NDArray[np.float32]
_T = TypeVar("_T")

_ESSENTIAL = ["config.json", "tokenizer.json", "tokenizer_config.json"]
_OPTIONAL = ["generation_config.json", "chat_template.jinja", "model.safetensors.index.json"]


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

    def weight_files(self) -> list[Path]:
        files = ["model.safetensors"]
        if self.has("model.safetensors.index.json"):
            index = self.read_json("model.safetensors.index.json", _Index)
            files = sorted(set(index.weight_map.values()))
        return [self._fetch_weights(file).absolute() for file in files]

    def _fetch_descriptions(self) -> Path:
        """Fetches the config and tokenizer files, unless the local cache has them."""
        with suppress(OSError, ValueError):
            cached = snapshot_download(
                self.source, allow_patterns=[*_OPTIONAL, *_ESSENTIAL], local_files_only=True
            )
            if all(Path(cached, name).is_file() for name in _ESSENTIAL):
                return Path(cached)
        # By name, since a mirror may not list a repository. Those that mark it as cached go last.
        with self._downloading(), disable_progress_bars():
            folder = Path(hf_hub_download(self.source, _ESSENTIAL[0])).parent
            for name in (*_OPTIONAL, *_ESSENTIAL[1:]):
                self._fetch_if_there(name)
        return folder

    def _fetch_if_there(self, name: str) -> None:
        try:
            hf_hub_download(self.source, name)
        except EntryNotFoundError as error:  # Also raised, with its cause, when the hub is down.
            reply = getattr(error, "response", getattr(error.__cause__, "response", None))
            if reply is None or reply.status_code != 404:
                raise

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
    """A progress bar that also suits a log. The hub's own shows only on a terminal."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options | ({} if sys.stderr.isatty() else {"mininterval": 5}))
