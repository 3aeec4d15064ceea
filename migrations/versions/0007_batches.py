"""Batches, their lines that await a result, and whose each file at a provider is."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"

_INSTANT = sa.DateTime(timezone=True)


def _texts(*names: str) -> list[sa.Column[str]]:
    return [sa.Column(name, sa.Text, nullable=False) for name in names]


def upgrade() -> None:
    op.create_table(
        "batches",
        sa.Column("id", sa.Text, primary_key=True),
        *_texts("team", "provider", "kind", "held", "description"),
        *(sa.Column(name, sa.Text) for name in ("remote_id", "given_file_id", "sent_file_id")),
        sa.Column("created_at", _INSTANT, nullable=False),
        sa.Column("due_at", _INSTANT),
    )
    op.create_index("batches_by_remote_id", "batches", ["remote_id"])
    op.create_index("batches_by_team", "batches", ["team", "created_at"])
    op.create_index("batches_by_due", "batches", ["due_at"])
    op.create_table(
        "batch_lines",
        *(sa.Column(name, sa.Text, primary_key=True) for name in ("batch_id", "line_key")),
        *_texts("in_doubt"),
    )
    op.create_table(
        "provider_files",
        sa.Column("id", sa.Text, primary_key=True),
        *_texts("team", "provider", "purpose", "description"),
        sa.Column("batch_id", sa.Text),
        sa.Column("created_at", _INSTANT, nullable=False),
        sa.Column("expires_at", _INSTANT),
    )
    op.create_index("provider_files_by_team", "provider_files", ["team", "created_at"])
