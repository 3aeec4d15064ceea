"""POST /v1/estimate: what a team's call would cost. It takes no hold and leaves no row."""

import asyncio
from functools import partial

import msgspec
from aiohttp import web
from msgspec.structs import replace

from gateway.access.roles import Role
from gateway.config.loader import Target
from gateway.cpu import in_thread
from gateway.errors import CallError
from gateway.estimates.estimator import Estimate, Estimator, Refusal
from gateway.estimates.history import LatencyHistory, history_of
from gateway.estimates.question import Question, read_question
from gateway.proxy.call import Call, call_of
from gateway.proxy.deciding import decide
from gateway.proxy.downstream import Downstream
from gateway.proxy.parse import read_body
from gateway.proxy.services import Services
from gateway.reports.formats import plain
from gateway.storage.database import DatabaseUnavailable

HISTORY_WITHIN_S = 3


async def estimate(services: Services, http: web.Request, downstream: Downstream) -> None:
    key = await services.directory.authenticate(http.headers, (Role.MEMBER, Role.VIEWER))
    body = await read_body(services, http, downstream, key)
    question = await in_thread(key.team or "", body.weight, lambda: read_question(body))

    def call_to(model: str) -> Call:
        return call_of(http, downstream.request_id, key, question.request(model, http.headers))

    answers: list[Estimate | Refusal] = []
    for name in question.models:
        call = await in_thread(key.team or "", body.weight, partial(call_to, name))
        answers += await _answers(services, question, call)
    downstream.reply(msgspec.json.encode({"estimates": plain(answers)}))


async def _answers(services: Services, question: Question, call: Call) -> list[Estimate | Refusal]:
    """One for each deployment that the rules would let it go to."""

    async def history(target: Target) -> LatencyHistory:
        try:
            async with asyncio.timeout(HISTORY_WITHIN_S), services.usage_readers:
                return await history_of(services.database, target)
        except (DatabaseUnavailable, TimeoutError):
            return LatencyHistory()

    if question.input_tokens is not None:
        call.traits = replace(call.traits, input_tokens=question.input_tokens)
    try:
        await decide(services, call, is_a_step=False)
        targets = services.router.targets(call.route, call.request.dialect, call.decision)
    except CallError as error:
        if error.status == 404:
            raise
        return [Refusal(call.request.model, None, error.code, error.message)]
    estimator = Estimator(services.catalog, services.providers, services.counter, history)
    return [
        await estimator.estimate(question, call.request, target, call.metadata)
        for target in targets.deployments
    ]
