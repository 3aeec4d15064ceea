"""`tallygate eval`."""

import asyncio
import re
import sys
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gateway.cli.calling import PayerOption, UrlOption, gateway_access
from gateway.cli.options import ConfigOption, parsed, read_input
from gateway.cli.output import (
    ListFormat,
    ListFormatOption,
    cost,
    duration,
    note,
    print_json,
    print_table,
)
from gateway.errors import OperatorError
from gateway.money import for_people
from gateway.text import as_label, is_label

if TYPE_CHECKING:
    from gateway.evaluation.case import Case
    from gateway.evaluation.comparison import RouteComparison, Score

app = typer.Typer()

_REGRESSIONS_SHOWN = 10


@app.command("eval")
def evaluate(
    cases: Annotated[
        Path, typer.Argument(metavar="CASES", help="JSON Lines or CSV.", show_default=False)
    ],
    routes: Annotated[
        tuple[str, str],
        typer.Argument(metavar="ROUTE ROUTE", help="Two aliases or models.", show_default=False),
    ],
    repeats: Annotated[int, typer.Option(metavar="N", min=1, max=100, help="Of each case.")] = 3,
    margin: Annotated[
        str,
        typer.Option(metavar="PERCENT", help="How many points lower the cheaper route may score."),
    ] = "0%",
    max_tokens: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="The cap for cases that set none.")
    ] = None,
    concurrency: Annotated[
        int, typer.Option(metavar="N", min=1, max=64, help="Calls at a time.")
    ] = 4,
    feature: Annotated[
        str, typer.Option(metavar="NAME", help="What rules and the ledger see the calls as.")
    ] = "eval",
    team: PayerOption = None,
    url: UrlOption = None,
    form: ListFormatOption = ListFormat.TABLE,
    config: ConfigOption = None,
) -> None:
    """Run your own cases through two routes. Exit 1 if the cheaper one is worse."""
    from gateway.evaluation.comparison import compare
    from gateway.evaluation.trials import Trial, TrialPlan, run_trials
    from gateway.probe.caller import calling
    from gateway.reports.formats import plain

    allowed = parsed(_points, margin, "--margin")
    if routes[0].casefold() == routes[1].casefold():
        raise typer.BadParameter("Name two different ones.", param_hint="ROUTE")
    if not is_label(feature):
        raise typer.BadParameter("It takes one short line of text.", param_hint="--feature")
    access = gateway_access(url, team, config)
    plan = TrialPlan(_read(cases), routes, repeats, max_tokens)
    note(f"Making {plan.calls:,} calls: each case {repeats} times through each route.")
    trials: list[Trial] = []

    def done(trial: Trial) -> None:
        trials.append(trial)
        if sys.stderr.isatty():
            typer.echo(f"{len(trials):,} of {plan.calls:,}\r", nl=False, err=True)

    async def run() -> None:
        async with access as found, calling(*found, feature) as caller:
            await run_trials(caller, plan, concurrency, done)

    try:
        asyncio.run(run())
    finally:
        if 0 < len(trials) < plan.calls:
            spent = for_people(sum(each.cost_nanos or 0 for each in trials))
            note(f"Stopped after {len(trials):,} calls, which cost {spent}.")
    result = compare(plan, trials, allowed)
    if form is ListFormat.JSON:
        print_json(plain(result))
    else:
        _print(result)
    if result.verdict == "none":
        raise OperatorError(
            "No answer passed on either route, so there is no verdict. Check the cases. "
            f"The first answer was {as_label(trials[0].answer)!r}."
        )
    raise typer.Exit(result.verdict == "fail")


def _points(text: str) -> Fraction:
    if not (found := re.fullmatch(r"(\d{0,3}\.?\d{1,6}) ?(%?)", text.strip(), re.ASCII)):
        raise ValueError("It takes points of the pass rate, such as 2%.")
    if 0 < (points := Fraction(found[1])) < 1 and not found[2]:
        raise ValueError(f"Write {found[1]}% or {float(points * 100):g}%, whichever you mean.")
    if points > 100:
        raise ValueError("It cannot be over 100%.")
    return points / 100


def _read(path: Path) -> "list[Case]":
    from gateway.evaluation.case_file import MAX_BYTES, read_cases

    name, text = read_input(path, MAX_BYTES)
    try:
        cases, unused = read_cases(text)
    except OperatorError as error:
        raise OperatorError(f"{name}: {error}") from None
    if unused:
        note(f"Not used: {', '.join(unused[:20])}.")
    return cases


def _print(result: "RouteComparison") -> None:
    columns = list(map(_figures, result.routes))
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    print_table(["", *(score.route for score in result.routes)], rows, numbers_from=1)
    if result.setbacks:
        typer.echo(f"\nWhere {result.gated} does worse:")
    for each in result.setbacks[:_REGRESSIONS_SHOWN]:
        passed, answer = each.passed[result.gated], as_label(" ".join(each.answer.split())[:80])
        how = f"passed {passed} of {result.repeats}, failed `{each.failed}` with {answer!r}"
        typer.echo(f"  {as_label(each.case)}: {how}")
    if (more := len(result.setbacks) - _REGRESSIONS_SHOWN) > 0:
        typer.echo(f"  and {more:,} more, which --format json lists")
    if result.verdict != "none":
        typer.echo(f"\n{_verdict(result)}")


def _figures(score: "Score") -> dict[str, str]:
    low, high = score.interval
    each = score.cost_per_pass_usd
    return {
        "passed": f"{score.passed:,} of {score.calls:,}",
        "pass rate": f"{score.pass_rate:.1%}",
        "95% interval": f"{low:.1%} to {high:.1%}",
        "cost": cost(score.cost_usd),
        "cost per pass": "" if each is None else for_people(each),
        "p95 latency": duration(score.p95_ms),
        "failed": ", ".join(f"{count:,} {why}" for why, count in score.failures.items()),
    }


def _verdict(result: "RouteComparison") -> str:
    low, high = (100 * end for end in result.interval)
    which = (
        "the cheaper route"
        if result.is_cheaper
        else "the second route, as neither is known to be cheaper"
    )
    points = f"{abs(result.difference) * 100:.1f} points"
    how = f"{points} {'lower' if result.difference < 0 else 'higher'}"
    lines = [
        f"{result.verdict.upper()}: {result.gated}, {which}, scores "
        f"{how if result.difference else 'the same'}. The margin is {result.margin * 100:g}.",
        f"The difference's 95% interval is {low:+.1f} to {high:+.1f} points.",
    ]
    if low < -100 * result.margin < high:
        lines[-1] += " With more cases, the verdict could go the other way."
    return "\n".join(lines)
