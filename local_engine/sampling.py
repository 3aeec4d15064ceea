"""Picks each next token from the model's logits."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from local_engine.checkpoint import Tensor
from local_engine.protocol import Sampling

_GREEDY_BELOW = 1e-5
_NEGLIGIBLE = 30
"""A token that is e**30 times less likely than the likeliest is never drawn."""


class Sampler:
    """One answer's sampler: penalties, bias and grammar, then temperature, top_k, top_p, min_p."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int], answer: int = 0) -> None:
        self._sampling = sampling
        seed = None if sampling.seed is None else [sampling.seed % 2**64, answer]
        self._random = np.random.default_rng(seed)
        self._seen = set(prompt) if sampling.repetition_penalty != 1.0 else set()
        self._written: Counter[int] = Counter()
        self._biased = np.fromiter(sampling.logit_bias, np.intp)
        self._biases = np.fromiter(sampling.logit_bias.values(), np.float32)

    def pick(self, logits: Tensor, allowed: NDArray[np.bool_] | None = None) -> int:
        scores = self._penalised(logits)
        scores[self._biased] += self._biases
        if allowed is not None:
            scores[~allowed[: len(scores)]] = -np.inf
        greedy = self._sampling.temperature < _GREEDY_BELOW
        token = int(scores.argmax()) if greedy else self._draw(scores)
        self._seen.add(token)
        self._written[token] += 1
        return token

    def _penalised(self, logits: Tensor) -> Tensor:
        """Applies the penalties. Only the repetition penalty counts the prompt too."""
        sampling, scores = self._sampling, logits.copy()
        if (penalty := sampling.repetition_penalty) != 1.0:
            seen = np.fromiter(self._seen, np.intp)
            seen = seen[seen < len(scores)]
            scores[seen] *= np.where(scores[seen] > 0, 1 / penalty, penalty)
        if sampling.presence_penalty or sampling.frequency_penalty:
            written = np.fromiter(self._written, np.intp)
            times = np.fromiter(self._written.values(), np.float64)
            scores[written] -= sampling.presence_penalty + sampling.frequency_penalty * times
        return scores

    def _draw(self, scores: Tensor) -> int:
        sampling, best = self._sampling, scores.max()
        tokens = np.flatnonzero(scores >= best - _NEGLIGIBLE * sampling.temperature)
        weights = np.exp((scores[tokens] - best) / sampling.temperature)  # The likeliest has 1.
        if 0 < sampling.top_k < len(weights):
            kept = np.argpartition(-weights, sampling.top_k - 1)[: sampling.top_k]
            tokens, weights = tokens[kept], weights[kept]
        if sampling.top_p < 1.0:
            kept = _nucleus(weights, sampling.top_p)
            tokens, weights = tokens[kept], weights[kept]
        running = np.cumsum(weights * (weights >= sampling.min_p), dtype=np.float64)
        return int(tokens[np.searchsorted(running, self._random.random() * running[-1], "right")])


def _nucleus(weights: Tensor, share: float) -> NDArray[np.intp]:
    """The top-p set. Tokens too unlikely to reach it even together are never sorted."""
    total = weights.sum(dtype=np.float64)
    likely = np.flatnonzero(weights >= min(1.0, (1 - share) * total / len(weights)))
    likely = likely[np.argsort(-weights[likely])]
    running = np.cumsum(weights[likely], dtype=np.float64)
    return likely[: np.searchsorted(running, share * total) + 1]


def top_logprobs(logits: Tensor, token: int, top: int) -> list[tuple[int, float]]:
    """The raw log-probabilities of `token` and of the `top` likeliest, before any sampling."""
    shifted = logits - logits.max()
    log_total = np.log(np.exp(shifted).sum(dtype=np.float64))
    likeliest = np.argpartition(-shifted, top)[:top].tolist() if top else []
    likeliest.sort(key=lambda each: (-shifted[each], each))
    return [(each, float(shifted[each] - log_total)) for each in (token, *likeliest)]
