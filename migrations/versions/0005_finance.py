"""Closed months, cost centres, the outcomes of runs, the audit log and the console's sessions."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import JSONB

revision = "0005"
down_revision = "0004"

_JSON = sa.JSON().with_variant(JSONB(), "postgresql")
_INSTANT = sa.DateTime(timezone=True)


def _texts(*names: str) -> list[sa.Column[str]]:
    return [sa.Column(name, sa.Text, nullable=False) for name in names]


def upgrade() -> None:
    op.add_column("ledger_rows", sa.Column("region", sa.Text))
    op.add_column("ledger_rows", sa.Column("first_price", sa.Boolean))
    op.add_column("ledger_rows", sa.Column("booked_at", _INSTANT))
    late = sa.text("booked_at IS NOT NULL")
    op.create_index(
        "ledger_rows_by_booking",
        "ledger_rows",
        ["booked_at", "started_at", "id"],
        sqlite_where=late,
        postgresql_where=late,
    )
    op.create_index("ledger_rows_by_team", "ledger_rows", ["team", "started_at"])
    op.create_table(
        "closed_months",
        sa.Column("month", sa.Text, primary_key=True),
        sa.Column("ends_at", _INSTANT, nullable=False),
        sa.Column("closed_at", _INSTANT, nullable=False),
        *_texts("timezone", "closed_by"),
    )
    op.create_table(
        "cost_centres",
        sa.Column("team", sa.Text, primary_key=True),
        sa.Column("since", sa.Date, primary_key=True),
        *_texts("code"),
    )
    op.create_table(
        "run_outcomes",
        sa.Column("team", sa.Text, primary_key=True),
        sa.Column("run", sa.Text, primary_key=True),
        *_texts("outcome"),
        sa.Column("posted_at", _INSTANT, nullable=False),
    )
    op.create_table(
        "audit_log",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("at", _INSTANT, nullable=False),
        *_texts("actor", "via", "action", "subject"),
        sa.Column("details", _JSON, nullable=False),
    )
    op.create_table(
        "console_sessions",
        sa.Column("digest", sa.Text, primary_key=True),
        sa.Column("expires_at", _INSTANT, nullable=False),
        sa.Column("key_id", sa.Text),
        *_texts("name"),
        sa.Column("groups", _JSON, nullable=False),
    )
