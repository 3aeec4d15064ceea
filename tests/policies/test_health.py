"""The breaker, the backoff and the strategies, on a clock and dice that the test holds."""

from collections import Counter
from random import Random

from policies.choice import Candidate, order
from policies.health import MAX_COOLDOWN_S, Breaker, Health, backoff_s

BREAKER = Breaker(failures=3, cooldown_s=10)


def test_a_breaker_opens_lets_one_trial_through_and_closes():
    health = Health()
    assert [health.failed(0, 0, BREAKER) for _ in range(3)] == [False, False, True]
    for _ in range(50):  # Calls that were already under way do not lengthen the cooldown.
        health.failed(-1, 5, BREAKER)
    assert [health.admit(now) for now in (9, 10, 10, 11)] == [False, True, False, False]
    health.failed(10, 12, BREAKER)
    assert [health.admit(now) for now in (31, 32)] == [False, True]
    assert health.succeeded(False, 0.1)
    assert health.admit(33) and health.admit(33) and not health.failed(33, 33, BREAKER)


def test_a_cooldown_never_grows_past_its_limit():
    health, now = Health(), 0
    for _ in range(30):
        assert health.admit(now)
        health.failed(now, now, BREAKER, asked_s=10**6)
        now += MAX_COOLDOWN_S


def test_a_backoff_doubles_with_jitter_and_adds_to_retry_after():
    assert [backoff_s(retry, 1, 0, chance) for retry in (0, 2) for chance in (0, 1)] == [
        0.5,
        1,
        2,
        4,
    ]
    assert backoff_s(0, 1, 7, 0) == 7.5


def test_each_strategy_has_its_first_choice():
    candidates = [Candidate(6, None, 0.9, 12), Candidate(1, 5, 0.5, 3), Candidate(1, 9, 0.1, 1)]
    chance = Random(1)

    def firsts(strategy):
        return Counter(order(candidates, strategy, chance)[0] for _ in range(1000))

    assert 700 < firsts("weight")[0] < 800
    assert (firsts("cost"), firsts("least_busy")) == ({1: 1000}, {2: 1000})
    assert 930 < firsts("latency")[2] < 980
