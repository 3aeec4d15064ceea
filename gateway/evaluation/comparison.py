"""Sums up two routes' trials, and gives the verdict."""

from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from math import ceil, sqrt
from statistics import NormalDist, fmean, variance
from typing import Literal

from msgspec import Struct

from gateway.evaluation.trials import Trial, TrialPlan
from gateway.money import Usd

_Z = NormalDist().inv_cdf(0.975)


class Score(Struct):
    route: str
    calls: int
    passed: int
    pass_rate: float
    interval: tuple[float, float]
    cost_usd: Usd | None
    """The total cost, or None if a model that answered has no price."""
    cost_per_pass_usd: Usd | None
    p95_ms: int
    failures: dict[str, int]


class Regression(Struct):
    """A case that the gated route passes less often, with one of its wrong answers."""

    case: str
    passed: dict[str, int]
    failed: str | None
    answer: str


class RouteComparison(Struct):
    cases: int
    repeats: int
    routes: list[Score]
    gated: str
    """The route being judged: the cheaper one, or the second if neither is cheaper."""
    is_cheaper: bool
    difference: float
    """The gated route's pass rate minus the other's."""
    interval: tuple[float, float]
    margin: float
    verdict: Literal["pass", "fail", "none"]
    """It is "none" if nothing passed, since the cases are then probably at fault."""
    setbacks: list[Regression]


def compare(plan: TrialPlan, trials: Sequence[Trial], margin: Fraction) -> RouteComparison:
    passes = {route: [0] * len(plan.cases) for route in plan.routes}
    for trial in trials:
        passes[trial.route][trial.case] += not trial.failed
    first, second = scores = [
        _score(route, [each for each in trials if each.route == route], passes[route], plan.repeats)
        for route in plan.routes
    ]
    saving = 0
    if first.cost_usd is not None and second.cost_usd is not None:
        saving = first.cost_usd - second.cost_usd
    gated, other = (first, second) if saving < 0 else (second, first)
    gaps = [a - b for a, b in zip(passes[gated.route], passes[other.route], strict=True)]
    difference = Fraction(sum(gaps), gated.calls)
    wrong = {each.case: each for each in trials if each.route == gated.route and each.failed}
    setbacks = [
        Regression(
            plan.cases[case].name,
            {route: passes[route][case] for route in plan.routes},
            wrong[case].failed,
            wrong[case].answer,
        )
        for gap, case in sorted((gap, case) for case, gap in enumerate(gaps))
        if gap < 0
    ]
    verdict: Literal["pass", "fail"] = "fail" if -difference > margin else "pass"
    return RouteComparison(
        cases=len(plan.cases),
        repeats=plan.repeats,
        routes=scores,
        gated=gated.route,
        is_cheaper=saving != 0,
        difference=round(float(difference), 4),
        interval=_rounded(of_difference([gap / plan.repeats for gap in gaps])),
        margin=float(margin),
        verdict=verdict if first.passed or second.passed else "none",
        setbacks=setbacks,
    )


def _score(route: str, trials: Sequence[Trial], passes: Sequence[int], repeats: int) -> Score:
    costs, passed = [each.cost_nanos for each in trials], sum(passes)
    cost = None if None in costs else Usd(sum(filter(None, costs)))
    return Score(
        route=route,
        calls=len(trials),
        passed=passed,
        pass_rate=round(passed / len(trials), 4),
        interval=_rounded(of_pass_rate([each / repeats for each in passes], repeats)),
        cost_usd=cost,
        cost_per_pass_usd=Usd(round(Fraction(cost, passed)))
        if passed and cost is not None
        else None,
        p95_ms=sorted(each.ms for each in trials)[ceil(len(trials) * 95 / 100) - 1],
        failures=dict(Counter(each.failed for each in trials if each.failed).most_common()),
    )


def _rounded(interval: tuple[float, float]) -> tuple[float, float]:
    return round(interval[0], 4), round(interval[1], 4)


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
