"""Shares the model among answers. It handles ids and queues, never tensors."""

import threading
from collections.abc import Iterator
from itertools import islice

from local_engine.protocol import MAX_ACTIVE, MAX_WAITING, Failed, Finished, Progress

Steps = Iterator[Progress | None]


class Scheduler:
    """One thread adds and cancels jobs while another runs them."""

    def __init__(self) -> None:
        self._jobs: dict[int, Steps] = {}  # In order of arrival; the first few are active.
        self._changed = threading.Condition()

    @property
    def full(self) -> bool:
        return len(self._jobs) >= MAX_ACTIVE + MAX_WAITING

    def add(self, job_id: int, steps: Steps) -> None:
        with self._changed:
            self._jobs[job_id] = steps
            self._changed.notify()

    def remove(self, job_id: int) -> None:
        with self._changed:
            self._jobs.pop(job_id, None)

    def run_round(self) -> Iterator[Progress]:
        """Wait for work, then give each active job one step."""
        with self._changed:
            self._changed.wait_for(lambda: self._jobs)
            active = list(islice(self._jobs.items(), MAX_ACTIVE))
        for job_id, steps in active:
            if job_id not in self._jobs:
                continue
            try:
                news = next(steps)
            except Exception as error:  # One answer's fault, such as MemoryError, spares the rest.
                news = Failed(job_id, "fault", type(error).__name__)
            if isinstance(news, Finished | Failed):
                self.remove(job_id)
            if news is not None:
                yield news
