"""A call's way through the gateway."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import UTC, datetime

from aiohttp import web
from msgspec.structs import replace

from gateway.config.loader import Target
from gateway.dialects.base import Dialect
from gateway.errors import CallError, ProviderError, Untranslatable
from gateway.providers.rejections import lower_cap
from gateway.proxy.admission import Admission
from gateway.proxy.attempt import Attempt
from gateway.proxy.call import Call, read_call
from gateway.proxy.client import Client
from gateway.proxy.routing import Targets
from gateway.proxy.services import Services


async def answer(services: Services, dialect: Dialect, http: web.Request, client: Client) -> None:
    """Authenticate, read, decide, and then attempt each model until one answers."""
    key = await services.directory.authenticate(http.headers)
    call = await read_call(http, client.request_id, key, dialect, services.config)
    with client.kept_alive(services.config.timeouts) if call.request.stream else nullcontext():
        with _refusable(services, call, client, None):
            targets = await choose_targets(services, call)
        await _try_each(services, call, client, targets)


async def choose_targets(services: Services, call: Call) -> Targets:
    """A stored response is continued where it is stored, and nowhere else."""
    request = call.request
    targets = services.router.targets(request.model, request.dialect)
    previous = request.previous
    if previous is None or not (origin := await services.stored.to_continue(previous, call.team)):
        return targets
    there = [t for t in (*targets.deployments, *targets.fallbacks) if t.provider == origin.provider]
    if not there:
        raise previous.elsewhere
    there.sort(key=lambda target: target.model != origin.model)
    call.request = request.after(origin.tokens)
    return Targets(there[:1], there[1:])


async def _try_each(services: Services, call: Call, client: Client, targets: Targets) -> None:
    failure: ProviderError | None = None
    unfit: dict[Target, Untranslatable] = {}
    for target in (*targets.deployments, *targets.fallbacks):
        if len(unfit) == len(targets.deployments) and failure is None:
            break  # A fallback is for a failure, not for a request that no deployment can take.
        try:
            return await _ask(services, call, client, target)
        except Untranslatable as error:
            unfit[target] = error
        except ProviderError as error:
            if not error.falls_back or client.committed or client.gone:
                raise
            failure = error
        except CallError:
            # That a fallback cannot take the call is not why the call failed.
            if failure is None:
                raise
    for target, refusal in unfit.items():
        _record_refusal(services, call, target, refusal)
    raise failure or next(iter(unfit.values()))


async def _ask(services: Services, call: Call, client: Client, target: Target) -> None:
    """One attempt, and a second if the provider turns down a cap that the gateway chose."""
    provider, model = services.providers[target.provider], services.catalog.facts(target)
    with _refusable(services, call, client, target, unless=Untranslatable):
        outbound = await provider.prepare(call.request, model, call.envelope)
    admission = Admission(services, call, model, outbound)
    outlives = provider.finish_after_hangup or call.request.background
    ceiling = None
    while True:
        with _refusable(services, call, client, target):
            ticket = await admission.reserve(ceiling)
        attempt = Attempt(services, call, client, outbound, admission.model, ticket)
        try:
            with client.outlived() if outlives else nullcontext():
                return await attempt.run()
        except ProviderError as error:
            may_retry = ceiling is None and attempt.own_cap and not client.committed
            if not may_retry or (ceiling := lower_cap(error, ticket.cap)) is None:
                raise


@contextmanager
def _refusable(
    services: Services,
    call: Call,
    client: Client,
    target: Target | None,
    unless: type[CallError] | tuple[()] = (),
) -> Iterator[None]:
    """A call that is turned away inside this block gets its row in the ledger."""
    try:
        yield
    except unless:
        raise
    except CallError as error:
        _record_refusal(services, call, target, error)
        client.headers = {}
        raise


def _record_refusal(
    services: Services, call: Call, target: Target | None, error: CallError
) -> None:
    row = call.next_row("refused", target, datetime.now(UTC))
    services.books.accountant.settle(replace(row, error=error.code))
