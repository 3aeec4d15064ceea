"""The gateway's record of files and batches, and the providers that have them."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from typing import Any

import msgspec
from sqlalchemy.ext.asyncio import AsyncConnection

from gateway.batches.batch_table import Batch, find_batch, look_at, update_batch
from gateway.batches.file_table import File, add_file
from gateway.dialects.batches import BatchFormat
from gateway.errors import FINAL, CallError, ProviderError, ledger_unavailable
from gateway.providers.batches import BatchApi
from gateway.providers.hosted import HostedProvider
from gateway.proxy.services import Services
from gateway.storage.database import DatabaseUnavailable


@asynccontextmanager
async def records(services: Services, writes: bool = False) -> AsyncIterator[AsyncConnection]:
    database = services.database
    try:
        async with (
            services.record_readers,
            database.write() if writes else database.read() as found,
        ):
            yield found
    except DatabaseUnavailable:
        raise unavailable() from None


def unavailable() -> CallError:
    message = "The gateway cannot reach its record of files and batches just now. Try again."
    return ledger_unavailable(message)


def batch_api(services: Services, provider: str) -> BatchApi | None:
    found = services.providers.get(provider)
    return found.batches if isinstance(found, HostedProvider) else None


def api_of(services: Services, provider: str) -> BatchApi:
    if (api := batch_api(services, provider)) is None:
        message = f"Provider {provider}, which has this, is no longer configured."
        raise CallError(503, "model_unavailable", message, headers=FINAL)
    return api


async def own_batch(services: Services, form: BatchFormat, remote_id: str, team: str) -> Batch:
    stored = await services.ownership.require_one(team, "batch", remote_id)
    async with records(services) as connection:
        found = await find_batch(connection, remote_id=stored.id, team=stored.team, kind=form.kind)
    if found is None:
        message = f"Batch with id {stored.id!r} was not made through this gateway with this API."
        raise CallError(404, "batch_not_found", message)
    return found


async def note(services: Services, api: BatchApi, batch: Batch, said: Mapping[str, Any]) -> Batch:
    """Record what the provider says of a batch, before anyone learns the ids of its results."""
    state, description = api.form.state(said), msgspec.json.encode(said).decode()
    if description == batch.description:
        return batch
    outputs = {file_id: await _output(api, file_id) for file_id in state.file_ids}
    async with records(services, writes=True) as connection:
        for file_id, about in outputs.items():
            await add_file(connection, File(file_id, batch.team, batch.provider, batch.id), about)
        await update_batch(connection, batch.id, remote_id=state.id, description=description)
        if state.ended or not batch.remote_id:
            await look_at(connection, batch.id, datetime.now(UTC))
    return batch._replace(remote_id=state.id, description=description)


def check_settled(batch: Batch | None) -> None:
    """Once its results are deleted, nobody can learn what it cost."""
    if batch and batch.due_at:
        message = "This batch is not yet charged. Cancel it or let it finish, then delete it."
        raise CallError(409, "batch_unsettled", message, headers={"retry-after": "2"})


async def _output(api: BatchApi, file_id: str) -> Mapping[str, Any]:
    with suppress(ProviderError):
        return await api.about_file(file_id)
    return {"id": file_id, "object": "file", "purpose": "batch_output"}
