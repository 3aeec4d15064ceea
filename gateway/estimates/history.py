"""How long a model's latest calls took, by the ledger."""

import asyncio
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import sqlalchemy as sa

from gateway.config.loader import Target
from gateway.estimates.latency import Curve, Size
from gateway.ledger.rollups import QUARTER_S
from gateway.storage.limited import LimitedDatabase
from gateway.storage.tables import ledger_rows, rollups

MOST_CALLS = 1_000
REMEMBERED = timedelta(days=30)

_MOST_QUARTERS = 96


class LatencyHistory(NamedTuple):
    whole: Curve | None = None
    first_token: Curve | None = None


async def history_of(database: LimitedDatabase, target: Target) -> LatencyHistory:
    """Rollups say when it was last used, so a rare model costs no search through other rows."""
    row, own = ledger_rows.c, target._asdict() | {"status": "ok"}
    since_s = int((datetime.now(UTC) - REMEMBERED).timestamp())
    quarters = sa.select(rollups.c.start_s).filter_by(span_s=QUARTER_S, **own).distinct()
    quarters = quarters.where(rollups.c.start_s >= since_s).order_by(rollups.c.start_s.desc())
    counts = row.input_tokens, row.cache_read_tokens, row.output_tokens
    latest = sa.select(row.latency_ms, row.ttft_ms, *counts).filter_by(estimated=False, **own)
    latest = latest.where(row.latency_ms.is_not(None)).order_by(row.started_at.desc())
    calls: list[tuple[int, int | None, Size]] = []
    async with database.read() as connection:
        for start_s in await connection.scalars(quarters.limit(_MOST_QUARTERS)):
            start, end = (datetime.fromtimestamp(start_s + s, UTC) for s in (0, QUARTER_S))
            query = latest.where(row.started_at >= start, row.started_at < end)
            found = await connection.execute(query.limit(MOST_CALLS - len(calls)))
            calls += [(ms, first_ms, Size(*size)) for ms, first_ms, *size in found]
            if len(calls) >= MOST_CALLS:
                break
    whole = [(size, ms) for ms, _, size in calls]
    first = [(size._replace(output=0), ms) for _, ms, size in calls if ms is not None]
    return await asyncio.to_thread(lambda: LatencyHistory(Curve.fit(whole), Curve.fit(first)))
