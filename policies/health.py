"""A deployment's circuit breaker, latency and load. The caller supplies the clock."""

import math
from dataclasses import dataclass, field

MAX_REST_S = 300
_SMOOTHING = 0.2


@dataclass(frozen=True)
class Breaker:
    failures: int = 5
    """Consecutive failures that open the circuit."""
    rest_s: float = 10


@dataclass
class Health:
    in_flight: int = 0
    latency_s: dict[bool, float] = field(default_factory=dict)
    """The smoothed time to first byte, keyed by whether the call is streamed."""
    _failures: int = 0
    _rest_s: float = 0
    _rests_until: float = -math.inf

    @property
    def is_open(self) -> bool:
        """Whether the circuit is open: from the failure that opens it to the next success."""
        return bool(self._rest_s)

    def admit(self, now: float) -> bool:
        """Whether a call may go. After a cooldown one trial goes, and a new cooldown begins."""
        if now < self._rests_until:
            return False
        if self._rest_s:
            self._rests_until = now + self._rest_s
        return True

    def succeeded(self, streamed: bool, latency_s: float) -> bool:
        """Records a success, and returns whether that closes the circuit."""
        rested, usual = bool(self._rest_s), self.latency_s.get(streamed, latency_s)
        self.latency_s[streamed] = usual + _SMOOTHING * (latency_s - usual)
        self._failures, self._rest_s, self._rests_until = 0, 0, -math.inf
        return rested

    def failed(self, began: float, now: float, breaker: Breaker, asked_s: float = 0) -> bool:
        """Records a failure, and returns whether it opens the circuit. `asked_s`: `retry-after`."""
        self._failures += 1
        opens = not self._rest_s and self._failures >= breaker.failures
        if opens:
            self._rest_s = breaker.rest_s
        elif self._rest_s and math.isclose(self._rests_until, began + self._rest_s, abs_tol=1e-9):
            self._rest_s = min(2 * self._rest_s, max(MAX_REST_S, breaker.rest_s))
        elif not asked_s:
            return False
        self._rests_until = max(
            self._rests_until, now + max(self._rest_s, min(asked_s, MAX_REST_S))
        )
        return opens


def backoff_s(retry: int, base_s: float, asked_s: float, chance: float) -> float:
    """Exponential backoff on top of `asked_s`. `retry` counts from 0; `chance` is from 0 to 1."""
    return asked_s + base_s * 2.0**retry * (0.5 + chance / 2)
