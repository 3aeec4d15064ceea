"""`tallygate probe`."""

import asyncio
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gateway.cli.calling import PayerOption, UrlOption, gateway_access
from gateway.cli.options import ConfigOption
from gateway.cli.output import (
    ListFormat,
    ListFormatOption,
    cost,
    duration,
    note,
    print_json,
    print_table,
)
from gateway.errors import CallError, OperatorError
from gateway.money import for_people, usd
from gateway.text import counted

if TYPE_CHECKING:
    from gateway.probe.probing import Measured, Probe

app = typer.Typer()

_BAR_CHARS = 24


@app.command()
def probe(
    model: Annotated[str, typer.Argument(metavar="MODEL", show_default=False)],
    max_input: Annotated[
        int, typer.Option(metavar="N", min=64, max=10**6, help="The longest prompt, in tokens.")
    ] = 4_800,
    max_output: Annotated[
        int, typer.Option(metavar="N", min=16, max=10**5, help="The longest answer.")
    ] = 512,
    repeats: Annotated[int, typer.Option(metavar="N", min=1, max=20, help="Of each size.")] = 3,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", dir_okay=False, help="Also draw charts, as SVG.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Spend without asking.")] = False,
    team: PayerOption = None,
    url: UrlOption = None,
    form: ListFormatOption = ListFormat.TABLE,
    config: ConfigOption = None,
) -> None:
    """Measure a model's speed, cost, cache and repeatability, with real calls."""
    from gateway.probe.caller import calling
    from gateway.probe.probing import Probe

    access = gateway_access(url, team, config)
    if plot and (plot.suffix.lower() != ".svg" or not os.access(plot.absolute().parent, os.W_OK)):
        fix = "Name a .svg file, in a folder that can be written."
        raise typer.BadParameter(fix, param_hint="--plot")

    async def run() -> None:
        async with access as found, calling(*found, "probe") as caller:
            planned = await Probe.of(caller, model, max_input, max_output, repeats)
            await _confirm(planned, yes)
            await _measure(planned, form, plot)

    asyncio.run(run())


async def _confirm(planned: "Probe", yes: bool) -> None:
    calls, most = sum(len(point.prompts) for point in planned.points), planned.most_usd
    price = "It has no price, so their cost is unknown."
    if most is not None:
        price = f"They may cost up to {for_people(most)}." if most else "They are free."
    note(f"The probe makes {calls} calls to {planned.model}. {price}")
    if yes or most == 0:
        return
    if not sys.stdin.isatty():
        raise OperatorError("Nothing was spent. Add --yes to go on.")
    # A gateway of the probe's own runs on this loop, which must not wait for the answer.
    typer.echo("Go on? [y/N] ", nl=False, err=True)
    loop, typed = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sys.stdin, typed.set)
    try:
        await typed.wait()
    finally:
        loop.remove_reader(sys.stdin)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise typer.Abort


async def _measure(planned: "Probe", form: ListFormat, file: Path | None) -> None:
    """Runs the probe, and prints what was measured even if it fails or is interrupted."""
    from gateway.probe.plot import plot
    from gateway.reports.formats import plain

    rows: list[Measured] = []
    try:
        async for row in planned.run():
            rows.append(row)
            if sys.stderr.isatty():
                typer.echo(f"{len(rows)} of {len(planned.points) - 1}\r", nl=False, err=True)
    except CallError as error:
        raise OperatorError(f"A call failed with status {error.status}. {error.message}") from None
    finally:
        spent = None if planned.most_usd is None else planned.spent_nanos
        if rows and form is ListFormat.JSON:
            dollars = None if spent is None else usd(spent)
            print_json({"model": planned.model, "cost_usd": dollars, "rows": plain(rows)})
        elif rows:
            _print(planned, rows, spent)
        if rows and file:
            await asyncio.to_thread(file.write_bytes, plot(rows).encode())


def _print(planned: "Probe", rows: "list[Measured]", spent: int | None) -> None:
    longest = max(row.total_ms for row in rows) or 1
    header = "series", "░ wait  █ writing", "input", "cached", "output", "first token", "total"
    cells = [_cells(row, longest) for row in rows]
    print_table([*header, "tokens/s", "a call"], cells, numbers_from=2)
    typer.echo()
    for row in rows:
        if row.series in ("same prefix", "changing prefix"):
            share = row.cached_tokens / max(row.input_tokens, 1)
            typer.echo(f"With the {row.series}, {share:.0%} of the input was read from the cache.")
        if row.distinct_answers:
            answers = counted(row.distinct_answers, "distinct answer")
            typer.echo(f"At temperature 0, {row.calls} equal calls gave {answers}.")
        elif row.series == "temperature 0":
            typer.echo("At temperature 0, the cap was reached before any text.")
    if not planned.takes_temperature:
        typer.echo("Temperature 0 was not tried, since the model or a rule does not allow it.")
    if spent is not None:
        typer.echo(f"The probe cost {for_people(spent)}.")


def _cells(row: "Measured", longest_ms: int) -> list[str]:
    first_ms, speed = row.first_token_ms, row.tokens_per_second
    times = row.total_ms if first_ms is None else first_ms, row.total_ms
    wait, total = (round(_BAR_CHARS * ms / longest_ms) for ms in times)
    return [
        row.series,
        "░" * wait + "█" * (total - wait) or "▏",
        *(f"{count:,}" for count in (row.input_tokens, row.cached_tokens, row.output_tokens)),
        "" if first_ms is None else duration(first_ms),
        duration(row.total_ms),
        "" if speed is None else f"{speed:,.0f}",
        cost(row.cost_usd),
    ]
