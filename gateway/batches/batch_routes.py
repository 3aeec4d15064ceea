"""OpenAI's Batch API, and Anthropic's Message Batches."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any
from urllib.parse import quote

import msgspec
from aiohttp import web

from gateway.batches.batch_table import BATCHES, Batch, drop_batch
from gateway.batches.checking import Checker
from gateway.batches.listing import as_list, page_of
from gateway.batches.records import api_of, check_settled, note, own_batch, records
from gateway.batches.spooling import MAX_FILE_BYTES, fill, room_for_lines, spools
from gateway.batches.submitting import Submission
from gateway.dialects import fields
from gateway.dialects.anthropic.dialect import MESSAGES
from gateway.dialects.base import Dialect
from gateway.dialects.batch_input import items_of, lines_of
from gateway.dialects.batches import ANTHROPIC, ENDPOINTS, OPENAI, BatchFormat
from gateway.dialects.openai.chat.dialect import CHAT
from gateway.errors import invalid_request
from gateway.providers.batches import BatchApi
from gateway.proxy.downstream import Downstream
from gateway.proxy.free_calls import rate_limited
from gateway.proxy.parse import known_length, read_body
from gateway.proxy.services import Route, Services
from gateway.storage.tables import batches

_MAX_ORDER_BYTES = 2**16
_USUAL_PAGE = 20


async def create_from_file(services: Services, http: web.Request, downstream: Downstream) -> None:
    """The file is read again, since the rules may have changed, and the gateway keeps no copy."""
    key, config = await services.directory.authenticate(http.headers), services.config
    order = await read_body(services, http, downstream, key, _MAX_ORDER_BYTES)
    file_id = order.require("input_file_id", fields.TEXT)
    if (dialect := ENDPOINTS.get(order.require("endpoint", fields.TEXT))) is None:
        raise invalid_request(f"`endpoint` must be one of {', '.join(ENDPOINTS)}.", "endpoint")
    stored = await services.ownership.require_one(key.team or "", "file", file_id)
    api = api_of(services, stored.provider)
    async with spools(services, key, stored.size.bytes if stored.size else None) as new_spool:
        reply = await api.open_file(file_id)
        try:
            file = await fill(new_spool(), reply.read, config.timeouts)
        finally:
            reply.close()
        checker = Checker(services, http, downstream.request_id, key, OPENAI)
        submission = Submission(services, downstream, OPENAI, checker, new_spool)
        async with room_for_lines(services, downstream, key, file):
            await submission.check(lines_of(file, config.limits.body))
        if checker.first and checker.first.request.dialect is not dialect:
            raise invalid_request("`endpoint` must be the `url` of the file's lines.", "endpoint")
        _reply(downstream, await submission.send({**order.fields, "input_file_id": file_id}))


async def create_from_body(services: Services, http: web.Request, downstream: Downstream) -> None:
    key, config = await services.directory.authenticate(http.headers), services.config
    async with spools(services, key, known_length(http, MAX_FILE_BYTES)) as new_spool:
        body = await fill(new_spool(), http.content.readany, config.timeouts)
        checker = Checker(services, http, downstream.request_id, key, ANTHROPIC)
        submission = Submission(services, downstream, ANTHROPIC, checker, new_spool)
        async with room_for_lines(services, downstream, key, body):
            await submission.check(items_of(body, config.limits.body))
        _reply(downstream, await submission.send())


async def list_batches(
    form: BatchFormat, services: Services, http: web.Request, downstream: Downstream
) -> None:
    """As each was at the gateway's last look."""
    team, remote_id = (
        (await services.directory.authenticate(http.headers)).team,
        batches.c.remote_id,
    )
    query = BATCHES.filter_by(team=team, kind=form.kind).where(remote_id.is_not(None))
    async with records(services) as connection:
        page, has_more = await page_of(connection, query, remote_id, http.query, _USUAL_PAGE)
    downstream.reply(
        msgspec.json.encode(as_list([_shown(Batch._make(each)) for each in page], has_more))
    )


async def about(
    form: BatchFormat, action: str, services: Services, http: web.Request, downstream: Downstream
) -> None:
    async with _named(form, services, http, downstream) as (batch, api):
        said = await api.about(http.match_info["id"], http.method, action)
        _reply(downstream, await note(services, api, batch, said))


async def results(services: Services, http: web.Request, downstream: Downstream) -> None:
    async with _named(ANTHROPIC, services, http, downstream) as (_, api):
        reply = await api.open_results(http.match_info["id"])
        await downstream.download(reply, services.config.timeouts.idle)


async def delete(services: Services, http: web.Request, downstream: Downstream) -> None:
    async with _named(ANTHROPIC, services, http, downstream) as (batch, api):
        check_settled(batch)
        said = await api.about(http.match_info["id"], "DELETE")
        async with records(services, writes=True) as connection:
            await drop_batch(connection, batch.id)
        downstream.reply(msgspec.json.encode(said))


@asynccontextmanager
async def _named(
    form: BatchFormat, services: Services, http: web.Request, downstream: Downstream
) -> AsyncIterator[tuple[Batch, BatchApi]]:
    key = await services.directory.authenticate(http.headers)
    async with rate_limited(services, key, downstream):
        batch = await own_batch(services, form, http.match_info["id"], key.team or "")
        yield batch, api_of(services, batch.provider)


def _reply(downstream: Downstream, batch: Batch) -> None:
    downstream.reply(msgspec.json.encode(_shown(batch)))


def _shown(batch: Batch) -> dict[str, Any]:
    """An SDK sends its key to `results_url`, so that must lead to the gateway."""
    said: dict[str, Any] = msgspec.json.decode(batch.description)
    if batch.given_file_id:
        said["input_file_id"] = batch.given_file_id
    if said.get("results_url"):
        said["results_url"] = f"{ANTHROPIC.path}/{quote(said['id'], '')}/results"
    return said


ROUTES: list[tuple[str, str, Route, Dialect]] = [
    ("POST", "/v1/batches", create_from_file, CHAT),
    ("POST", ANTHROPIC.path, create_from_body, MESSAGES),
    ("GET", f"{ANTHROPIC.path}/{{id}}/results", results, MESSAGES),
    ("DELETE", f"{ANTHROPIC.path}/{{id}}", delete, MESSAGES),
    *(
        route
        for form, path, dialect in (
            (OPENAI, "/v1/batches", CHAT),
            (ANTHROPIC, ANTHROPIC.path, MESSAGES),
        )
        for route in (
            ("GET", path, partial(list_batches, form), dialect),
            ("GET", f"{path}/{{id}}", partial(about, form, ""), dialect),
            ("POST", f"{path}/{{id}}/cancel", partial(about, form, "/cancel"), dialect),
        )
    ),
]
