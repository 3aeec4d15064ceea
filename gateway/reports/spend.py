"""Spend over a time, grouped by who and what it was for."""

import re
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import astuple, dataclass
from datetime import UTC, datetime, tzinfo
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncConnection

from gateway.database.tables import ROLLUP_DIMENSIONS, ROLLUP_SUMS, ledger_rows, rollups
from gateway.ledger.rollups import QUARTER_S, covering
from gateway.periods import Period, Window, window_at
from gateway.text import TAG_NAME, suggest

_TIMES = ("day", "week", "month")
_FROM_ROWS = ("user", "run", "api", "requested_model")
GROUPINGS = (*ROLLUP_DIMENSIONS, *_FROM_ROWS, *_TIMES)


@dataclass(frozen=True)
class Totals:
    """In the order of ROLLUP_SUMS."""

    requests: int = 0
    input_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0
    cost_nanos: int = 0
    unpriced_requests: int = 0
    estimated_requests: int = 0
    cut_short_requests: int = 0
    overrun_nanos: int = 0

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    @property
    def cache_hit_rate(self) -> float | None:
        """The share of input tokens that were read from a cache."""
        return self.cache_read_tokens / self.input_tokens if self.input_tokens > 0 else None

    @property
    def known_cost_nanos(self) -> int | None:
        """None where $0 would only mean that nothing had a price."""
        return None if self.unpriced_requests and not self.cost_nanos else self.cost_nanos


@dataclass(frozen=True)
class Report:
    by: Sequence[str]
    rows: list[tuple[tuple[str, ...], Totals]]
    total: Totals


def parse_groupings(text: str) -> list[str]:
    """From `team, model, tag:env`. Raises ValueError with the fix."""
    names = []
    for word in filter(None, re.split(r"[,\s]+", text)):
        kind, tagged, tag = word.partition(":")
        name = kind.lower().replace("-", "_")
        if name == "tag" and TAG_NAME.fullmatch(tag):
            names.append(f"tag:{tag}")
        elif name in GROUPINGS and not tagged:
            names.append(name)
        else:
            choices = f"Choose from {', '.join(GROUPINGS)} and tag:NAME."
            raise ValueError(f"Cannot group by {word!r}.{suggest(word, GROUPINGS)} {choices}")
    if sum(name in _TIMES for name in set(names)) > 1:
        raise ValueError("Group by only one of day, week and month.")
    return list(dict.fromkeys(names))


async def report(
    connection: AsyncConnection,
    by: Sequence[str],
    window: Window,
    zone: tzinfo,
    only: Mapping[str, str] | None = None,
) -> Report:
    """In order of time where grouped by it, and then the dearest first."""
    time = next((name for name in by if name in _TIMES), None)
    fields = [name for name in by if name != time]
    rows = []
    async for label, part in _parts(connection, time, window, zone):
        groups = await grouped(connection, fields, part, only)
        groups.sort(key=lambda group: (-group[1].cost_nanos, -group[1].requests, group[0]))
        for values, totals in groups:
            named = dict(zip(fields, values, strict=True))
            rows.append((tuple(named.get(name, label) for name in by), totals))
    return Report(by, rows, sum((totals for _, totals in rows), Totals()))


async def _parts(
    connection: AsyncConnection, time: str | None, window: Window, zone: tzinfo
) -> AsyncIterator[tuple[str, Window]]:
    """The days, weeks or months of a window that have any usage, each with its label."""
    if time is None:
        yield "", window
        return
    start = window.start
    while True:
        later = rollups.c.span_s == QUARTER_S, rollups.c.start_s >= int(start.timestamp())
        next_s = await connection.scalar(sa.select(sa.func.min(rollups.c.start_s)).where(*later))
        if next_s is None or next_s >= window.end.timestamp():
            return
        whole = window_at(datetime.fromtimestamp(next_s, UTC), Period(time), zone)
        label = whole.start.astimezone(zone).strftime("%Y-%m" if time == "month" else "%Y-%m-%d")
        yield label, Window(max(whole.start, start), min(whole.end, window.end))
        start = whole.end


async def grouped(
    connection: AsyncConnection,
    fields: Sequence[str],
    window: Window,
    only: Mapping[str, str] | None = None,
    rows_where: sa.ColumnElement[bool] | None = None,
) -> list[tuple[tuple[str, ...], Totals]]:
    """From the rollups, unless the grouping or a condition needs what only rows have."""
    only = only or {}
    if rows_where is None and all(name in ROLLUP_DIMENSIONS for name in (*fields, *only)):
        query = _from_rollups(fields, window).where(*(rollups.c[n] == v for n, v in only.items()))
    else:
        query = _from_rows(fields, window).where(*(ledger_rows.c[n] == v for n, v in only.items()))
    source = (query if rows_where is None else query.where(rows_where)).subquery()
    groups = list(source.c)[: len(fields)]
    sums = [sa.func.sum(source.c[name]) for name in ROLLUP_SUMS]
    rows = await connection.execute(sa.select(*groups, *sums).group_by(*groups))
    return [
        (tuple(row[: len(fields)]), Totals(*map(int, row[len(fields) :])))
        for row in rows
        if row[-1] is not None  # With no grouping and no rows, SQL still gives one.
    ]


def _from_rollups(fields: Sequence[str], window: Window) -> sa.Select[Any]:
    return sa.select(*(rollups.c[name] for name in (*fields, *ROLLUP_SUMS))).where(covering(window))


def _from_rows(fields: Sequence[str], window: Window) -> sa.Select[Any]:
    row = ledger_rows.c
    groups = [
        sa.func.coalesce(row.tags[name[4:]].as_string(), "") if ":" in name else row[name]
        for name in fields
    ]
    return sa.select(
        *(group.label(f"group_{index}") for index, group in enumerate(groups)), *summed_columns()
    ).where(row.started_at >= window.start, row.started_at < window.end)


def summed_columns() -> list[sa.ColumnElement[Any]]:
    """What one row adds to each of ROLLUP_SUMS."""
    row = ledger_rows.c
    derived = {
        "requests": sa.case((row.kind == "usage", 1), else_=0),
        "cost_nanos": sa.func.coalesce(row.cost_nanos, 0),
        "unpriced_requests": sa.case(
            (row.cost_nanos.is_(None) & (row.kind == "usage"), 1), else_=0
        ),
        "estimated_requests": sa.case((row.estimated, 1), else_=0),
        "cut_short_requests": sa.case((row.cut_short, 1), else_=0),
    }
    return [derived[name].label(name) if name in derived else row[name] for name in ROLLUP_SUMS]
