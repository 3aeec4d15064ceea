"""Inserts a batch of rows in each database's fastest way. SQLAlchemy's costs several times more."""

from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cache
from operator import attrgetter

import msgspec
import sqlalchemy as sa
from sqlalchemy.dialects import postgresql
from sqlalchemy.ext.asyncio import AsyncConnection

from gateway.ledger.row import COLUMNS, Row
from gateway.storage.tables import ledger_rows

_TIMES = ("started_at", "recorded_at", "booked_at")
_DOCUMENTS = tuple(column.name for column in ledger_rows.c if isinstance(column.type, sa.JSON))
_PLAIN = tuple(name for name in COLUMNS if name not in (*_TIMES, *_DOCUMENTS))
_NAMES = (*_TIMES, *_PLAIN, *_DOCUMENTS)
_INSERT = "INSERT INTO ledger_rows ({})".format(", ".join(f'"{name}"' for name in _NAMES))
_INTO_SQLITE = f"{_INSERT} VALUES ({', '.join('?' * len(_NAMES))}) ON CONFLICT DO NOTHING"
_NEWEST = sa.text("SELECT id FROM ledger_rows ORDER BY rowid DESC LIMIT :count")

_plain, _documents = attrgetter(*_PLAIN), attrgetter(*_DOCUMENTS)
_encode = msgspec.json.Encoder().encode


async def insert_rows(
    connection: AsyncConnection,
    rows: Sequence[Row],
    recorded: datetime | None,
    opens: datetime | None = None,
) -> Sequence[str]:
    """Returns the ids that were new. `opens` is the start of the first month that is not closed.

    With no `recorded`, each is taken to have been recorded as it started.
    """
    embedded = connection.dialect.name == "sqlite"

    def text(moment: datetime) -> str:
        written = moment.astimezone(UTC).isoformat(" ", "microseconds")
        return written.removesuffix("+00:00") if embedded else written

    recorded_at, booked_at, values = recorded and text(recorded), opens and text(opens), []
    for row in rows:
        started_at, is_late = text(row.started_at), opens and row.started_at < opens
        times = started_at, recorded_at or started_at, booked_at if is_late else None
        documents = (
            map(bytes.decode, map(_encode, _documents(row))) if embedded else _documents(row)
        )
        values.append((*times, *_plain(row), *documents))
    if not embedded:
        return (
            await connection.scalars(_into_postgres(), {"rows": _encode(values).decode()})
        ).all()
    count = (await connection.exec_driver_sql(_INTO_SQLITE, values)).rowcount
    if count == len(rows):
        return [row.id for row in rows]
    return (await connection.scalars(_NEWEST, {"count": count})).all()


@cache
def _into_postgres() -> sa.TextClause:
    """The batch is one JSON document, so one prepared statement serves every size."""
    dialect = postgresql.dialect()  # type: ignore[no-untyped-call]
    kinds = [ledger_rows.c[name].type.compile(dialect) for name in _NAMES]
    values = ", ".join(f"CAST(value ->> {at} AS {kind})" for at, kind in enumerate(kinds))
    source = "jsonb_array_elements(CAST(CAST(:rows AS text) AS jsonb))"
    return sa.text(f"{_INSERT} SELECT {values} FROM {source} ON CONFLICT DO NOTHING RETURNING id")
