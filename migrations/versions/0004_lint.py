"""The lint's findings, and the key of its hashes."""

import secrets

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    names = ("team", "feature", "model", "rule", "path", "kind")
    sums = ("calls", "tokens_lost", "lost_nanos", "unpriced_calls")
    op.create_table(
        "lint_findings",
        sa.Column("start_s", sa.BigInteger, primary_key=True),
        sa.Column("series", sa.Text, primary_key=True),
        *(sa.Column(name, sa.Text, nullable=False) for name in names),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in sums),
    )
    key = op.create_table("lint_key", sa.Column("secret", sa.Text, nullable=False))
    op.bulk_insert(key, [{"secret": secrets.token_hex(32)}])
