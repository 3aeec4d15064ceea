"""Threads that work through a step's stages together, without the GIL.

A step has hundreds of stages of a few microseconds, too short to put a thread to sleep between.
Numba's `prange` does that wherever OpenMP is missing, as on macOS and in slim images. It also
waits for every thread. Here a stage ends when its tasks are done, whoever did them, so a thread
that has lost its core to the gateway holds up nothing but the one task that it has begun.
"""

import threading
from collections.abc import Callable
from queue import SimpleQueue

import numpy as np
from numba.core import types

from local_engine.fast.instructions import I32, I64, Builder, FlatArray, IrValue, call, instruction
from local_engine.fast.records import Array
from local_engine.fast.target import kernel

_LINE = 16
"""Each counter has a cache line to itself."""
_SPINS = 2_000

ThreadJob = Callable[[int, Array], None]
_Inbox = SimpleQueue[tuple[ThreadJob, Array] | None]


class ThreadPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._inboxes = [_Inbox() for _ in range(1, size)]
        for member, inbox in enumerate(self._inboxes, 1):
            threading.Thread(target=_worker, args=[member, inbox], daemon=True).start()

    def run(self, work: ThreadJob, stages: int) -> None:
        """Each member calls `work` with its number, and the board on which tasks are claimed."""
        board = np.zeros((stages, self.size + 1, _LINE), np.int64)
        for inbox in self._inboxes:
            inbox.put((work, board))
        work(0, board)

    def __del__(self) -> None:
        for inbox in self._inboxes:
            inbox.put(None)


def _worker(member: int, inbox: _Inbox) -> None:
    while order := inbox.get():
        order[0](member, order[1])
        del order


@instruction(types.int64)
def _add(b: Builder, counter: FlatArray, amount: IrValue) -> IrValue:
    return b.atomic_rmw("add", counter.start, amount, "acq_rel")


@instruction(types.int64)
def _read(b: Builder, counter: FlatArray) -> IrValue:
    return b.load_atomic(counter.pointer(I64(0), I64), "acquire", 8)


@instruction(types.none)
def _yield_core(b: Builder) -> None:
    call(b, "sched_yield", I32)


@kernel
def claim(stage: Array, member: int, tasks: int) -> int:
    """Claims a task, or returns -1. A thread takes its own share first, then steals work."""
    members = len(stage) - 1
    for step in range(members):
        owner = (member + step) % members
        start, end = tasks * owner // members, tasks * (owner + 1) // members
        if start + _read(stage[owner]) < end:
            task: int = start + _add(stage[owner], 1)
            if task < end:
                return task
    return -1


@kernel
def finish(stage: Array, done: int, tasks: int) -> None:
    """Reports `done` finished tasks, and waits for the rest of the stage."""
    if done:
        _add(stage[-1], done)
    spins = 0
    while _read(stage[-1]) < tasks:
        spins += 1
        if spins > _SPINS:
            _yield_core()
