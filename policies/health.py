"""A deployment's circuit breaker, latency and load. The caller supplies the clock."""

import math
from dataclasses import dataclass, field

MAX_COOLDOWN_S = 300
_SMOOTHING = 0.2


@dataclass(frozen=True)
class Breaker:
    failures: int = 5
    """Consecutive failures that open the circuit."""
    cooldown_s: float = 10


@dataclass
class Health:
    in_flight: int = 0
    latency_s: dict[bool, float] = field(default_factory=dict)
    """The smoothed time to first byte, keyed by whether the call is streamed."""
    _failures: int = 0
    _cooldown_s: float = 0
    _retry_at: float = -math.inf

    @property
    def is_open(self) -> bool:
        """Whether the circuit is open: from the failure that opens it to the next success."""
        return bool(self._cooldown_s)

    def admit(self, now: float) -> bool:
        """Whether a call may go. After a cooldown one trial goes, and a new cooldown begins."""
        if now < self._retry_at:
            return False
        if self._cooldown_s:
            self._retry_at = now + self._cooldown_s
        return True

    def succeeded(self, streamed: bool, latency_s: float) -> bool:
        """Records a success, and returns whether that closes the circuit."""
        was_open, usual = self.is_open, self.latency_s.get(streamed, latency_s)
        self.latency_s[streamed] = usual + _SMOOTHING * (latency_s - usual)
        self._failures, self._cooldown_s, self._retry_at = 0, 0, -math.inf
        return was_open

    def failed(self, began: float, now: float, breaker: Breaker, asked_s: float = 0) -> bool:
        """Returns whether this failure opens the circuit. `asked_s` is its `retry-after`."""
        self._failures += 1
        was_the_trial = math.isclose(self._retry_at, began + self._cooldown_s, abs_tol=1e-9)
        opens = not self.is_open and self._failures >= breaker.failures
        if opens:
            self._cooldown_s = breaker.cooldown_s
        elif self.is_open and was_the_trial:
            longest_s = max(MAX_COOLDOWN_S, breaker.cooldown_s)
            self._cooldown_s = min(2 * self._cooldown_s, longest_s)
        elif not asked_s:
            return False
        wait_s = max(self._cooldown_s, min(asked_s, MAX_COOLDOWN_S))
        self._retry_at = max(self._retry_at, now + wait_s)
        return opens


def backoff_s(retry: int, base_s: float, asked_s: float, chance: float) -> float:
    """Exponential backoff on top of `asked_s`. `retry` counts from 0; `chance` is from 0 to 1."""
    return asked_s + base_s * 2.0**retry * (0.5 + chance / 2)
