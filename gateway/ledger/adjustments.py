"""Rows are never changed. A correction is a row of its own that holds the difference."""

from collections.abc import Sequence
from decimal import Decimal

from msgspec.structs import replace

from gateway.catalog.pricing import Bill, Charge
from gateway.catalog.usage import Tokens
from gateway.database.tables import TOKEN_COUNTS
from gateway.ledger.row import Row, usage_fields
from gateway.money import to_nanos, usd

_NO_LEVER = dict.fromkeys(("lever", "baseline_nanos", "failed_check"))


def adjustment(row: Row, tokens: Tokens, bill: Bill) -> Row:
    """What brings `row` to this usage. Its lines take back the old ones, and add the new."""
    true = usage_fields(tokens, bill)
    unpriced = bill.cost_nanos is None and row.cost_nanos is None
    return replace(
        row,
        id=f"{row.id}-corrected",
        kind="adjustment",
        corrects=row.id,
        estimated=False,
        **_NO_LEVER,
        **{name: true[name] - getattr(row, name) for name in TOKEN_COUNTS},
        cost_nanos=None if unpriced else (bill.cost_nanos or 0) - (row.cost_nanos or 0),
        charges=[*map(_taken_back, row.charges), *bill.charges],
    )


def repricing(
    row: Row, number: int, lines: Sequence[Charge], cost_nanos: int | None, bill: Bill
) -> Row:
    """What brings `row` from these lines and this cost to another bill for the same usage."""
    return replace(
        row,
        id=f"{row.id}-repriced-{number}",
        kind="adjustment",
        corrects=row.id,
        **dict.fromkeys((*TOKEN_COUNTS, "overrun_nanos"), 0),
        **dict.fromkeys(("estimated", "cut_short"), False),
        **dict.fromkeys(("response_id", "latency_ms", "ttft_ms")),
        **_NO_LEVER,
        cost_nanos=(bill.cost_nanos or 0) - (cost_nanos or 0),
        first_price=cost_nanos is None,
        charges=[*map(_taken_back, lines), *bill.charges],
    )


def _taken_back(line: Charge) -> Charge:
    cost = line.cost_usd and usd(-to_nanos(Decimal(line.cost_usd)))
    return replace(line, quantity=-line.quantity, cost_usd=cost)
