"""Answers a call from the response cache, or serves it and keeps its answer."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import msgspec
from msgspec.structs import replace

from gateway.cache.control import Control, read_control
from gateway.cache.keys import exact_key, is_repeatable, question_in
from gateway.cache.responses import MAX_REPLY_BYTES, CachedReply, SingleFlight
from gateway.cache.similarity import Similar, vector_in
from gateway.catalog.usage import Usage
from gateway.config.endpoints import HostedEndpoint
from gateway.config.loader import Target
from gateway.dialects.answers import as_stream, assembled, read_answer
from gateway.dialects.body import Body
from gateway.dialects.openai.embeddings import EMBEDDINGS
from gateway.errors import CallError
from gateway.money import usd
from gateway.proxy.call import Call
from gateway.proxy.dispatch import try_route
from gateway.proxy.downstream import (
    BufferedDownstream,
    Downstream,
    ReplyRecording,
    header_safe,
    rules_header,
)
from gateway.proxy.levers.delivery import deliver
from gateway.proxy.limit_headers import budget_headers, rate_headers
from gateway.proxy.reserve import admit_for_nothing
from gateway.proxy.services import Services
from gateway.proxy.trail import Lever
from policies.checks import is_a_refusal
from policies.levers import Caching
from policies.rules import Decision

EMBEDDED_WITHIN_S = 5

Serve = Callable[[Services, Call, Downstream], Awaitable[None]]

_HEADER = "x-tallygate-cache"
_KEPT_HEADERS = ("x-tallygate-changed", "x-tallygate-max-tokens")
_STREAM_BYTES = 16 * MAX_REPLY_BYTES  # A stream wraps each word in an event.
_SHAPING = ("effort", "thinking_budget", "temperature", "top_p", "repair", "drop", "cascade")


async def through_cache(
    services: Services, call: Call, downstream: Downstream, serve: Serve
) -> None:
    assert call.decision.cache
    downstream.call_headers[_HEADER] = "miss"
    control = read_control(call.metadata.headers, call.decision.cache.ttl_s)
    models = _models(services, call)
    if control.stores and models and is_repeatable(call.request):
        await _Caching(services, call, downstream, call.decision.cache, models).run(control, serve)
    else:
        await serve(services, call, downstream)


def _models(services: Services, call: Call) -> list[Target]:
    """Those whose answer is the usual one, which a fallback's is not. None if it has no route."""
    router, decision = services.router, call.decision
    try:
        own = router.targets(call.route, call.request.dialect, decision).deployments
    except CallError:
        return []
    first = decision.cascade.first if decision.cascade else ()
    return [*own, *(target for name in first for target in router.deployments(name))]


class _Caching:
    def __init__(
        self,
        services: Services,
        call: Call,
        downstream: Downstream,
        rule: Caching,
        models: list[Target],
    ) -> None:
        self._services = services
        self._call = call
        self._downstream = downstream
        self._rule = rule
        self._models = models
        self._setting = self._all_but_the_request()

    async def run(self, control: Control, serve: Serve) -> None:
        cache, call, downstream = self._services.cache, self._call, self._downstream
        headers = call.metadata.headers
        key = await call.off_loop(lambda: exact_key(self._setting, call.request, headers))
        async with cache.flight(key, self._rule.ttl_s, control.max_age_s) as flight:
            if not flight.answer and (similar := await self._embedded()):
                await cache.find_similar(flight, similar, self._rule.threshold)
            if not flight.answer:
                downstream.recording = ReplyRecording(
                    _STREAM_BYTES if call.request.stream else MAX_REPLY_BYTES
                )
                try:
                    await serve(self._services, call, downstream)
                    return
                finally:  # A client may hang up as soon as it has the last byte.
                    with suppress(CallError, UnicodeDecodeError):
                        self._take_answer(flight)
        await self._hit(flight.answer)

    def _all_but_the_request(self) -> object:
        config, decision = self._services.config, self._call.decision
        endpoints = [config.providers[target.provider] for target in self._models]
        places = [e.base_url if isinstance(e, HostedEndpoint) else e.model for e in endpoints]
        rules = [getattr(decision, name) for name in _SHAPING]
        allowed = (decision.version, decision.allow) if decision.allow else None
        cap = decision.cap_rule(config.max_tokens)
        return self._call.team, self._models, places, rules, allowed, cap

    async def _embedded(self) -> Similar | None:
        """An embedding that fails is a miss, and no reason to fail the call."""
        call, model, headers = self._call, self._rule.embedder, self._call.metadata.headers
        finding = partial(question_in, self._setting, call.request, headers)
        if not model or not (question := await call.off_loop(finding)):
            return None
        body = Body(msgspec.json.encode({"model": model, "input": question.text}))
        part = call.for_lever(Lever("semantic_cache"), EMBEDDINGS.read(body, {}), model)
        whole = call.decision
        part.decision = Decision(version=whole.version, rules=whole.rules, allow=whole.allow)
        buffered = BufferedDownstream(self._downstream)
        try:
            async with asyncio.timeout(EMBEDDED_WITHIN_S):
                await try_route(self._services, part, buffered)
        except (CallError, TimeoutError) as error:
            if isinstance(error, CallError) and error.code == "rate_limit_exceeded":
                raise
        last, vector = call.trail.last, vector_in(buffered.content)
        call.trail.set_aside()
        return Similar(f"{question.group}:{last.target}", vector) if last and vector else None

    def _take_answer(self, flight: SingleFlight) -> None:
        request, recording, last = (
            self._call.request,
            self._downstream.recording,
            self._call.trail.last,
        )
        if not (last and recording and recording.whole) or last.row.status not in (
            "ok",
            "cancelled",
        ):
            return
        row, target, tracker = last
        reply, is_whole = recording.whole, not tracker.hit_cap
        if request.stream:
            reply = assembled(request, reply, (tracker.usage or Usage()).total)
        if request.answers:
            as_stream(request, reply)  # It raises if the answer could not be replayed.
            answer = read_answer(request.dialect, reply)
            is_whole &= answer.is_complete and not is_a_refusal(answer)
        # A budget may have cut it short, and that budget need not be another caller's.
        if target in self._models and len(reply) <= MAX_REPLY_BYTES and not row.cut_short:
            headers = {n: v for n in _KEPT_HEADERS if (v := self._downstream.headers.get(n))}
            answered_by, cost = (row.provider, row.model), row.cost_nanos or 0
            flight.answer = CachedReply(reply.decode(), answered_by, cost, time.time(), headers)
            flight.is_to_be_kept = is_whole

    async def _hit(self, kept: CachedReply) -> None:
        services, call, downstream = self._services, self._call, self._downstream
        target, request = Target(*kept.answered_by), call.request
        with services.recording_refusal(call, target):
            hold = await admit_for_nothing(services, call, target)
        row = call.next_row("cached", target, hold.started_at)
        lever = "semantic_cache" if kept.is_similar else "cache"
        services.settle(replace(row, lever=lever, baseline_nanos=kept.cost_nanos), hold)
        downstream.call_headers[_HEADER] = "hit"
        downstream.headers = {
            "age": str(int(kept.age_s)),
            "x-tallygate-model": header_safe(str(target)),
            "x-tallygate-cost-usd": usd(call.trail.extra_nanos),
            **kept.headers,
            **rules_header(call.decision.rules),
            **budget_headers(hold),
            **rate_headers(hold, request.dialect, granted=True),
        }
        await deliver(downstream, request, kept.reply.encode())
