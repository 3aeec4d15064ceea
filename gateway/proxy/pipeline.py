"""A call's way through the gateway."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import UTC, datetime

from aiohttp import web
from msgspec.structs import replace

from gateway.config.loader import Target
from gateway.dialects.base import Dialect
from gateway.errors import CallError, ProviderError
from gateway.providers.rejections import lower_cap
from gateway.proxy.admission import Admission
from gateway.proxy.attempt import Attempt
from gateway.proxy.call import Call, read_call
from gateway.proxy.client import Client
from gateway.proxy.services import Services


async def answer(services: Services, dialect: Dialect, http: web.Request, client: Client) -> None:
    """Authenticate, read, decide, and then attempt each model until one answers."""
    key = await services.directory.authenticate(http.headers)
    call = await read_call(http, client.request_id, key, dialect, services.config)
    with client.kept_alive(services.config.timeouts) if call.request.stream else nullcontext():
        with _refusable(services, call, client, None):
            targets = services.router.targets(call.request.model, dialect)
        failure: ProviderError | None = None
        for target in targets:
            try:
                return await _ask(services, call, client, target)
            except ProviderError as error:
                if not error.falls_back or client.committed or client.gone:
                    raise
                failure = error
            except CallError:
                # That a fallback cannot take the call is not why the call failed.
                if failure is None:
                    raise
        assert failure is not None
        raise failure


async def _ask(services: Services, call: Call, client: Client, target: Target) -> None:
    """One attempt, and a second if the provider turns down a cap that the gateway chose."""
    provider = services.providers[target.provider]
    with _refusable(services, call, client, target):
        outbound = await provider.prepare(call.request, target.model, call.envelope)
    admission = Admission(services, call, target, outbound.size)
    ceiling = None
    while True:
        with _refusable(services, call, client, target):
            ticket = await admission.reserve(ceiling)
        attempt = Attempt(services, call, client, admission.model, ticket)
        try:
            with client.outlived() if provider.finish_after_hangup else nullcontext():
                return await attempt.run(outbound)
        except ProviderError as error:
            may_retry = ceiling is None and attempt.own_cap and not client.committed
            if not may_retry or (ceiling := lower_cap(error, ticket.cap)) is None:
                raise


@contextmanager
def _refusable(
    services: Services, call: Call, client: Client, target: Target | None
) -> Iterator[None]:
    """A call that is turned away inside this block gets its row in the ledger."""
    try:
        yield
    except CallError as error:
        row = call.next_row("refused", target, datetime.now(UTC))
        services.books.accountant.settle(replace(row, error=error.code))
        client.headers = {}
        raise
