"""`tallygate limit`."""

from typing import Annotated

import typer

from gateway.budgets.rate_limit import MAX_RATE, Rate, RateLimit
from gateway.cli.options import Connection, change, query
from gateway.cli.output import ListFormat, ListFormatOption, note, print_list
from gateway.cli.scopes import KeyOption, ScopeOptions, TeamOption
from gateway.errors import OperatorError

app = typer.Typer(name="limit", help="Set, list and remove rate limits.", no_args_is_help=True)


@app.command("set")
def set_some(
    team: TeamOption = None,
    key: KeyOption = None,
    rpm: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=MAX_RATE, help="Requests a minute.")
    ] = None,
    tpm: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=MAX_RATE, help="Tokens a minute.")
    ] = None,
    in_flight: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=MAX_RATE, help="Calls at one time.")
    ] = None,
) -> None:
    """Set rate limits for a team or a key. Those not named stay as they are."""
    from gateway.budgets.definitions import set_rate_limit

    whose, amounts = _whose(team, key), dict(zip(Rate, (rpm, tpm, in_flight), strict=True))
    if not any(amounts.values()):
        raise typer.BadParameter("Give at least one.", param_hint="--rpm, --tpm or --in-flight")

    async def work(connection: Connection) -> list[RateLimit]:
        scope = await whose.resolve(connection)
        limits = [RateLimit(scope, rate, amount) for rate, amount in amounts.items() if amount]
        for limit in limits:
            await set_rate_limit(connection, limit)
        return limits

    for limit in change(work):
        note(f"Set a {limit}.")


@app.command("list")
def list_all(form: ListFormatOption = ListFormat.TABLE) -> None:
    """List the rate limits."""
    from gateway.budgets.definitions import list_rate_limits

    records = [
        {"team": x.scope.team, "key_id": x.scope.key_id or None, "rate": x.rate, "limit": x.amount}
        for x in query(list_rate_limits)
    ]
    print_list(records, form, "There are no rate limits. Set one with `tallygate limit set`.")


@app.command()
def remove(
    team: TeamOption = None,
    key: KeyOption = None,
    rate: Annotated[
        Rate | None, typer.Option(case_sensitive=False, help="Only the limit of this kind.")
    ] = None,
) -> None:
    """Remove the rate limits of a team or a key."""
    from gateway.budgets.definitions import list_rate_limits, remove_rate_limit

    whose = _whose(team, key)

    async def work(connection: Connection) -> list[RateLimit]:
        scope, limits = await whose.resolve(connection), await list_rate_limits(connection)
        found = [limit for limit in limits if limit.scope == scope and rate in (None, limit.rate)]
        if not found:
            raise OperatorError(f"There is no such limit for {scope}. See `tallygate limit list`.")
        for limit in found:
            await remove_rate_limit(connection, limit)
        return found

    for limit in change(work):
        note(f"Removed the {limit}.")


def _whose(team: str | None, key: str | None) -> ScopeOptions:
    if not (team or key):
        raise typer.BadParameter("Say whose they are.", param_hint="--team or --key")
    return ScopeOptions(team=team, key=key)
