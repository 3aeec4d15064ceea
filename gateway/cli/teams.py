"""`tallygate team`."""

from typing import Annotated

import typer

from gateway.cli.options import change, query
from gateway.cli.output import ListFormat, ListFormatOption, note, print_list, timestamp

app = typer.Typer()
group = typer.Typer(no_args_is_help=True)
app.add_typer(group, name="team", help="Create and list teams.")


@group.command()
def create(name: Annotated[str, typer.Argument(help="How reports will name it.")]) -> None:
    """Create a team."""
    from gateway.access.teams import create_team

    team = change(lambda connection: create_team(connection, name))
    note(f"Created the team {team.name!r}. Give it a key with `tallygate key create --team`.")


@group.command("list")
def list_all(form: ListFormatOption = ListFormat.TABLE) -> None:
    """List the teams."""
    from gateway.access.teams import list_teams

    records = [{"name": t.name, "created_at": timestamp(t.created_at)} for t in query(list_teams)]
    print_list(records, form, "There are no teams. Create one with `tallygate team create NAME`.")
