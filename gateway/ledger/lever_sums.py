"""Sums of the rows that a lever is behind, by UTC quarter of an hour."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from sqlalchemy.ext.asyncio import AsyncConnection

from gateway.ledger.rollups import QUARTER_S, adding_to
from gateway.ledger.row import Row
from gateway.storage.tables import LEVER_SUMS, lever_sums

_ADD = adding_to(lever_sums, LEVER_SUMS)
_KEY = [column.name for column in lever_sums.primary_key]


async def add_to_lever_sums(connection: AsyncConnection, rows: Iterable[Row]) -> None:
    sums: defaultdict[tuple[int, str, str, str], Counter[str]] = defaultdict(Counter)
    for row in rows:
        if row.lever:
            start_s = int(row.started_at.timestamp()) // QUARTER_S * QUARTER_S
            sums[start_s, row.team, row.feature, row.lever].update(
                calls=int(row.baseline_nanos is not None),
                extra_calls=int(row.baseline_nanos is None),
                baseline_nanos=row.baseline_nanos or 0,
                cost_nanos=row.cost_nanos or 0,
            )
    if sums:  # In a fixed order, so that two writers cannot deadlock.
        values = [{**dict(zip(_KEY, key, strict=True)), **sums[key]} for key in sorted(sums)]
        await connection.execute(_ADD, values)
