"""Makes spans after calls have ended, so that no reply waits for one. None holds a prompt."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from opentelemetry.util.types import AttributeValue

from gateway.ledger.row import Row
from gateway.money import usd
from gateway.telemetry import conventions as names
from gateway.telemetry.sources import RequestInfo, UpstreamInfo

MAX_WAITING = 10_000

_PROPAGATOR = TraceContextTextMapPropagator()
_OWN = ("request_id", "attempt", "team", "key", "feature", "run", "provider", "requested_model")
_AT_A_TIME = 10


@dataclass
class Traces:
    _tracer: Tracer
    _waiting: deque[Callable[[], None]] = field(default_factory=lambda: deque(maxlen=MAX_WAITING))

    def attempt_ended(self, arrival: RequestInfo, row: Row, answered: UpstreamInfo) -> None:
        self._waiting.append(partial(self._attempt, arrival, row, answered, time.time_ns()))

    def request_ended(self, arrival: RequestInfo, status: int, error: str) -> None:
        self._waiting.append(partial(self._request, arrival, status, error, time.time_ns()))

    async def catch_up(self) -> None:
        for done in range(len(self._waiting)):
            self._waiting.popleft()()
            if done % _AT_A_TIME == 0:
                await asyncio.sleep(0)

    def _span_of(self, arrival: RequestInfo) -> Span:
        if arrival.span is None:
            carried = {n: arrival.headers[n] for n in _PROPAGATOR.fields if n in arrival.headers}
            attributes = {names.METHOD: arrival.method, names.ROUTE: arrival.route}
            arrival.span = self._tracer.start_span(
                f"{arrival.method} {arrival.route}",
                _PROPAGATOR.extract(carried),
                SpanKind.SERVER,
                attributes | {"tallygate.request_id": arrival.request_id},
                start_time=arrival.at_ns,
            )
        return arrival.span

    def _request(self, arrival: RequestInfo, status: int, error: str, end_ns: int) -> None:
        span = self._span_of(arrival)
        span.set_attributes(_given({names.HTTP_STATUS: status, names.ERROR: error}))
        if status >= 500 or (error and status < 400):  # The second is a stream that broke.
            span.set_status(StatusCode.ERROR)
        span.end(end_ns)

    def _attempt(self, arrival: RequestInfo, row: Row, answered: UpstreamInfo, end_ns: int) -> None:
        if not (parent := self._span_of(arrival)).get_span_context().trace_flags.sampled:
            return
        operation = names.operation_of(row.api)
        span = self._tracer.start_span(
            f"{operation} {row.model or row.requested_model}",
            set_span_in_context(parent),
            SpanKind.CLIENT if answered.address else SpanKind.INTERNAL,
            _given({names.OPERATION: operation} | _attributes(row, answered)),
            start_time=max(arrival.at_ns, int(row.started_at.timestamp() * 1e6) * 1000),
        )
        if row.error or row.status == "interrupted":
            span.set_status(StatusCode.ERROR)
        span.end(end_ns)


def _attributes(row: Row, answered: UpstreamInfo) -> dict[str, AttributeValue | None]:
    return {
        names.SYSTEM: answered.system,
        names.SERVER: answered.address,
        names.MODEL: row.model or row.requested_model,
        names.STREAM: row.facts and row.facts.stream,
        names.MAX_TOKENS: row.max_tokens,
        names.RESPONSE_MODEL: answered.model,
        names.RESPONSE_ID: answered.reply_id,
        names.FIRST_CHUNK: None if row.ttft_ms is None else row.ttft_ms / 1000,
        names.ERROR: row.error or (row.status if row.status == "interrupted" else None),
        **{name: getattr(row, field) for field, name in names.USAGE.items()},
        **{f"tallygate.{name}": getattr(row, name) for name in (*_OWN, "status", "estimated")},
        "tallygate.cost_usd": None if row.cost_nanos is None else usd(row.cost_nanos),
        "tallygate.rules": (row.decision and tuple(row.decision.rules)) or None,
    }


def _given(attributes: Mapping[str, AttributeValue | None]) -> dict[str, AttributeValue]:
    return {name: value for name, value in attributes.items() if value not in (None, "")}
