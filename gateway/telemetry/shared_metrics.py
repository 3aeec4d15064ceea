"""Shares metric samples between workers, since a scrape reaches only one of them.

Each has a nameless file, which the supervisor holds open. Its samples carry its number, so a worker
that is replaced looks to Prometheus like any process that restarts.
"""

import fcntl
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile

import msgspec

from gateway.telemetry.metrics import Sample

_decode = msgspec.msgpack.Decoder(list[Sample]).decode


class SharedMetrics:
    def __init__(self, files: Sequence[int], worker: int) -> None:
        self._worker = worker
        self._files = files

    @staticmethod
    @contextmanager
    def files(folder: Path, workers: int) -> Iterator[list[int]]:
        with ExitStack() as stack:
            yield [stack.enter_context(TemporaryFile(dir=folder)).fileno() for _ in range(workers)]

    def post(self, samples: list[Sample]) -> None:
        content = msgspec.msgpack.encode(samples)
        with _locked(self._files[self._worker], fcntl.LOCK_EX) as file:
            os.pwrite(file, content, 0)
            os.ftruncate(file, len(content))

    def read(self) -> Iterator[Sample]:
        for worker, each in enumerate(self._files):
            with _locked(each, fcntl.LOCK_SH) as file:
                content = os.pread(file, os.fstat(file).st_size, 0)
            with suppress(msgspec.DecodeError):  # The worker has not posted, or died midway.
                for sample in _decode(content):
                    sample.labels["worker"] = str(worker)
                    yield sample


@contextmanager
def _locked(file: int, how: int) -> Iterator[int]:
    fcntl.lockf(file, how)
    try:
        yield file
    finally:
        fcntl.lockf(file, fcntl.LOCK_UN)
