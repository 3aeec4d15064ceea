"""The lever behind a row, and what each lever has saved."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column("ledger_rows", sa.Column("lever", sa.Text))
    op.add_column("ledger_rows", sa.Column("baseline_nanos", sa.BigInteger))
    op.add_column("ledger_rows", sa.Column("failed_check", sa.Text))
    sums = ("calls", "extra_calls", "baseline_nanos", "cost_nanos")
    op.create_table(
        "lever_sums",
        sa.Column("start_s", sa.BigInteger, primary_key=True),
        *(sa.Column(name, sa.Text, primary_key=True) for name in ("team", "feature", "lever")),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in sums),
    )
