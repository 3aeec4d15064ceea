"""One slice of the ledger, split by one field: its largest parts, the rest, and their latency."""

from collections import defaultdict
from collections.abc import Sequence

import msgspec
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncConnection

from gateway.ledger.sums import Totals, grouped
from gateway.periods import Window
from gateway.reports.formats import Figures
from gateway.reports.rows import Only, page_of_rows

MOST_PARTS = 100
LATENCY_SAMPLE = 2_000


class Latency(msgspec.Struct):
    """The latency of the answered calls among the slice's latest rows."""

    calls: int
    median_ms: int
    p95_ms: int
    median_ttft_ms: int | None


class Part(msgspec.Struct):
    value: str
    name: str
    """The value for display. For a key's id, it is the key's name."""
    figures: Figures
    latency: Latency | None


class Breakdown(msgspec.Struct):
    by: str
    figures: Figures
    latency: Latency | None
    parts: list[Part]
    """The most expensive first."""
    others: Figures | None


async def breakdown(connection: AsyncConnection, by: str, window: Window, only: Only) -> Breakdown:
    total = sum((t for _, t in await grouped(connection, [], window, only, booked=True)), Totals())
    fields = [by, "key"] if by == "key_id" else [by]
    groups = await grouped(connection, fields, window, only, booked=True, most_expensive=MOST_PARTS)
    columns = {by, "started_at", "kind", "status", "latency_ms", "ttft_ms"}
    latest = await page_of_rows(connection, window, only, LATENCY_SAMPLE, columns=sorted(columns))
    answered = [row for row in latest if (row["kind"], row["status"]) == ("usage", "ok")]
    samples: defaultdict[str, list[sa.RowMapping]] = defaultdict(list)
    for row in answered:
        samples[row[by]].append(row)
    parts = [Part(n[0], n[-1], Figures.of(totals), _latency(samples[n[0]])) for n, totals in groups]
    rest = total - sum((totals for _, totals in groups), Totals())
    others = Figures.of(rest) if rest != Totals() else None
    return Breakdown(by, Figures.of(total), _latency(answered), parts, others)


def _latency(rows: Sequence[sa.RowMapping]) -> Latency | None:
    whole, first = (
        sorted(r[n] for r in rows if r[n] is not None) for n in ("latency_ms", "ttft_ms")
    )
    if not whole:
        return None
    median, p95 = (whole[-(-len(whole) * percent // 100) - 1] for percent in (50, 95))
    return Latency(len(whole), median, p95, first[(len(first) - 1) // 2] if first else None)
