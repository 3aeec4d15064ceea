"""The wording of each refusal that a budget can cause."""

import json

from gateway.budgets.budget import Budget, Standing
from gateway.config.loader import Target
from gateway.errors import CallError
from gateway.periods import Period

_FINAL = {"x-should-retry": "false"}


def budget_exceeded(standing: Standing, needed: int) -> CallError:
    budget, show = standing.budget, standing.budget.unit.show
    reopens = f"It reopens at {standing.window.end:%Y-%m-%dT%H:%M:%SZ}."
    message = (
        f"The {budget} cannot cover this call: {show(standing.spent)} spent, "
        f"{show(standing.left)} left, and the call needs room for {show(needed)}. "
        f"{'It does not reopen until it is raised.' if budget.period is Period.TOTAL else reopens}"
    )
    return CallError(402, "budget_exceeded", message, headers=_FINAL)


def budget_busy(standing: Standing) -> CallError:
    message = (
        f"Calls in flight hold {standing.budget.unit.show(standing.held)} of the "
        f"{standing.budget}, which leaves too little for this one. Try again shortly."
    )
    return CallError(429, "budget_busy", message, headers={"retry-after": "1"})


def model_unpriced(target: Target, budget: Budget) -> CallError:
    line = f"{json.dumps(str(target))}: {{prices: [{{input: 1.00, output: 4.00}}]}}"
    message = (
        f"{target} has no price, so it cannot be called under the {budget}. The operator can add "
        f"its dollars per million tokens under `catalog:` in tallygate.yaml, like this: {line}"
    )
    return CallError(403, "model_unpriced", message, headers=_FINAL)
