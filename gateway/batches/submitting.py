"""Checks a batch, holds its worst case, records it, and only then gives it to the provider."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AsyncExitStack, suppress
from datetime import UTC, datetime, timedelta
from typing import IO, Any

import msgspec

from gateway.batches.batch_table import Batch, add_batch, drop_batch, look_at
from gateway.batches.checking import Checker
from gateway.batches.file_table import NOBODY, File, add_file, drop_file
from gateway.batches.holding import Worst, held
from gateway.batches.records import api_of, note, records, unavailable
from gateway.budgets.batch_holds import as_held
from gateway.dialects.batches import OPENAI, BatchFormat
from gateway.errors import FINAL, CallError, OperatorError, ProviderError, Work
from gateway.money import usd
from gateway.providers.batches import BatchApi
from gateway.proxy.downstream import Downstream
from gateway.proxy.services import Services
from gateway.text import as_label

log = logging.getLogger(__name__)

_OVERLOADED = 529
SENT_WITHIN = timedelta(minutes=5)
LOOKED_FOR_AFTER = timedelta(minutes=1)
"""A provider may yet be taking a batch when the gateway has given up on its reply."""


class Submission:
    def __init__(
        self,
        services: Services,
        downstream: Downstream,
        form: BatchFormat,
        checker: Checker,
        new_spool: Callable[[], IO[bytes]],
    ) -> None:
        self._services = services
        self._downstream = downstream
        self._form = form
        self._checker = checker
        self._sent, self._rows = new_spool(), new_spool()
        self._worst = Worst()

    async def check(self, lines: Iterable[tuple[int, bytes]]) -> None:
        """OpenAI takes JSON Lines, and Anthropic one object."""
        opening, between, closing = (
            (b"", b"", b"") if self._form is OPENAI else (b'{"requests":[', b",", b"]}")
        )
        before = opening
        async for each in self._checker.check(lines):
            self._sent.write(before + each.line)
            self._rows.write(b"%b %b\n" % (each.key.encode(), msgspec.json.encode(each.in_doubt)))
            self._worst.add(each.facts, each.worst)
            before = between
        self._sent.write(closing)
        self._sent.seek(0)
        self._rows.seek(0)

    async def send(self, order: Mapping[str, Any] | None = None) -> Batch:
        """`order` is OpenAI's request for the batch, which names a file."""
        services, downstream, checker = self._services, self._downstream, self._checker
        assert checker.first and checker.provider
        api, call = api_of(services, checker.provider), checker.first
        with downstream.outlived():
            async with AsyncExitStack() as stack:
                with services.recording_refusal(call):
                    holding = held(services, self._worst, checker.started_at, call.request.dialect)
                    await stack.enter_async_context(holding)
                batch = await self._record(api, call.team, order)
            body = self._sent if order is None else {**order, "input_file_id": batch.sent_file_id}
            batch = await self._create(api, batch, body)
        downstream.headers["x-tallygate-held-usd"] = usd(sum(each.nanos for _, each in self._worst))
        downstream.report(list(checker.changed))
        return batch

    async def _record(self, api: BatchApi, team: str, order: Mapping[str, Any] | None) -> Batch:
        services, batch_id = self._services, self._downstream.request_id
        copy = order and await api.upload(self._sent, f"{batch_id}.jsonl", {"purpose": "batch"})
        batch = Batch(
            *(batch_id, team, api.provider, self._form.kind, self._checker.started_at),
            due_at=datetime.now(UTC) + SENT_WITHIN + LOOKED_FOR_AFTER,
            given_file_id=order["input_file_id"] if order else None,
            sent_file_id=as_label(copy["id"]) if copy else None,
        )
        async with records(services, writes=True) as connection:
            if copy and batch.sent_file_id:
                await add_file(
                    connection, File(batch.sent_file_id, NOBODY, api.provider, None), copy
                )
            await add_batch(connection, batch, as_held(self._worst), self._lines())
        try:
            await (
                services.accounting.peers.poll()
            )  # The lasting hold begins before the first one ends.
        except OperatorError:
            await abandon(services, api, batch)
            raise unavailable() from None
        return batch

    def _lines(self) -> Iterator[tuple[str, str]]:
        for line in self._rows:
            key, _, row = line.decode().partition(" ")
            yield key, row

    async def _create(
        self, api: BatchApi, batch: Batch, body: IO[bytes] | Mapping[str, object]
    ) -> Batch:
        assert batch.due_at
        services, left = self._services, batch.due_at - LOOKED_FOR_AFTER - datetime.now(UTC)
        try:
            async with asyncio.timeout(left.total_seconds()):
                said = await api.create(body, self._checker.headers)
        except (ProviderError, TimeoutError) as error:
            if isinstance(error, ProviderError) and _is_refusal(error):
                await abandon(services, api, batch)
                raise
            async with records(services, writes=True) as connection:
                await look_at(connection, batch.id, datetime.now(UTC) + LOOKED_FOR_AFTER)
            raise _in_doubt(api) from None
        try:
            return await note(services, api, batch, said)
        except CallError:
            log.error(
                "Batch %s is %s at its provider, which is not recorded.", batch.id, said["id"]
            )
            raise _in_doubt(api) from None


def _is_refusal(error: ProviderError) -> bool:
    """A server can fail, or a proxy before it, after the batch was made."""
    may_have_it = error.code.startswith("provider_http_5") and error.status != _OVERLOADED
    return error.work is Work.NOT_BEGUN and not may_have_it


async def abandon(services: Services, api: BatchApi, batch: Batch) -> None:
    """The provider does not have it, so nothing is charged."""
    async with records(services, writes=True) as connection:
        await drop_batch(connection, batch.id)
    await delete_copy(services, api, batch)


async def delete_copy(services: Services, api: BatchApi, batch: Batch) -> None:
    """If this fails, the provider lets the file expire."""
    if batch.sent_file_id:
        with suppress(CallError):
            await api.about_file(batch.sent_file_id, "DELETE")
            async with records(services, writes=True) as connection:
                await drop_file(connection, batch.sent_file_id)


def _in_doubt(api: BatchApi) -> CallError:
    then = (
        "Look for it in the list in a few minutes, before you send it again."
        if api.form is OPENAI
        else "It is charged its worst case, as an estimate. Tell the gateway's operator."
    )
    message = f"It is not known whether provider {api.provider} took the batch. {then}"
    return CallError(502, "batch_in_doubt", message, headers=FINAL)
