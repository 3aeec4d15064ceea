"""The tables as they are today. `migrations/` is how a database gets here."""

from datetime import UTC, datetime

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB


class Instant(sa.TypeDecorator[datetime]):
    """A moment in UTC. SQLite would otherwise hand it back with no zone."""

    impl = sa.DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and value.astimezone(UTC)

    def process_result_value(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


_JSON = sa.JSON().with_variant(JSONB(), "postgresql")

TOKEN_COUNTS = (
    "input_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "output_tokens",
    "reasoning_tokens",
)
ROLLUP_DIMENSIONS = ("team", "key_id", "key", "feature", "provider", "model", "status")
ROLLUP_SUMS = (
    "requests",
    *TOKEN_COUNTS,
    "cost_nanos",
    "unpriced_requests",
    "estimated_requests",
    "cut_short_requests",
    "overrun_nanos",
)

metadata = sa.MetaData()

teams = sa.Table(
    "teams",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("folded_name", sa.Text, nullable=False),
    sa.Column("created_at", Instant, nullable=False),
    sa.UniqueConstraint("folded_name", name="teams_folded_name"),
)

keys = sa.Table(
    "api_keys",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("digest", sa.Text, nullable=False),
    sa.Column("label", sa.Text, nullable=False),
    sa.Column("team", sa.Text, sa.ForeignKey("teams.name", name="api_keys_team")),
    sa.Column("role", sa.Text, nullable=False),
    sa.Column("created_at", Instant, nullable=False),
    sa.Column("expires_at", Instant),
    sa.Column("revoked_at", Instant),
    sa.UniqueConstraint("digest", name="api_keys_digest"),
)

budgets = sa.Table(
    "budgets",
    metadata,
    sa.Column("team", sa.Text, sa.ForeignKey("teams.name", name="budgets_team"), primary_key=True),
    sa.Column("period", sa.Text, primary_key=True),
    sa.Column("unit", sa.Text, primary_key=True),
    sa.Column("hard", sa.Boolean, primary_key=True),
    sa.Column("amount", sa.BigInteger, nullable=False),
)

# One row. It rises with each change to teams, keys or budgets, so that gateways can poll it.
directory_version = sa.Table(
    "directory_version", metadata, sa.Column("version", sa.BigInteger, nullable=False)
)

# Rows name their team and key with no foreign key: nothing may stop a row from being stored.
ledger_rows = sa.Table(
    "ledger_rows",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("corrects", sa.Text),
    sa.Column("request_id", sa.Text, nullable=False),
    sa.Column("attempt", sa.Integer, nullable=False),
    sa.Column("started_at", Instant, nullable=False),
    sa.Column("recorded_at", Instant, nullable=False),
    *(sa.Column(name, sa.Text, nullable=False) for name in ROLLUP_DIMENSIONS),
    *(sa.Column(name, sa.Text, nullable=False) for name in ("user", "run", "api")),
    sa.Column("tags", _JSON, nullable=False),
    sa.Column("requested_model", sa.Text, nullable=False),
    sa.Column("error", sa.Text),
    sa.Column("estimated", sa.Boolean, nullable=False),
    *(sa.Column(name, sa.BigInteger, nullable=False) for name in TOKEN_COUNTS),
    sa.Column("cost_nanos", sa.BigInteger),
    sa.Column("overrun_nanos", sa.BigInteger, nullable=False),
    sa.Column("charges", _JSON, nullable=False),
    sa.Column("service_tier", sa.Text),
    sa.Column("provider_request_id", sa.Text),
    sa.Column("max_tokens", sa.BigInteger),
    sa.Column("cut_short", sa.Boolean, nullable=False),
    sa.Column("latency_ms", sa.BigInteger),
    sa.Column("ttft_ms", sa.BigInteger),
    sa.Index("ledger_rows_by_time", "started_at", "id"),
    sa.Index("ledger_rows_by_user", "user", "started_at"),
    sa.Index("ledger_rows_by_run", "run", "started_at"),
)

rollups = sa.Table(
    "ledger_rollups",
    metadata,
    sa.Column("span_s", sa.Integer, primary_key=True),
    sa.Column("start_s", sa.BigInteger, primary_key=True),
    # A digest of the dimensions. Together they can pass PostgreSQL's limit for an index entry.
    sa.Column("series", sa.Text, primary_key=True),
    *(sa.Column(name, sa.Text, nullable=False) for name in ROLLUP_DIMENSIONS),
    *(sa.Column(name, sa.BigInteger, nullable=False) for name in ROLLUP_SUMS),
)
