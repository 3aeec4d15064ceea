"""Gives one line of a batch its final row, from its result."""

from functools import cache

import msgspec
from msgspec.structs import replace

from gateway.catalog.models import Catalog
from gateway.catalog.usage import BATCH
from gateway.dialects.base import Request
from gateway.dialects.batches import Result
from gateway.dialects.body import Body
from gateway.dialects.known import DIALECTS, least_prompt
from gateway.ledger.row import Cost, Row, with_cost
from gateway.proxy.settle import final_row, late_row, outcome
from gateway.text import as_label


def answered(catalog: Catalog, row: Row, result: Result) -> Row:
    row = replace(row, provider_request_id=as_label(result.request_id) or None)
    if result.reply is None:
        return _free(row, result.error)
    request = _any_request(row.api)
    tracker = request.dialect.tracker(request)
    tracker.read_reply(result.reply)
    if (final := late_row(catalog, row, tracker, BATCH)) is None:
        return final_row(row, tracker, None, *outcome(tracker))
    if standard := tracker.usage and late_row(catalog, row, tracker, "default"):
        return replace(final, lever="batch", baseline_nanos=standard.cost_nanos or 0)
    return final


def unanswered(may_have_run: bool, _key: str, row: Row) -> Row:
    return row if may_have_run else _free(row, "batch_not_run")


def _free(row: Row, error: str | None) -> Row:
    return replace(with_cost(row, Cost()), status="error" if error else "cancelled", error=error)


@cache
def _any_request(api: str) -> Request:
    """A line's own request is not kept, and reading a whole reply's usage does not need it."""
    dialect = DIALECTS[api]
    return dialect.read(Body(msgspec.json.encode({"model": "any", **least_prompt(dialect)})), {})
