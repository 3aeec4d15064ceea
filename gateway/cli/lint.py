"""`tallygate lint`."""

from collections.abc import Iterator
from datetime import UTC, datetime
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gateway.cli.options import ConfigOption, load_settings, query, read_input
from gateway.cli.output import note, print_json
from gateway.cli.reports import FromOption, ToOption, period

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncConnection

    from gateway.lint.files import FileRequest
    from gateway.reports.findings import Cause

app = typer.Typer()


class LintFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


@app.command()
def lint(
    files: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="FILE...",
            show_default=False,
            help="Request bodies in the order sent, or a prompt as text. - is standard input.",
        ),
    ] = None,
    form: Annotated[
        LintFormat, typer.Option("--format", case_sensitive=False, help="How to print it.")
    ] = LintFormat.TEXT,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="In place of the one in the files.")
    ] = None,
    guesses: Annotated[
        bool, typer.Option(help="For a single request, report what looks as if it will change.")
    ] = True,
    live: Annotated[
        bool, typer.Option("--live", help="Rank what the gateway has found in its own traffic.")
    ] = False,
    team: Annotated[str | None, typer.Option(metavar="NAME", help="With --live: one team.")] = None,
    first: FromOption = None,
    last: ToOption = None,
    config: ConfigOption = None,
) -> None:
    """Find what breaks prompt caching, and what that costs. Exits 1 on findings."""
    if live and (files or model):
        raise typer.BadParameter("It takes no files and no --model.", param_hint="--live")
    if not live and (team or first or last):
        raise typer.BadParameter("--team, --from and --to go with --live.")
    if not live and not files:
        raise typer.BadParameter("Name a file of requests or a prompt, or use --live.")
    if files:
        found = _lint_files(files, form, model, guesses, config)
    else:
        found = _rank_live(form, team, first, last, config)
    raise typer.Exit(1 if found else 0)


def _lint_files(
    files: list[Path], form: LintFormat, model: str | None, guesses: bool, config: Path | None
) -> bool:
    from gateway.catalog.price_list import PriceList
    from gateway.cli import findings
    from gateway.config.loader import load_without_keys
    from gateway.lint.offline import FileLint

    settings = load_settings(config)
    linter = FileLint(
        load_without_keys(settings.config_file), PriceList.saved_in(settings.prices_file), model
    )
    found = linter.run(map(_entries, files))
    found = [each for each in found if guesses or not each.finding.miss.is_a_guess]
    for name in sorted(linter.unknown_models):
        note(f"The model {name!r} is unknown, so a usual cache is assumed. --model names another.")
    if form is LintFormat.JSON:
        print_json({"findings": list(map(findings.as_json, found))})
    else:
        findings.print_located(found, linter.requests, linter.uncacheable)
    return bool(found)


def _entries(path: Path) -> "Iterator[FileRequest]":
    from gateway.lint.files import MAX_FILE_BYTES, read_entries

    return read_entries(*read_input(path, MAX_FILE_BYTES))


def _rank_live(
    form: LintFormat, team: str | None, first: str | None, last: str | None, config: Path | None
) -> bool:
    from gateway.access.teams import find_team
    from gateway.cli import findings
    from gateway.reports.findings import ranked_causes

    window, zone = period(first, last, config)

    async def read(connection: "AsyncConnection") -> "list[Cause]":
        name = await find_team(connection, team) if team else None
        return await ranked_causes(connection, window, datetime.now(UTC), name)

    causes = query(read)
    if form is LintFormat.JSON:
        print_json({"findings": list(map(findings.cause_as_json, causes))})
    else:
        findings.print_causes(causes, zone)
    return bool(causes)
