"""The response headers that tell a caller where its budgets and rate limits stand."""

from gateway.budgets.budget import Amount
from gateway.budgets.hold import Hold
from gateway.budgets.rate_limit import Rate
from gateway.dialects.base import Dialect

_NOTHING = Amount()


def budget_headers(hold: Hold, since: Amount = _NOTHING) -> dict[str, str]:
    """What is unspent of the team's tightest budget in each unit. `since` is the call's cost."""
    headers, own = {}, [each for each in hold.statuses if not each.budget.is_shared]
    for status in sorted(own, key=lambda each: -each.left):
        unit = status.budget.unit
        left = max(0, status.left - since.of(unit))
        headers[f"x-tallygate-budget-remaining-{unit}"] = str(unit.for_json(left))
    return headers


def rate_headers(hold: Hold, dialect: Dialect, granted: bool) -> dict[str, str]:
    """Of the tightest limit of each kind, under the names that the caller's vendor uses."""
    rate_statuses = [
        rate_status._replace(used=rate_status.used + rate_status.wanted * granted)
        for rate_status in hold.rate_statuses
    ]
    headers: dict[str, str] = {}
    for rate_status in sorted(rate_statuses, key=lambda rate_status: -rate_status.remaining):
        if (limit := rate_status.limit).rate is not Rate.IN_FLIGHT:
            headers |= dialect.rate_headers(
                limit.rate,
                limit.amount,
                rate_status.remaining,
                hold.started_at,
                rate_status.reset_s,
            )
    return headers
