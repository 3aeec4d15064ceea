"""`tallygate tokens`."""

import os
import re
import sys
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gateway.cli.options import ConfigOption, ModelsOption, listed, read_input
from gateway.cli.output import ListFormat, ListFormatOption, print_json, print_table
from gateway.cli.policy import load_simulator

if TYPE_CHECKING:
    from gateway.simulation.tokenizing import Cut

app = typer.Typer()

MAX_BYTES = 32 * 2**20
SHOWN_UP_TO = 2_000

_COLOURS = ("#c9dcff", "#ffe2a8", "#c8efd0", "#f6cfe4")


@app.command()
def tokens(
    inputs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[TEXT|FILE]...", help="A file if one has that name. Default: standard input."
        ),
    ] = None,
    models: ModelsOption = None,
    show: Annotated[
        bool | None,
        typer.Option(
            help=f"Mark each token. Default: on a terminal, up to {SHOWN_UP_TO:,} characters.",
            show_default=False,
        ),
    ] = None,
    form: ListFormatOption = ListFormat.TABLE,
    config: ConfigOption = None,
) -> None:
    """Count the tokens in text, for each model, and show their boundaries."""
    from gateway.catalog.vocabularies import Vocabularies
    from gateway.simulation.tokenizing import cutter

    if not inputs and sys.stdin.isatty():
        raise typer.BadParameter("Give some text, or a file's name.")
    simulator, vocabularies = load_simulator(config, None, every_vendor=True), Vocabularies()
    if not (names := listed(models) or list(simulator.config.aliases)):
        raise typer.BadParameter("Name a model.", param_hint="--model")
    targets = dict.fromkeys(t for name in names for t in simulator.router.route(name).deployments)
    texts = list(map(_read, inputs or ["-"]))
    cutters = {str(target): cutter(simulator, target, vocabularies) for target in targets}
    records = []
    for source, text in texts:
        for model, cut in ((model, each(text)) for model, each in cutters.items()):
            per_token = round(len(text) / cut.tokens, 2) if cut.tokens else None
            record = {"source": source, "model": model, "exact": cut.exact, "tokens": cut.tokens}
            records.append(record | {"characters": len(text), "characters_per_token": per_token})
            if form is ListFormat.JSON:
                records[-1] |= {"pieces": _pieces(text, cut)} if show else {}
            elif show or (show is None and sys.stdout.isatty() and len(text) <= SHOWN_UP_TO):
                _show(model, _pieces(text, cut), cut.exact)
    if form is ListFormat.JSON:
        print_json({"counts": records})
    else:
        header = "source", "model", "count", "tokens", "characters", "per token"
        print_table(header, list(map(_row, records)), numbers_from=3)


def _read(given: str) -> tuple[str, str]:
    """Reads an argument as a file or as text. A word such as notes.txt always means a file."""
    from gateway.text import as_label

    if given != "-" and not (
        os.path.lexists(given) or re.fullmatch(r"[\w./~-]+\.[a-z]{2,5}", given)
    ):
        text = os.fsencode(given).decode(errors="replace")
        return f'"{as_label(text[:24])}{"…" * (len(text) > 24)}"', text
    name, text = read_input(Path(given), MAX_BYTES)
    return as_label(name), text


def _pieces(text: str, cut: "Cut") -> list[str]:
    bounds = [0, *cut.ends[:-1], len(text)]
    return [text[start:end] for start, end in pairwise(bounds) if start < end]


def _show(model: str, pieces: list[str], exact: bool) -> None:
    """Prints the tokens in colours or between bars, with control characters made visible."""
    from rich.console import Console
    from rich.text import Text

    visible = {code: chr(0x2400 + code) for code in range(32)} | {10: "␊\n"}
    visible |= dict.fromkeys(range(127, 160), "\ufffd")
    console = Console(soft_wrap=True)
    styled = (
        Text(piece.translate(visible), f"#000000 on {_COLOURS[at % len(_COLOURS)]}")
        for at, piece in enumerate(pieces)
    )
    has_colours = console.color_system in ("256", "truecolor") and not console.no_color
    console.print(Text(f"{model}{'' if exact else ' (the boundaries are a guess)'}", "bold"))
    console.print(Text("" if has_colours else "│").join(styled), end="\n\n")


def _row(record: dict[str, object]) -> list[str]:
    source, model, exact, count, characters, per_token = record.values()
    figures = f"{count:,}", f"{characters:,}", f"{per_token:.2f}" if per_token else ""
    return [str(source), str(model), "exact" if exact else "estimated", *figures]
