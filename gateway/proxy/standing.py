"""Tells callers and operators where a team's budgets stand."""

import logging
from datetime import UTC, datetime

from gateway.budgets.budget import Amount, Standing, Unit
from gateway.money import usd
from gateway.proxy.services import Services

log = logging.getLogger(__name__)


def remaining_headers(services: Services, team: str) -> dict[str, str]:
    """What is unspent of the tightest budget in each unit."""
    return {
        f"x-tallygate-budget-remaining-{each.budget.unit}": (
            usd(each.left) if each.budget.unit is Unit.USD else str(each.left)
        )
        for each in sorted(_standings(services, team), key=lambda each: -each.left)
    }


def warn_of_soft_budgets(services: Services, team: str, just_spent: Amount) -> None:
    for budget, _, spent, _ in _standings(services, team):
        if not budget.hard and spent - just_spent.of(budget.unit) <= budget.amount < spent:
            log.warning("The %s is passed: %s spent.", budget, budget.unit.show(spent))


def _standings(services: Services, team: str) -> list[Standing]:
    return services.store.standings(services.directory.budgets_of(team), datetime.now(UTC))
