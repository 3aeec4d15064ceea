"""The ids of stored responses, and the list of background ones that are not yet charged."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("ledger_rows", sa.Column("response_id", sa.Text))
    has_one = sa.text("response_id IS NOT NULL")
    op.create_index(
        "ledger_rows_by_response",
        "ledger_rows",
        ["response_id"],
        sqlite_where=has_one,
        postgresql_where=has_one,
    )
    op.create_table(
        "background_responses",
        sa.Column("row_id", sa.Text, primary_key=True),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("response_id", "team", "provider")),
        sa.Column("model", sa.Text, nullable=False),
        sa.Column("due_at", sa.DateTime(timezone=True), nullable=False),
    )
    op.create_index("background_responses_by_id", "background_responses", ["response_id"])
