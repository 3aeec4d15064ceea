"""Watches unsettled batches, and gives each line its row, whether or not anyone asks after them."""

import asyncio
import logging
from collections.abc import Callable, Collection
from datetime import UTC, datetime, timedelta
from functools import partial

from gateway.batches.batch_table import (
    PAGE_LINES,
    Batch,
    claim_batch,
    due_batches,
    look_at,
    settle_lines,
    update_batch,
)
from gateway.batches.billing import final_row, unanswered
from gateway.batches.records import batch_api, note
from gateway.batches.submitting import abandon, delete_copy
from gateway.budgets.sums import Spend
from gateway.dialects.batches import Result, State, line_key
from gateway.errors import CallError, OperatorError, ProviderError
from gateway.ledger.row import Row
from gateway.periodic import PeriodicTask
from gateway.providers.batches import BatchApi
from gateway.proxy.services import Services
from gateway.server.reloading import Reloader

log = logging.getLogger(__name__)

GIVEN_UP_AFTER = timedelta(days=30)
LOST_AFTER = timedelta(days=2)

_AT_A_TIME = 4
_LEAST_PAUSE, _MOST_PAUSE = timedelta(seconds=1), timedelta(minutes=1)
_PAGE_TIME = timedelta(seconds=5)
_PAGE_BYTES = 2**23
_CLOCKS_APART_S = 3_600


class Settler:
    def __init__(self, reloader: Reloader) -> None:
        self._reloader = reloader
        self.task = PeriodicTask("Charging batches", self._poll, 0.5, within_s=3_600)

    async def _poll(self) -> None:
        while not (services := self._reloader.services).calls.draining:
            async with services.database.read() as connection:
                due = await due_batches(connection, datetime.now(UTC), _AT_A_TIME)
            looks = (_Look(services, batch).take() for batch in due)
            for outcome in await asyncio.gather(*looks, return_exceptions=True):
                if isinstance(outcome, BaseException):
                    raise outcome
            if len(due) < _AT_A_TIME:
                return


class _Look:
    """One look at one batch. It can be cut short anywhere, or be taken by two gateways at once."""

    def __init__(self, services: Services, batch: Batch) -> None:
        self._services = services
        self._batch = batch
        self._age = datetime.now(UTC) - batch.created_at

    async def take(self) -> None:
        services, batch = self._services, self._batch
        pause = min(max(self._age / 10, _LEAST_PAUSE), _MOST_PAUSE)
        async with services.database.write() as connection:
            if not await claim_batch(connection, batch, datetime.now(UTC) + pause):
                return
        api, patience = batch_api(services, batch.provider), GIVEN_UP_AFTER
        try:
            if api:  # Another gateway may have a provider that this one lacks.
                await self._ask(api)
                return
        except ProviderError as error:
            log.warning("Cannot look up batch %s (%s).", batch.remote_id or batch.id, error.code)
            patience = LOST_AFTER if error.status == 404 else patience
        except CallError as error:
            raise OperatorError(error.message) from None
        if self._age > patience:
            await self._finish(api, may_have_run=True)

    async def _ask(self, api: BatchApi) -> None:
        batch = self._batch
        if batch.remote_id:
            said = await api.about(batch.remote_id)
        elif not batch.sent_file_id:  # Nothing in Anthropic's list tells one batch from another.
            await self._finish(api, may_have_run=True)
            return
        elif found := await api.made_from(
            batch.sent_file_id, batch.created_at.timestamp() - _CLOCKS_APART_S
        ):
            said = found
        else:
            await abandon(self._services, api, batch)
            return
        await note(self._services, api, batch, said)
        if (state := api.form.state(said)).ended:
            all_read = await self._settle_results(api, state)
            await self._finish(api, may_have_run=state.all_ran or not all_read)
        elif self._age > GIVEN_UP_AFTER:
            await self._finish(api, may_have_run=True)

    async def _settle_results(self, api: BatchApi, state: State) -> bool:
        """Returns whether every result could be read."""
        page: dict[str, Result] = {}
        size, all_read = 0, True

        def final(key: str, in_doubt: Row) -> Row:
            return final_row(self._services.catalog, in_doubt, page[key])

        async for line in api.result_lines(state):
            if result := api.form.result(line):
                page.setdefault(line_key(result.custom_id), result)
                size += len(line)
            all_read &= bool(result or not line.strip())
            if len(page) >= PAGE_LINES or size >= _PAGE_BYTES:
                await self._store(list(page), final)
                page, size = {}, 0
        await self._store(list(page), final)
        return all_read

    async def _finish(self, api: BatchApi | None, may_have_run: bool) -> None:
        """A line with no result is charged its worst case, unless it is known not to have run."""
        services, batch, left = self._services, self._batch, 0
        while rows := await self._store(None, partial(unanswered, may_have_run)):
            left += len(rows)
        if left and may_have_run:
            log.warning("%d lines of batch %s have no result, and are estimated.", left, batch.id)
        async with services.database.write() as connection:
            await update_batch(connection, batch.id, due_at=None, held="[]")
        if api:
            await delete_copy(services, api, batch)

    async def _store(
        self, keys: Collection[str] | None, final: Callable[[str, Row], Row]
    ) -> list[Row]:
        services = self._services
        async with services.database.write() as connection:
            rows = await settle_lines(connection, self._batch.id, keys, final)
            await look_at(connection, self._batch.id, datetime.now(UTC) + _PAGE_TIME)
        for row in rows:
            services.recorder.metrics.count_row(row)
        await services.accounting.count_stored(list(map(Spend.of, rows)))
        return rows
