"""A report as JSON and as CSV. Neither rounds a count or an amount."""

import csv
from dataclasses import asdict
from typing import TextIO

from gateway.money import usd
from gateway.reports.spend import Report, Totals

_FORMULA_STARTS = ("=", "+", "-", "@")


def as_json(report: Report) -> dict[str, object]:
    rows = [dict(zip(report.by, names, strict=True)) | _figures(t) for names, t in report.rows]
    return {"rows": rows, "total": _figures(report.total)}


def write_csv(report: Report, output: TextIO) -> None:
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow([*report.by, *_figures(report.total)])
    for names, totals in report.rows:
        writer.writerow([*map(_as_text, names), *_figures(totals).values()])


def _figures(totals: Totals) -> dict[str, object]:
    cost = totals.known_cost_nanos
    dollars = {
        "cost_nanos": ("cost_usd", None if cost is None else usd(cost)),
        "overrun_nanos": ("overrun_usd", usd(totals.overrun_nanos)),
    }
    figures = dict(dollars.get(name, (name, n)) for name, n in asdict(totals).items())
    rate = totals.cache_hit_rate
    return figures | {"cache_hit_rate": rate and round(rate, 4)}


def _as_text(name: str) -> str:
    """A spreadsheet would run a name that looks like a formula."""
    return f"'{name}" if name.lstrip().startswith(_FORMULA_STARTS) else name
