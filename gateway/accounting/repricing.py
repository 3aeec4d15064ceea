"""Prices past rows again at today's knowledge of their day's rates, as adjustment rows."""

import secrets
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace
from sqlalchemy.ext.asyncio import AsyncConnection

from gateway.catalog.models import Catalog
from gateway.catalog.pricing import STATED, Bill, Charge, Item, price, tokens_in
from gateway.catalog.usage import Terms
from gateway.config.loader import Target
from gateway.database.audit_log import Actor, acting_as, record
from gateway.database.connection import Database, lock
from gateway.database.tables import ledger_rows
from gateway.ledger.adjustments import repricing
from gateway.ledger.roster import check_in, close_gateway
from gateway.ledger.row import Row
from gateway.ledger.storage import store_rows
from gateway.money import usd
from gateway.periods import Window

_PAGE_ROWS = 1_000
_REPRICING_LOCK = 0x7467_0004
_REGIONS = ("us",)


class Selection(NamedTuple):
    window: Window
    """Of when the calls were made."""
    providers: Sequence[str]
    """Only those that the config has, since it has no prices for any other."""
    model: str | None = None


@dataclass
class Change:
    calls: int = 0
    before_nanos: int = 0
    change_nanos: int = 0
    were_unpriced: int = 0


Changes = dict[tuple[str, str], Change]
"""By provider and model."""


async def reprice(
    database: Database,
    catalog: Catalog,
    which: Selection,
    apply_as: Actor | None = None,
) -> Changes:
    """Without an actor it only says what would change. It can be stopped, and run again."""
    changes: Changes = defaultdict(Change)
    # It numbers its rows as a gateway would, so that running gateways add them to their counters.
    writer, sequence = Path(f"reprice-{secrets.token_hex(6)}"), 0
    async for histories in _histories(database, which):
        due = [(each, row) for each in histories if (row := _adjustment(catalog, each))]
        if apply_as and due:
            async with database.write() as connection:
                await acting_as(connection, apply_as)
                due = await _not_yet_made(connection, due)
                await _store(connection, writer, sequence, [row for _, row in due])
            sequence += len(due)
        for history, row in due:
            change = changes[row.provider, row.model]
            change.calls += 1
            change.before_nanos += sum(each.cost_nanos or 0 for each in history)
            change.change_nanos += row.cost_nanos or 0
            change.were_unpriced += bool(row.first_price)
    return dict(changes)


async def _histories(database: Database, which: Selection) -> AsyncIterator[list[list[Row]]]:
    """Pages of attempts, each with its adjustments in order. Those have the same time as it."""
    column, window = ledger_rows.c, which.window
    query = sa.select(ledger_rows).where(
        column.provider.in_(which.providers), column.status != "refused"
    )
    query = query.where(column.model == which.model) if which.model else query
    later = column.started_at >= window.start
    while True:
        async with database.read() as connection:
            times = query.with_only_columns(column.started_at).where(
                later, column.started_at < window.end
            )
            page = (
                await connection.scalars(times.order_by(column.started_at).limit(_PAGE_ROWS))
            ).all()
            if not page:
                return
            found = await connection.execute(query.where(later, column.started_at <= page[-1]))
            stored = sorted(
                found.mappings(),
                key=lambda r: (r["corrects"] or r["id"], bool(r["corrects"]), r["recorded_at"]),
            )
        rows = (
            msgspec.convert({n: each[n] for n in Row.__struct_fields__}, Row) for each in stored
        )
        yield [list(group) for _, group in groupby(rows, key=lambda row: row.corrects or row.id)]
        later = column.started_at > page[-1]


def _adjustment(catalog: Catalog, history: Sequence[Row]) -> Row | None:
    """None where the price stands, or where there is no better one."""
    row = history[0]
    lines = [line for line in history[-1].charges if line.quantity > 0]
    costs = [each.cost_nanos for each in history if each.cost_nanos is not None]
    tariff = catalog.facts(Target(row.provider, row.model)).tariff
    is_stated = any(line.class_ == STATED for line in lines)
    if row.kind != "usage" or (is_stated and not tariff.is_configured(row.started_at)):
        return None
    if _was_waived(row, lines) or (bill := _bill(catalog, row, lines, row.region)) is None:
        return None
    # A row from before regions were recorded shows its region only by its price.
    same = [bill, *(_bill(catalog, row, lines, each) for each in _REGIONS if row.region is None)]
    if costs and any(each and each.cost_nanos == sum(costs) for each in same):
        return None
    return repricing(row, len(history), lines, sum(costs) if costs else None, bill)


def _was_waived(row: Row, lines: Sequence[Charge]) -> bool:
    is_free = all(line.rate == "0" for line in lines)
    return is_free and not row.output_tokens and row.api != "openai-embeddings"


def _bill(catalog: Catalog, row: Row, lines: Sequence[Charge], region: str | None) -> Bill | None:
    """Each model's lines at its own rates. One with none has the answering model's."""
    is_fast = row.service_tier == "fast"
    terms = Terms(None if is_fast else row.service_tier, "fast" if is_fast else None, region)
    items: list[Item] = []
    for model, part in _by_call(line for line in lines if line.class_ != STATED):
        tokens = tokens_in(part, 0 if items else row.reasoning_tokens)
        rates = next(
            (
                found
                for name in (model, row.model)
                if (found := _rates(catalog, row, name, terms, tokens.input))
            ),
            {},
        )
        items.append(Item(model, tokens, rates))
    bill = price(items)
    return bill if items and bill.cost_nanos is not None else None


def _rates(catalog: Catalog, row: Row, model: str, terms: Terms, length: int) -> Mapping[str, int]:
    return catalog.facts(Target(row.provider, model)).tariff.rates(row.started_at, terms, length)


def _by_call(lines: Iterable[Charge]) -> Iterator[tuple[str, list[Charge]]]:
    """The answer's lines, and then each sub-call's, which begin with another model or a repeat."""
    part: list[Charge] = []
    for line in lines:
        if part and (line.model != part[0].model or any(line.class_ == p.class_ for p in part)):
            yield part[0].model, part
            part = []
        part.append(line)
    if part:
        yield part[0].model, part


async def _not_yet_made(
    connection: AsyncConnection, due: list[tuple[list[Row], Row]]
) -> list[tuple[list[Row], Row]]:
    """Someone else may be repricing the same rows."""
    await lock(connection, _REPRICING_LOCK)
    ids = ledger_rows.c.id
    made = set(await connection.scalars(sa.select(ids).where(ids.in_([row.id for _, row in due]))))
    return [(history, row) for history, row in due if row.id not in made]


async def _store(connection: AsyncConnection, writer: Path, after: int, rows: list[Row]) -> None:
    if not rows:
        return
    await check_in(connection, writer)
    numbered = enumerate(rows, after + 1)
    await store_rows(
        connection, [replace(r, gateway_id=writer.name, sequence=n) for n, r in numbered]
    )
    await close_gateway(connection, writer.name)
    times = sorted(row.started_at for row in rows)
    await record(
        connection,
        "ledger.reprice",
        f"{times[0]:%Y-%m-%d} to {times[-1]:%Y-%m-%d}",
        rows=len(rows),
        change_usd=usd(sum(row.cost_nanos or 0 for row in rows)),
    )
