"""POST /v1/runs/{id}/outcome: a team says how one of its runs ended."""

import asyncio

import msgspec
from aiohttp import web

from gateway.dialects import fields
from gateway.errors import invalid_request, ledger_unavailable
from gateway.ledger.outcomes import set_outcome
from gateway.proxy.downstream import Downstream
from gateway.proxy.parse import read_body
from gateway.proxy.services import Services
from gateway.storage.database import DatabaseUnavailable
from gateway.text import MAX_LABEL_CHARS, is_label

TIMEOUT_S = 10
MAX_BYTES = 4_096
MAX_OUTCOME_CHARS = 64


async def post_outcome(services: Services, http: web.Request, downstream: Downstream) -> None:
    """The run need not be in the ledger yet, since its last call may be a moment old."""
    key = await services.directory.authenticate(http.headers)
    body = await read_body(services, http, downstream, key, MAX_BYTES)
    run = http.match_info["id"].strip()
    outcome = body.require("outcome", fields.TEXT).strip().lower()
    if not outcome or not is_label(outcome) or len(outcome) > MAX_OUTCOME_CHARS:
        message = f"`outcome` is a word of up to {MAX_OUTCOME_CHARS} characters, such as resolved."
        raise invalid_request(message, "outcome")
    if not run or not is_label(run):
        raise invalid_request(f"A run's id is one line of up to {MAX_LABEL_CHARS} characters.")
    try:
        async with (
            asyncio.timeout(TIMEOUT_S),
            services.usage_readers,
            services.database.write() as connection,
        ):
            await set_outcome(connection, key.team or "", run, outcome)
    except (DatabaseUnavailable, TimeoutError):
        message = "The outcome cannot be stored just now. Send it again."
        raise ledger_unavailable(message) from None
    downstream.reply(msgspec.json.encode({"run": run, "outcome": outcome}))
