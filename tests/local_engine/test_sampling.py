from collections import Counter

import numpy as np
import pytest

from local_engine.protocol import Sampling
from local_engine.sampling import Sampler, top_logprobs

LOGITS = np.log(np.array([0.15, 0.5, 0.05, 0.3], np.float32))


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [0.15, 0.5, 0.05, 0.3]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 0.5}, [0.0225, 0.25, 0.0025, 0.09]),
        ({"top_k": 2}, [0, 0.5, 0, 0.3]),
        ({"top_p": 0.85}, [0.15, 0.5, 0, 0.3]),
        ({"top_p": 0}, [0, 1, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),
        ({"logit_bias": {1: -100, 2: np.log(4)}}, [0.15, 0, 0.2, 0.3]),
        ({"min_p": 1}, [0, 1, 0, 0]),
        ({"min_p": 0.5}, [0, 0.5, 0, 0.3]),
    ],
)
def test_tokens_are_drawn_with_the_right_probabilities(settings, weights):
    sampler = Sampler(Sampling(seed=-1, **settings), [])
    drawn = Counter(sampler.pick(LOGITS) for _ in range(3000))
    assert set(drawn) == set(np.flatnonzero(weights))
    shares = [drawn[token] / 3000 for token in range(4)]
    assert shares == pytest.approx(np.divide(weights, sum(weights)), abs=0.03)


@pytest.mark.parametrize(
    ("settings", "picks"),
    [
        ({"presence_penalty": 1.5}, [0, 1, 0, 0, 0]),
        ({"frequency_penalty": 0.7}, [0, 0, 1, 0, 1]),
        ({"repetition_penalty": 2.0}, [1, 0, 0, 0, 0]),
    ],
)
def test_penalties_steer_away_from_repeats(settings, picks):
    sampler = Sampler(Sampling(temperature=0, **settings), prompt=[0])
    assert [sampler.pick(np.array([3, 2, -1], np.float32)) for _ in picks] == picks


def test_no_bias_or_temperature_picks_what_a_grammar_forbids():
    sampler = Sampler(Sampling(temperature=2, logit_bias={1: 100, 0: -100, 2: -100}), [])
    allowed = np.array([True, False, True, False])
    assert {sampler.pick(LOGITS, allowed) for _ in range(200)} == {0, 2}


def test_log_probabilities_are_of_the_token_and_then_of_the_likeliest():
    tokens, logprobs = zip(*top_logprobs(LOGITS + 7, 2, top=2), strict=True)
    assert tokens == (2, 1, 3)
    assert np.exp(logprobs) == pytest.approx([0.05, 0.5, 0.3], rel=1e-5)
