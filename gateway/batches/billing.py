"""The row of one line of a batch, from its result."""

from functools import cache

import msgspec
from msgspec.structs import replace

from gateway.catalog.models import Catalog
from gateway.catalog.pricing import Bill
from gateway.catalog.usage import BATCH, Terms, Tokens
from gateway.config.loader import Target
from gateway.dialects.base import Request
from gateway.dialects.batches import Result
from gateway.dialects.body import Body
from gateway.dialects.known import DIALECTS, least_prompt
from gateway.ledger.row import Row, overrun, usage_fields
from gateway.text import as_label


def final_row(catalog: Catalog, in_doubt: Row, result: Result) -> Row:
    """At the prices of the moment when the batch was submitted."""
    row = replace(in_doubt, provider_request_id=as_label(result.request_id) or None)
    if result.reply is None:
        return _free(row, result.error)
    request = _any_request(row.api)
    tracker = request.dialect.tracker(request)
    tracker.read_reply(result.reply)
    if tracker.usage is None:  # Its worst case stands, as an estimate.
        return _free(row, "provider_error") if tracker.failed else replace(row, status="ok")
    usage, model = tracker.usage, catalog.model(Target(row.provider, row.model))
    region = usage.terms.region
    priced, standard = (
        catalog.price(model, replace(usage, terms=Terms(tier, region)), row.started_at)
        for tier in (BATCH, None)
    )
    if priced.bill.cost_nanos is None and row.held_nanos:
        return replace(row, status="ok")  # Under a hard budget, no price never means free.
    asked_cap = row.facts.max_tokens if row.facts else 0
    return replace(
        row,
        status="error" if tracker.failed else "ok",
        error="provider_error" if tracker.failed else None,
        estimated=priced.guessed,
        overrun_nanos=overrun(row.held_nanos, priced.bill),
        price_version=catalog.price_version,
        region=as_label(region or ""),
        provider_request_id=row.provider_request_id or as_label(tracker.reply_id) or None,
        response_id=as_label(tracker.reply_id) if tracker.stored else None,
        made=tracker.made,
        cut_short=tracker.hit_cap and row.max_tokens != asked_cap,
        lever="batch",
        baseline_nanos=standard.bill.cost_nanos or 0,
        **usage_fields(usage.total, priced.bill),
    )


def unanswered(may_have_run: bool, _key: str, in_doubt: Row) -> Row:
    return in_doubt if may_have_run else _free(in_doubt, "batch_not_run")


def _free(row: Row, error: str | None) -> Row:
    nothing = usage_fields(Tokens(), Bill(0, []))
    return replace(
        row, status="error" if error else "cancelled", error=error, estimated=False, **nothing
    )


@cache
def _any_request(api: str) -> Request:
    """A line's own is not kept, and a meter of whole replies does not need it."""
    dialect = DIALECTS[api]
    return dialect.read(Body(msgspec.json.encode({"model": "any", **least_prompt(dialect)})), {})
