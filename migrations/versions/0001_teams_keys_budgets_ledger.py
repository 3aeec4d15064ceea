"""Teams, keys, budgets, limits, gateways, alerts, and the ledger with its rollups."""

import secrets
from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import JSONB

revision = "0001"
down_revision = None

INSTANT = sa.DateTime(timezone=True)
JSON = sa.JSON().with_variant(JSONB(), "postgresql")
DIMENSIONS = "team key_id key feature provider model status"
TOKENS = "input_tokens cache_read_tokens cache_write_tokens output_tokens reasoning_tokens"


def required(kind: Any, names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names.split()]


def optional(kind: Any, names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind) for name in names.split()]


def upgrade() -> None:
    op.create_table(
        "teams",
        *required(sa.Text, "name folded_name"),
        *required(INSTANT, "created_at"),
        sa.PrimaryKeyConstraint("name", name="teams_pkey"),
        sa.UniqueConstraint("folded_name", name="teams_folded_name"),
    )
    op.create_table(
        "api_keys",
        *required(sa.Text, "id digest label role"),
        *optional(sa.Text, "team"),
        *required(INSTANT, "created_at"),
        *optional(INSTANT, "expires_at revoked_at"),
        sa.PrimaryKeyConstraint("id", name="api_keys_pkey"),
        sa.UniqueConstraint("digest", name="api_keys_digest"),
        sa.ForeignKeyConstraint(["team"], ["teams.name"], name="api_keys_team"),
    )
    op.create_table(
        "budgets",
        *required(sa.Text, "id team key_id feature provider model alias user run each period unit"),
        *required(sa.Boolean, "hard"),
        *required(sa.BigInteger, "amount meter_epoch"),
        *optional(JSON, "thresholds"),
        sa.PrimaryKeyConstraint("id", name="budgets_pkey"),
    )
    op.create_table(
        "rate_limits",
        *required(sa.Text, "team key_id rate"),
        *required(sa.BigInteger, "amount"),
        sa.PrimaryKeyConstraint("team", "key_id", "rate", name="rate_limits_pkey"),
    )
    installation = op.create_table(
        "installation", *required(sa.Text, "id"), *required(sa.BigInteger, "version")
    )
    op.bulk_insert(installation, [{"id": secrets.token_hex(6), "version": 0}])
    op.create_table(
        "gateways",
        *required(sa.Text, "id host journal timezone"),
        *required(INSTANT, "seen_at"),
        *optional(INSTANT, "closed_at"),
        *required(sa.BigInteger, "stored_sequence"),
        *optional(JSON, "audit"),
        sa.PrimaryKeyConstraint("id", name="gateways_pkey"),
    )
    op.create_table(
        "alerts",
        *required(sa.Text, "id destination"),
        *required(JSON, "event"),
        *required(INSTANT, "raised_at"),
        *required(sa.Integer, "tries"),
        *optional(INSTANT, "due_at delivered_at"),
        sa.PrimaryKeyConstraint("id", "destination", name="alerts_pkey"),
    )
    op.create_index("alerts_by_due", "alerts", ["due_at"])

    op.create_table(
        "ledger_rows",
        *required(sa.Text, "id kind request_id gateway_id"),
        *required(sa.Integer, "attempt"),
        *required(INSTANT, "started_at recorded_at"),
        *required(sa.Text, f"{DIMENSIONS} user run api requested_model"),
        *required(JSON, "tags charges"),
        *required(sa.Boolean, "estimated cut_short"),
        *required(sa.BigInteger, f"{TOKENS} overrun_nanos sequence"),
        *optional(sa.BigInteger, "cost_nanos max_tokens latency_ms ttft_ms"),
        *optional(sa.Text, "corrects error service_tier provider_request_id"),
        sa.PrimaryKeyConstraint("id", name="ledger_rows_pkey"),
    )
    op.create_index("ledger_rows_by_gateway", "ledger_rows", ["gateway_id", "sequence"])
    op.create_index("ledger_rows_by_time", "ledger_rows", ["started_at", "id"])
    op.create_index("ledger_rows_by_user", "ledger_rows", ["user", "started_at"])
    op.create_index("ledger_rows_by_run", "ledger_rows", ["run", "started_at"])
    op.create_table(
        "ledger_rollups",
        *required(sa.Integer, "span_s"),
        *required(sa.BigInteger, "start_s"),
        *required(sa.Text, f"series {DIMENSIONS}"),
        *required(sa.BigInteger, f"requests {TOKENS} cost_nanos overrun_nanos"),
        *required(sa.BigInteger, "unpriced_requests estimated_requests cut_short_requests"),
        sa.PrimaryKeyConstraint("span_s", "start_s", "series", name="ledger_rollups_pkey"),
    )
