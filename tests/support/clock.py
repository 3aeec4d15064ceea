"""A clock that a test moves, for a gateway in the test's own process."""

import asyncio
import time
from contextlib import contextmanager
from datetime import UTC, datetime

import time_machine


class Clock:
    """It runs as usual, and can also jump. That moves the date, and every timer and deadline."""

    def __init__(self):
        self._ahead_s = 0

    @contextmanager
    def installed(self, monkeypatch):
        real = time.monotonic
        monkeypatch.setattr(time, "monotonic", lambda: real() + self._ahead_s)
        with time_machine.travel(datetime.now(UTC)) as self._calendar:
            yield self

    async def advance(self, seconds):
        """Returns once the timers that fell due have fired."""
        self._ahead_s += seconds
        self._calendar.shift(seconds)
        fired = asyncio.Event()
        asyncio.get_running_loop().call_later(0, fired.set)
        await fired.wait()
