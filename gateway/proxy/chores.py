"""Background work that repeats, survives its own failures, and says when it is failing."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Self

from gateway.errors import OperatorError

log = logging.getLogger(__name__)

_FINISH_WITHIN_S = 3


class Chore:
    """Runs for as long as its `async with` block does."""

    def __init__(self, doing: str, work: Callable[[], Awaitable[None]], every_s: float) -> None:
        self.failing = False
        self._doing = doing
        self._work = work
        self._every_s = every_s
        self._stop = asyncio.Event()

    async def __aenter__(self) -> Self:
        self._task = asyncio.create_task(self._repeat())
        return self

    async def __aexit__(self, *_: object) -> None:
        """The work gets one more turn, which is cancelled only if it hangs."""
        self._stop.set()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._task, _FINISH_WITHIN_S)

    async def _repeat(self) -> None:
        last = False
        while not last:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stop.wait(), self._every_s)
            last = self._stop.is_set()
            await self._once()

    async def _once(self) -> None:
        try:
            await self._work()
        except Exception as error:
            if not self.failing:
                foreseen = isinstance(error, OperatorError | OSError)
                log.error("%s fails. %s", self._doing, error, exc_info=not foreseen)
            self.failing = True
        else:
            if self.failing:
                log.info("%s works again.", self._doing)
            self.failing = False
