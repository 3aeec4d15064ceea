"""Picks each next token from the model's logits."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from local_engine.checkpoint import Tensor
from local_engine.protocol import Sampling

_GREEDY_BELOW = 1e-5


class Sampler:
    """One answer's sampler: penalties, then temperature, top_k, top_p and min_p."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int]) -> None:
        self._sampling = sampling
        self._random = np.random.default_rng(
            None if sampling.seed is None else sampling.seed % 2**64
        )
        self._seen = set(prompt)
        self._written: Counter[int] = Counter()

    def pick(self, logits: Tensor) -> int:
        scores = self._penalised(logits)
        greedy = self._sampling.temperature < _GREEDY_BELOW
        token = int(scores.argmax()) if greedy else self._draw(scores)
        self._seen.add(token)
        self._written[token] += 1
        return token

    def _penalised(self, logits: Tensor) -> np.ndarray:
        """The repetition penalty counts the prompt too; the other two count only the answer."""
        sampling, scores = self._sampling, logits.astype(np.float64)
        if (penalty := sampling.repetition_penalty) != 1.0:
            seen = np.fromiter(self._seen, np.intp)
            scores[seen] *= np.where(scores[seen] > 0, 1 / penalty, penalty)
        written = np.fromiter(self._written, np.intp)
        times = np.fromiter(self._written.values(), np.float64)
        scores[written] -= sampling.presence_penalty + sampling.frequency_penalty * times
        return scores

    def _draw(self, scores: np.ndarray) -> int:
        sampling = self._sampling
        odds = np.exp((scores - scores.max()) / sampling.temperature)  # The likeliest has 1.
        tokens = np.arange(len(odds))
        if 0 < sampling.top_k < len(odds):
            tokens = np.argpartition(-odds, sampling.top_k - 1)[: sampling.top_k]
        if sampling.top_p < 1.0:
            tokens = tokens[np.argsort(-odds[tokens])]
            running = np.cumsum(odds[tokens])
            tokens = tokens[: np.searchsorted(running, sampling.top_p * running[-1]) + 1]
        tokens = tokens[odds[tokens] >= sampling.min_p]
        return int(self._random.choice(tokens, p=odds[tokens] / odds[tokens].sum()))
