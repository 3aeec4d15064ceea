"""Appends to the journal: the record of an attempt that exists before the attempt does."""

import asyncio
import errno
import logging
import os
from collections import deque
from pathlib import Path

from gateway.ledger.row import Row
from gateway.ledger.segments import Record, segment_path, to_line

log = logging.getLogger(__name__)

SEGMENT_BYTES = 8 * 2**20


class Journal:
    """A new segment repeats the attempts still open, so an old one can go once it is stored."""

    def __init__(self, folder: Path, segment_bytes: int = SEGMENT_BYTES) -> None:
        """`folder` must hold no segments: recover those first."""
        self._folder = folder
        self._segment_bytes = segment_bytes
        self._number = 0
        self._open: dict[str, bytes] = {}
        self._unwritten: dict[str, Row] = {}
        self._unsynced = False
        self._size = 0
        self.failing = False
        """The last write failed, and may have left half a line."""
        self.segments: deque[Path] = deque()
        """Oldest first. All but the last are complete, and whoever stores them removes them."""
        self._file = self._start_segment()
        self.segments.append(segment_path(folder, self._number))
        _sync_folder(folder)

    @property
    def all_settled(self) -> bool:
        return not self._open

    def open(self, if_interrupted: Row) -> None:
        """Raises OSError if the attempt cannot be recorded. It must then not be made."""
        line = to_line(Record("open", if_interrupted))
        self._append(line)
        self._open[if_interrupted.id] = line

    def settle(self, row: Row) -> None:
        """If the disk is full, an attempt's settlement waits in memory for room."""
        try:
            self._append(to_line(Record("settle", row)))
        except OSError:
            if row.id in self._open:
                self._unwritten[row.id] = row
        else:
            self._open.pop(row.id, None)
            self._unwritten.pop(row.id, None)

    async def sync(self) -> None:
        """Make what was written survive a power cut, and start a new segment when one is due."""
        for row in list(self._unwritten.values()):
            self.settle(row)
        if self.failing:
            self._append(b"\n" * 4096)  # Find out whether there is room again.
        if self._size >= self._segment_bytes:
            await self._rotate()
        elif self._unsynced:
            self._unsynced = False
            await asyncio.to_thread(os.fsync, self._file)

    def close(self) -> None:
        os.close(self._file)

    async def _rotate(self) -> None:
        old, self._file = self._file, self._start_segment()
        self._size = 0
        try:
            await asyncio.to_thread(_sync_all, self._folder, old, self._file)
        finally:
            os.close(old)
            self.segments.append(segment_path(self._folder, self._number))

    def _start_segment(self) -> int:
        path = segment_path(self._folder, self._number + 1)
        file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o600)
        try:
            _write(file, b"".join(self._open.values()))
        except OSError:
            os.close(file)
            path.unlink()
            raise
        self._number += 1
        return file

    def _append(self, line: bytes) -> None:
        try:
            _write(self._file, b"\n" + line if self.failing else line)
        except OSError as error:
            if not self.failing:
                log.error("Cannot write the journal (%s). Refusing calls.", error.strerror)
            self.failing = True
            raise
        if self.failing:
            log.info("The journal can be written again.")
        self.failing, self._unsynced = False, True
        self._size += len(line)


def _write(file: int, data: bytes) -> None:
    if os.write(file, data) < len(data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _sync_all(folder: Path, *files: int) -> None:
    for file in files:
        os.fsync(file)
    _sync_folder(folder)


def _sync_folder(folder: Path) -> None:
    handle = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)
