"""What a policy knew of each call, and what it decided."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import JSONB

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    for name in ("facts", "decision"):
        op.add_column("ledger_rows", sa.Column(name, sa.JSON().with_variant(JSONB(), "postgresql")))
