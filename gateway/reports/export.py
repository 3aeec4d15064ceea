"""The ledger's rows as JSON Lines, streamed."""

from typing import BinaryIO

import msgspec
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncConnection

from gateway.database.tables import ledger_rows
from gateway.money import usd
from gateway.periods import Window

_BATCH_ROWS = 1_000
_encode_lines = msgspec.json.Encoder().encode_lines

FIELDS = (
    *("request_id", "attempt", "started_at", "team", "key", "user", "feature", "run", "tags"),
    *("api", "requested_model", "provider", "model", "status", "error", "estimated"),
    *("input_tokens", "cache_read_tokens", "cache_write_tokens", "output_tokens"),
    *("reasoning_tokens", "cost_usd", "overrun_usd", "max_tokens", "cut_short"),
    *("latency_ms", "ttft_ms", "id", "kind", "corrects", "recorded_at", "key_id"),
    *("provider_request_id", "response_id", "service_tier", "charges"),
    *("policy_version", "rules", "failed_rules", "shadow", "facts"),
)


async def export_jsonl(connection: AsyncConnection, window: Window, output: BinaryIO) -> None:
    """Oldest first."""
    started = ledger_rows.c.started_at
    query = sa.select(ledger_rows).where(started >= window.start, started < window.end)
    query = query.order_by(started, ledger_rows.c.id).execution_options(yield_per=_BATCH_ROWS)
    async with connection.stream(query) as result:
        async for batch in result.mappings().partitions():
            output.write(_encode_lines([_exported(row) for row in batch]))


def _exported(row: sa.RowMapping) -> dict[str, object]:
    cost, decision = row["cost_nanos"], row["decision"] or {}
    written = {
        "policy_version": decision.get("version"),
        "rules": decision.get("rules", []),
        "failed_rules": decision.get("failed", []),
        "shadow": decision.get("shadow", {}),
        "cost_usd": None if cost is None else usd(cost),
        "overrun_usd": usd(row["overrun_nanos"]),
        "started_at": f"{row['started_at']:%Y-%m-%dT%H:%M:%S.%fZ}",
        "recorded_at": f"{row['recorded_at']:%Y-%m-%dT%H:%M:%S.%fZ}",
    }
    return {name: written[name] if name in written else row[name] for name in FIELDS}
