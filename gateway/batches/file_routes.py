"""OpenAI's Files API."""

from codecs import BOM_UTF8
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import UTC, datetime

import msgspec
import sqlalchemy as sa
from aiohttp import web

from gateway.access.keys import Key
from gateway.batches.batch_table import find_batch
from gateway.batches.checking import Checker, allow_batches
from gateway.batches.file_table import File, add_file, drop_file
from gateway.batches.listing import MAX_PAGE, as_list, page_of
from gateway.batches.records import api_of, batch_api, check_settled, records
from gateway.batches.spooling import MAX_FORM_BYTES, read_upload, room_for_lines, spools
from gateway.catalog.media import count_pages
from gateway.cpu import in_thread
from gateway.dialects.batch_input import lines_of
from gateway.dialects.batches import OPENAI
from gateway.dialects.body import Body
from gateway.dialects.known import least_prompt
from gateway.dialects.openai.chat.dialect import CHAT
from gateway.errors import FINAL, CallError, ProviderError
from gateway.ledger.owners import Stored
from gateway.providers.batches import BatchApi
from gateway.proxy.call import call_of
from gateway.proxy.downstream import Downstream
from gateway.proxy.free_calls import rate_limited
from gateway.proxy.parse import known_length
from gateway.proxy.services import Route, Services
from gateway.storage.tables import provider_files
from gateway.text import as_label

AS_MODEL = "files"
"""What a rule sees as the model, for a file that is not a batch of calls."""


async def upload(services: Services, http: web.Request, downstream: Downstream) -> None:
    key, config = await _caller(services, http), services.config
    length = known_length(http, MAX_FORM_BYTES)
    async with rate_limited(services, key, downstream), spools(services, key, length) as new_spool:
        file, name, fields = await read_upload(http, new_spool, config.timeouts)
        pages = None
        if fields["purpose"] == "batch":
            checker = Checker(services, http, downstream.request_id, key, OPENAI)
            async with room_for_lines(services, downstream, key, file):
                async for _ in checker.check(lines_of(file, config.limits.body)):
                    pass
            api = api_of(services, checker.provider or "")
            file.seek(0)
            file.seek(len(BOM_UTF8) if file.read(len(BOM_UTF8)) == BOM_UTF8 else 0)
        else:
            api = await _usual_api(services, http, downstream, key)
            pages = await in_thread(
                key.team or "", length or MAX_FORM_BYTES, lambda: count_pages(file)
            )
            file.seek(0)
        with downstream.outlived():
            said = await api.upload(file, name, fields)
            async with records(services, writes=True) as connection:
                own = File(as_label(said["id"]), key.team or "", api.provider, None, pages)
                await add_file(connection, own, said)
    downstream.reply(msgspec.json.encode(said))


async def list_files(services: Services, http: web.Request, downstream: Downstream) -> None:
    column, team = provider_files.c, (await _caller(services, http)).team
    lasts = column.expires_at.is_(None) | (column.expires_at > datetime.now(UTC))
    query = sa.select(column.description).where(column.team == team, lasts)
    if purpose := http.query.get("purpose"):
        query = query.where(column.purpose == as_label(purpose))
    async with records(services) as connection:
        page, has_more = await page_of(connection, query, column.id, http.query, MAX_PAGE)
    listed = [msgspec.json.decode(each.description) for each in page]
    downstream.reply(msgspec.json.encode(as_list(listed, has_more)))


async def show(services: Services, http: web.Request, downstream: Downstream) -> None:
    async with _named(services, http, downstream) as (file, api):
        downstream.reply(msgspec.json.encode(await api.about_file(file.id)))


async def content(services: Services, http: web.Request, downstream: Downstream) -> None:
    async with _named(services, http, downstream) as (file, api):
        await downstream.download(await api.open_file(file.id), services.config.timeouts.idle)


async def delete(services: Services, http: web.Request, downstream: Downstream) -> None:
    async with _named(services, http, downstream) as (file, api):
        if file.batch_id:
            async with records(services) as connection:
                check_settled(await find_batch(connection, id=file.batch_id))
        gone = False
        try:
            downstream.reply(msgspec.json.encode(await api.about_file(file.id, "DELETE")))
            gone = True
        except ProviderError as error:
            gone = error.status == 404
            raise
        finally:
            if gone:
                async with records(services, writes=True) as connection:
                    await drop_file(connection, file.id)


@asynccontextmanager
async def _named(
    services: Services, http: web.Request, downstream: Downstream
) -> AsyncIterator[tuple[Stored, BatchApi]]:
    key = await _caller(services, http)
    async with rate_limited(services, key, downstream):
        file = await services.ownership.require_one(key.team or "", "file", http.match_info["id"])
        yield file, api_of(services, file.provider)


async def _caller(services: Services, http: web.Request) -> Key:
    key = await services.directory.authenticate(http.headers)
    if "anthropic-version" in http.headers:
        raise CallError(
            404, "route_not_found", "This gateway does not serve Anthropic's Files API."
        )
    return key


async def _usual_api(
    services: Services, http: web.Request, downstream: Downstream, key: Key
) -> BatchApi:
    """That of `openai`, or else of the first provider of its kind, that the rules allow."""
    body = Body(msgspec.json.encode({"model": AS_MODEL, **least_prompt(CHAT)}))
    call = call_of(http, downstream.request_id, key, CHAT.read(body, {}))
    await allow_batches(services, call)
    for name in sorted(services.providers, key=lambda name: name != "openai"):
        api = batch_api(services, name)
        barred = services.config.policies.policy.forbids(call.decision, name, AS_MODEL)
        if api and api.form is OPENAI and not barred:
            return api
    message = "Files need a provider of the kind openai, and none is allowed here."
    raise CallError(403, "model_not_allowed", message, headers=FINAL)


ROUTES: list[tuple[str, str, Route, None]] = [
    ("POST", "/v1/files", upload, None),
    ("GET", "/v1/files", list_files, None),
    ("GET", "/v1/files/{id}", show, None),
    ("DELETE", "/v1/files/{id}", delete, None),
    ("GET", "/v1/files/{id}/content", content, None),
]
