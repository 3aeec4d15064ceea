"""95% intervals. Repeats of one case are not independent, so the case is the unit."""

from collections.abc import Sequence
from math import sqrt
from statistics import NormalDist, fmean, variance

_Z = NormalDist().inv_cdf(0.975)


def of_pass_rate(rates: Sequence[float], repeats: int) -> tuple[float, float]:
    """Returns Wilson's interval from each case's pass rate, for the effective sample size.

    That is the number of cases if each always goes the same way, and of calls at the most.
    """
    rate, cases = fmean(rates), len(rates)
    trials = float(cases)
    if cases > 1 and (spread := variance(rates)):
        trials *= min(max(rate * (1 - rate) / spread, 1), repeats)
    pull = _Z**2 / trials
    reach = sqrt(pull * rate * (1 - rate) + pull**2 / 4)
    low, high = ((rate + pull / 2 + side * reach) / (1 + pull) for side in (-1, 1))
    return max(low, 0), min(high, 1)


def of_difference(differences: Sequence[float]) -> tuple[float, float]:
    """Returns Agresti and Min's paired interval, which adds two pseudo-cases."""
    cases = len(differences) + 2
    mean = sum(differences) / cases
    spread = (sum(each**2 for each in differences) + 1) / cases - mean**2
    reach = _Z * sqrt(spread / cases)
    return max(mean - reach, -1), min(mean + reach, 1)
