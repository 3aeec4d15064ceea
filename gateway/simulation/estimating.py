"""Estimates with no gateway running, and for no team, so no rule applies."""

import asyncio
import logging
from contextlib import AsyncExitStack

from gateway.catalog.counting import TokenCounter
from gateway.catalog.vocabularies import LOAD_WITHIN_S
from gateway.config.endpoints import HostedEndpoint
from gateway.config.loader import Target
from gateway.config.settings import Settings
from gateway.errors import OperatorError
from gateway.estimates.estimator import Estimate, Estimator, Refusal
from gateway.estimates.history import LatencyHistory, history_of
from gateway.estimates.question import Question
from gateway.providers.base import Provider, RequestMetadata
from gateway.providers.hosted import HostedProvider
from gateway.providers.local.provider import LocalProvider
from gateway.simulation.simulator import Simulator
from gateway.storage.database import Database
from gateway.storage.schema import open_database
from policies.rules import Decision

log = logging.getLogger(__name__)


async def estimates(
    settings: Settings, simulator: Simulator, question: Question
) -> list[Estimate | Refusal]:
    requests = [question.request(name, {}) for name in question.models]
    asked = [
        (request, target)
        for request in requests
        for target in simulator.router.targets(
            request.model, request.dialect, Decision()
        ).deployments
    ]
    async with AsyncExitStack() as stack:
        database, counter = (
            await _ledger(stack, settings),
            TokenCounter(simulator.config.allowances),
        )
        providers = {name: _provider(simulator, name) for name in {t.provider for _, t in asked}}
        for provider in providers.values():
            stack.push_async_callback(provider.close)
        for _, target in asked if question.input_tokens is None else ():
            if name := simulator.catalog.model(target).family.vocabulary:
                await asyncio.to_thread(counter.vocabularies.get, name, LOAD_WITHIN_S)

        async def history(target: Target) -> LatencyHistory:
            return await history_of(database, target) if database else LatencyHistory()

        estimator, metadata = (
            Estimator(simulator.catalog, providers, counter, history),
            RequestMetadata("", {}, {}),
        )
        return [await estimator.estimate(question, *each, metadata) for each in asked]


async def _ledger(stack: AsyncExitStack, settings: Settings) -> Database | None:
    try:
        return await stack.enter_async_context(open_database(settings))
    except OperatorError as error:
        log.warning("Latency is left out. %s", error)
        return None


def _provider(simulator: Simulator, name: str) -> Provider:
    endpoint = simulator.config.providers[name]
    if isinstance(endpoint, HostedEndpoint):
        return HostedProvider(endpoint, simulator.config.timeouts)
    return LocalProvider(endpoint, preload=False)
