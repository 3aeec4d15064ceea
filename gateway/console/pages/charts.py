"""Charts, drawn by pygal as SVG. The stylesheet colours them, since pages allow no other style."""

from collections.abc import Sequence
from datetime import date, timedelta
from typing import Any, NamedTuple

import pygal
from markupsafe import Markup
from pygal.style import Style

from gateway.console.pages.wording import day, dollars, short
from gateway.money import NANOS_PER_USD
from gateway.reports.overview import Overview

MOST_SERIES = 6
OTHERS = "Other teams"

_SIZES = {"wide": (1040, 300, 12), "narrow": (340, 240, 4)}
"""The width, the height, and how many labels fit along the bottom."""


class Value(NamedTuple):
    nanos: int
    tip: str


class Chart(NamedTuple):
    labels: Sequence[str]
    series: Sequence[Sequence[Value | None]]
    short_labels: Sequence[str] = ()

    def svg(self) -> Markup:
        """Draws the chart once for each screen width, since scaling would shrink its text."""
        return Markup("".join(map(self._draw, _SIZES)))

    def _draw(self, size: str) -> str:
        width, height, most_labels = _SIZES[size]
        every = 1 if self.short_labels else -(-len(self.labels) // most_labels)
        chart = pygal.StackedBar(
            width=width,
            height=height,
            margin=8,
            margin_right=20,
            classes=[size],
            css=[],
            js=[],
            style=Style(label_font_size=12, major_label_font_size=12),
            show_legend=False,
            disable_xml_declaration=True,
            truncate_label=-1,
            max_scale=6,
            min_scale=3,
            x_labels_major_every=every,
            show_minor_x_labels=False,
            value_formatter=_axis,
        )
        chart.x_labels = list(
            self.short_labels if size == "narrow" and self.short_labels else self.labels
        )
        for values in self.series:
            points = [v and {"value": v.nanos / NANOS_PER_USD, "label": v.tip} for v in values]
            chart.add("", points)
        chart.add_xml_filter(_for_a_page)
        return str(chart.render())


def _axis(amount: float) -> str:
    return f"${short(amount)}" if amount == int(amount) else f"${amount:.3g}"


def _for_a_page(root: Any) -> Any:
    """Strips a chart's scripts and styles, and turns each bar's label into a tooltip."""
    for parent in list(root.iter()):
        for child in list(parent):
            if child.tag == "desc" and child.get("class") == "label" and child.text:
                child.tag = "title"
            elif child.tag in ("defs", "desc", "title") or not isinstance(child.tag, str):
                parent.remove(child)
        parent.attrib.pop("style", None)
    root.set("aria-hidden", "true")
    return root


def spend_chart(overview: Overview, first: date, last: date) -> tuple[Chart, list[str]]:
    """Returns the chart of spend over time, and its legend. Days with no spend are kept."""
    teams = [each.team for each in overview.teams if each.figures.cost_usd]
    named = teams if len(teams) <= MOST_SERIES + 1 else teams[:MOST_SERIES]
    by_start = {bar.start: bar.teams for bar in overview.bars}
    if overview.step == "day":
        starts = [first + timedelta(n) for n in range((last - first).days + 1)]
        labels, tips = [f"{each.day} {each:%b}" for each in starts], list(map(day, starts))
    else:
        starts = list(by_start)
        labels = tips = [f"{each:%b %Y}" for each in starts]

    def values(name: str, members: Sequence[str]) -> list[Value | None]:
        sums = (sum(by_start.get(start, {}).get(team, 0) for team in members) for start in starts)
        return [
            Value(nanos, f"{name}, {tip}: {dollars(nanos)}") if nanos else None
            for nanos, tip in zip(sums, tips, strict=True)
        ]

    series = [values(team, [team]) for team in named]
    if rest := teams[len(named) :]:
        series.append(values(OTHERS, rest))
    return Chart(labels, series), [*named, *[OTHERS] * bool(rest)]


def bridge_chart(before: int, parts: Sequence[tuple[str, str, int]], after: int) -> Chart:
    """Returns a waterfall chart. Its series are an invisible base, totals, rises and falls."""

    def total(name: str, nanos: int) -> list[Value | None]:
        return [None, Value(nanos, f"{name}: {dollars(nanos)}"), None, None]

    columns, level = [total("Before", before)], before
    for name, _, nanos in parts:
        step = Value(abs(nanos), f"{name}: {dollars(nanos, signed=True)}")
        base = Value(max(0, min(level, level + nanos)), "")
        columns.append([base, None, step if nanos > 0 else None, step if nanos < 0 else None])
        level += nanos
    columns.append(total("After", after))
    long = ["Before", *(name for name, _, _ in parts), "After"]
    brief = ["Before", *(name for _, name, _ in parts), "After"]
    return Chart(long, list(zip(*columns, strict=True)), brief)
