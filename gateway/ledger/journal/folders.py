"""Each gateway process has a journal folder of its own, and a lock on it while it lives.

The operating system lets go of a lock when its holder dies, however it dies. So a folder that
can be locked is one that needs recovering.
"""

import fcntl
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_PATTERN = "gw_*"


def new_folder_name() -> str:
    """It is also the gateway's id."""
    return f"gw_{int(time.time()):08x}{secrets.token_hex(4)}"


@contextmanager
def owning(folder: Path) -> Iterator[None]:
    """Create a journal folder, which is locked from the moment that it bears its name."""
    draft = folder.with_name(f".{folder.name}")
    draft.mkdir(parents=True)
    with if_abandoned(draft):
        draft.rename(folder)
        yield


@contextmanager
def if_abandoned(folder: Path) -> Iterator[bool]:
    """Whether the folder is there and nobody else has it. If so, it is locked for the block."""
    try:
        handle = os.open(folder, os.O_RDONLY)
    except FileNotFoundError:
        yield False
        return
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            locked = True
        except BlockingIOError:
            locked = False
        yield locked and folder.exists()
    finally:
        os.close(handle)


def journal_folders(place: Path) -> list[Path]:
    """`place` is a data folder, its `journal` folder, or one gateway's folder in that."""
    if place.resolve().match(_PATTERN):
        return [place.resolve()]
    place = place.absolute()
    return sorted([*place.glob(_PATTERN), *place.glob(f"journal/{_PATTERN}")])


def any_abandoned(place: Path) -> bool:
    return any(map(_is_abandoned, journal_folders(place)))


def any_running(place: Path) -> bool:
    return not all(map(_is_abandoned, journal_folders(place)))


def _is_abandoned(folder: Path) -> bool:
    with if_abandoned(folder) as abandoned:
        return abandoned
