"""Sums of the ledger's rows, by UTC quarter of an hour and by UTC day.

Every time zone's midnight falls on a quarter of an hour, so any period can be read from these.
"""

import hashlib
from collections.abc import Iterable
from typing import Any

import msgspec
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncConnection

from gateway.database.connection import upsert
from gateway.database.tables import ROLLUP_DIMENSIONS, ROLLUP_SUMS, TOKEN_COUNTS, rollups
from gateway.ledger.row import Row
from gateway.periods import Window

QUARTER_S = 900
DAY_S = 86_400


Buckets = dict[tuple[int, int, tuple[str, ...]], list[int]]
"""ROLLUP_SUMS by span, start and dimensions."""


def tally(buckets: Buckets, at_s: int, dimensions: tuple[str, ...], sums: list[int]) -> None:
    for span_s in (QUARTER_S, DAY_S):
        key = span_s, at_s - at_s % span_s, dimensions
        so_far = buckets.get(key)
        buckets[key] = [a + b for a, b in zip(so_far, sums, strict=True)] if so_far else sums


async def add_to_rollups(connection: AsyncConnection, rows: Iterable[Row]) -> None:
    buckets: Buckets = {}
    for row in rows:
        dimensions = tuple(getattr(row, name) for name in ROLLUP_DIMENSIONS)
        tally(buckets, int(row.started_at.timestamp()), dimensions, _sums(row))
    await add_buckets(connection, buckets)


async def add_buckets(connection: AsyncConnection, buckets: Buckets) -> None:
    if not buckets:
        return
    insert = upsert(connection, rollups)
    added = {name: rollups.c[name] + insert.excluded[name] for name in ROLLUP_SUMS}
    # In a fixed order, so that two writers cannot deadlock.
    values = [_values(*key, sums) for key, sums in sorted(buckets.items())]
    await connection.execute(
        insert.on_conflict_do_update(index_elements=list(rollups.primary_key), set_=added), values
    )


def covering(window: Window) -> sa.ColumnElement[bool]:
    """The fewest buckets that make up a window: whole days, and quarters at its two edges."""

    def between(span_s: int, start_s: int, end_s: int) -> sa.ColumnElement[bool]:
        column = rollups.c.start_s
        return sa.and_(rollups.c.span_s == span_s, column >= start_s, column < end_s)

    start_s, end_s = int(window.start.timestamp()), int(window.end.timestamp())
    days_start_s = min(start_s + -start_s % DAY_S, end_s)
    days_end_s = max(end_s - end_s % DAY_S, days_start_s)
    return sa.or_(
        between(QUARTER_S, start_s, days_start_s),
        between(DAY_S, days_start_s, days_end_s),
        between(QUARTER_S, days_end_s, end_s),
    )


def _sums(row: Row) -> list[int]:
    """In the order of ROLLUP_SUMS."""
    return [
        int(row.kind == "usage"),
        *(getattr(row, name) for name in TOKEN_COUNTS),
        row.cost_nanos or 0,
        int(row.cost_nanos is None and row.kind == "usage"),
        int(row.estimated),
        int(row.cut_short),
        row.overrun_nanos,
    ]


def _values(
    span_s: int, start_s: int, dimensions: tuple[str, ...], sums: list[int]
) -> dict[str, Any]:
    series = hashlib.blake2b(msgspec.json.encode(dimensions), digest_size=16).hexdigest()
    named = zip((*ROLLUP_DIMENSIONS, *ROLLUP_SUMS), (*dimensions, *sums), strict=True)
    return {"span_s": span_s, "start_s": start_s, "series": series, **dict(named)}
