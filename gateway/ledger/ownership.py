"""One gateway to a data folder."""

from collections.abc import Iterator
from contextlib import contextmanager

from filelock import FileLock, Timeout

from gateway.config.settings import Settings
from gateway.errors import OperatorError
from gateway.ledger.segments import list_segments

_WAIT_S = 1  # A command may be looking at the lock just now.


@contextmanager
def own_data_folder(settings: Settings) -> Iterator[None]:
    """The operating system lets go of the lock when its holder dies, however it dies."""
    lock = _lock(settings)
    try:
        lock.acquire(_WAIT_S)
    except Timeout:
        raise OperatorError(
            f"Another gateway is using {settings.data_dir}. Two would each allow the whole of "
            "every budget, and would share one journal. Stop the other one, or give this one its "
            "own TALLYGATE_DATA_DIR."
        ) from None
    try:
        yield
    finally:
        lock.release()


def has_stranded_rows(settings: Settings) -> bool:
    """Whether a gateway died here, and has not been started since."""
    if not any(segment.stat().st_size for segment in list_segments(settings.journal_dir)):
        return False
    try:
        with _lock(settings).acquire(0):
            return True
    except Timeout:
        return False


def _lock(settings: Settings) -> FileLock:
    return FileLock(settings.make_data_dir() / "gateway.lock", thread_local=False)
