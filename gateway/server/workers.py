"""Runs several gateway processes on one socket, and replaces any that dies."""

import asyncio
import logging
import os
import signal
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import Sequence
from contextlib import suppress

from gateway.errors import OperatorError
from gateway.server.listener import Listener

log = logging.getLogger(__name__)

MAX_RESTART_DELAY_S = 10


class Workers:
    """A worker says that it is ready by writing to a pipe, and stops when its input closes."""

    def __init__(
        self, listener: Listener, arguments: Sequence[str], shared_metrics: Sequence[int]
    ) -> None:
        """`shared_metrics` has an open file for each worker."""
        self._shared_metrics = shared_metrics
        self._listener = listener
        self._socket = listener.open()
        self._arguments = arguments
        self._processes: set[Process] = set()
        self._stop = asyncio.Event()

    async def run(self) -> None:
        count = len(self._shared_metrics)
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._pass_on_stop)
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._pass_on, signal.SIGHUP)
        # The first starts alone, so that a mistake in the settings is reported once.
        if (first := await self._start(0)) is None:
            if self._stop.is_set():
                return
            raise OperatorError("The first worker did not start. Its reason is above.")
        others = await asyncio.gather(*map(self._start, range(1, count)))
        log.info("Listening on %s with %d workers", self._listener.url, count)
        await asyncio.gather(*map(self._keep_one_running, range(count), [first, *others]))

    async def _keep_one_running(self, number: int, process: Process | None) -> None:
        delay_s = 0.0
        while True:
            if process:
                status, delay_s = await process.wait(), 0
                self._processes.discard(process)
                if not self._stop.is_set():
                    log.error("Worker %d ended with status %d. Replacing it.", process.pid, status)
            else:
                delay_s = min(2 * delay_s or 0.5, MAX_RESTART_DELAY_S)
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._stop.wait(), delay_s)
            if self._stop.is_set():
                return
            process = await self._start(number)

    async def _start(self, number: int) -> Process | None:
        """Starts a worker. Returns None if it ended before it was ready."""
        if self._stop.is_set():
            return None
        ready, says_ready = os.pipe()
        fds = self._socket.fileno(), says_ready, *self._shared_metrics
        try:
            # In a session of its own, Ctrl-C reaches it once, from here.
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "gateway", "serve", *self._arguments),
                *("--as-worker", ",".join(map(str, (number, *fds)))),
                stdin=PIPE,
                pass_fds=fds,
                start_new_session=True,
            )
        finally:
            os.close(says_ready)
        self._processes.add(process)
        if self._stop.is_set():
            process.terminate()
        with open(ready, "rb", buffering=0) as pipe:  # noqa: ASYNC230
            if await asyncio.to_thread(pipe.read, 1):
                return process
        await process.wait()
        self._processes.discard(process)
        return None

    def _pass_on_stop(self) -> None:
        self._stop.set()
        self._socket.close()
        self._pass_on(signal.SIGTERM)

    def _pass_on(self, number: int) -> None:
        for process in self._processes:
            with suppress(ProcessLookupError):
                process.send_signal(number)
