"""`tallygate budget`."""

from datetime import UTC, datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated

import typer

from gateway.budgets.budget import Amount, Budget, Standing, Unit
from gateway.cli.options import ConfigOption, change, load_settings, parsed, query
from gateway.cli.output import ListFormat, ListFormatOption, note, print_list, timestamp
from gateway.errors import OperatorError
from gateway.money import NANOS_PER_USD, for_people, usd
from gateway.periods import Period, window_at

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncConnection

app = typer.Typer()
group = typer.Typer(no_args_is_help=True)
app.add_typer(group, name="budget", help="Set, list and remove budgets.")

_MAX_AMOUNT = 10**18

TeamOption = Annotated[str, typer.Option(metavar="NAME", help="Whose budget it is.")]


@group.command("set")
def set_one(
    team: TeamOption,
    period: Annotated[Period, typer.Option(case_sensitive=False, help="A calendar period.")],
    dollars: Annotated[str | None, typer.Option("--usd", metavar="X", help="Dollars.")] = None,
    tokens: Annotated[str | None, typer.Option(metavar="N", help="Input plus output.")] = None,
    soft: Annotated[bool, typer.Option("--soft", help="Warn, and never refuse.")] = False,
) -> None:
    """Set a budget. It counts what the team has already spent in the period."""
    from gateway.access.teams import find_team
    from gateway.budgets.definitions import list_budgets, set_budget

    if (dollars is None) == (tokens is None):
        raise typer.BadParameter("Give exactly one of them.", param_hint="--usd or --tokens")
    unit = Unit.TOKENS if dollars is None else Unit.USD
    amount = parsed(lambda text: _amount(text, unit), dollars or tokens or "", f"--{unit}")

    async def work(connection: "AsyncConnection") -> tuple[Budget, list[Budget]]:
        budget = Budget(await find_team(connection, team), period, unit, not soft, amount)
        await set_budget(connection, budget)
        return budget, await list_budgets(connection, budget.team)

    budget, all_of_team = change(work)
    note(f"Set a {budget}.")
    for other in all_of_team:
        if other != budget:
            note(f"The {other} also applies.")


@group.command("list")
def list_all(
    team: Annotated[str | None, typer.Option(metavar="NAME", help="Only this team's.")] = None,
    form: ListFormatOption = ListFormat.TABLE,
    config: ConfigOption = None,
) -> None:
    """List the budgets, with what is spent of each."""
    from gateway.access.teams import find_team
    from gateway.budgets.definitions import list_budgets
    from gateway.config.loader import load_timezone
    from gateway.reports.spend import spend_by_team

    zone, now = load_timezone(load_settings(config).config_file), datetime.now(UTC)

    async def work(connection: "AsyncConnection") -> list[Standing]:
        budgets = await list_budgets(connection, team and await find_team(connection, team))
        windows = {budget.period: window_at(now, budget.period, zone) for budget in budgets}
        spend = {period: await spend_by_team(connection, w) for period, w in windows.items()}
        return [
            Standing(b, windows[b.period], spend[b.period].get(b.team, Amount()).of(b.unit))
            for b in budgets
        ]

    records = [_record(standing, form) for standing in query(work)]
    print_list(records, form, "There are no budgets. Set one with `tallygate budget set`.")


@group.command()
def remove(
    team: TeamOption,
    period: Annotated[
        Period | None, typer.Option(case_sensitive=False, help="The one of this period.")
    ] = None,
    unit: Annotated[
        Unit | None, typer.Option(case_sensitive=False, help="The one in this unit.")
    ] = None,
    hard: Annotated[
        bool | None, typer.Option("--hard/--soft", help="The one of this kind.")
    ] = None,
) -> None:
    """Remove one budget. The options need only tell it from the team's others."""
    from gateway.access.teams import find_team
    from gateway.budgets.definitions import list_budgets, remove_budget

    async def work(connection: "AsyncConnection") -> Budget:
        found = [
            budget
            for budget in await list_budgets(connection, await find_team(connection, team))
            if period in (None, budget.period)
            and unit in (None, budget.unit)
            and hard in (None, budget.hard)
        ]
        if not found:
            raise OperatorError("The team has no such budget. `tallygate budget list` shows them.")
        if len(found) > 1:
            listing = "".join(f"\n  the {budget}" for budget in found)
            raise OperatorError(f"Say which, with --period, --unit, --hard or --soft:{listing}")
        await remove_budget(connection, found[0])
        return found[0]

    note(f"Removed the {change(work)}.")


def _amount(text: str, unit: Unit) -> int:
    from gateway.config.values import plain_number

    scale, example = (NANOS_PER_USD, "250 or 12.50") if unit is Unit.USD else (1, "5000000")
    try:
        amount = Decimal(str(plain_number(text))) * scale
        if 0 <= amount <= _MAX_AMOUNT and amount == int(amount):
            return int(amount)
    except ArithmeticError:
        pass
    limit = unit.show(_MAX_AMOUNT)
    raise ValueError(f"{text!r} is no amount. Write one like {example}, from 0 to {limit}.")


def _record(standing: Standing, form: ListFormat) -> dict[str, object]:
    budget = standing.budget

    def shown(amount: int) -> object:
        if budget.unit is Unit.USD:
            return usd(amount) if form is ListFormat.JSON else for_people(amount)
        return amount if form is ListFormat.JSON else f"{amount:,}"

    return {
        "team": budget.team,
        "period": budget.period,
        "unit": budget.unit,
        "kind": "hard" if budget.hard else "soft",
        "limit": shown(budget.amount),
        "spent": shown(standing.spent),
        "left": shown(standing.left),
        "reopens_at": None if budget.period is Period.TOTAL else timestamp(standing.window.end),
    }
