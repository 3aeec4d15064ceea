"""Sends spans and metrics to an OTLP collector, from background threads only."""

import asyncio
import logging
import math
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from importlib.metadata import version

from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.metrics import export
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from gateway.telemetry.conventions import INSTRUMENTS, Instrument
from gateway.telemetry.metrics import Sample
from gateway.telemetry.traces import Traces

FLUSH_WITHIN_S = 2
LOG_EVERY_S = 60

_CUMULATIVE = export.AggregationTemporality.CUMULATIVE
_NOISY_LOGGERS = (
    "opentelemetry.exporter.otlp.proto.http.metric_exporter",
    "opentelemetry.exporter.otlp.proto.http.trace_exporter",
    "opentelemetry.sdk._shared_internal",
)


class Collector:
    def __init__(self, signals: Collection[str]) -> None:
        self._scope = InstrumentationScope("tallygate", version("tallygate"))
        own = {
            "service.name": "tallygate",
            "service.version": self._scope.version or "",
            "service.instance.id": str(uuid.uuid4()),
        }
        self._resource = Resource.create(own).merge(OTELResourceDetector().detect())
        self._started_ns = time.time_ns()
        self._spans = TracerProvider(resource=self._resource, shutdown_on_exit=False)
        self._metrics = OTLPMetricExporter() if "METRICS" in signals else None
        self._sending: threading.Thread | None = None
        self.traces = None
        if "TRACES" in signals:
            self._spans.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
            self.traces = Traces(self._spans.get_tracer("tallygate", self._scope.version))
        for name in _NOISY_LOGGERS:
            logging.getLogger(name).filters = [_RateLimitFilter()]
        # This logger would quote a caller's malformed `tracestate`, once for each call.
        logging.getLogger("opentelemetry.trace.span").disabled = True

    @property
    def takes_metrics(self) -> bool:
        return self._metrics is not None

    def send(self, samples: list[Sample]) -> None:
        """Exports the samples, unless an export is under way. They are cumulative."""
        if (metrics := self._metrics) and not (self._sending and self._sending.is_alive()):
            self._sending = _in_the_background(lambda: metrics.export(self._data(samples)))

    async def close(self) -> None:
        threads = [_in_the_background(self._spans.shutdown), *filter(None, [self._sending])]
        with suppress(TimeoutError):
            async with asyncio.timeout(FLUSH_WITHIN_S):
                while any(thread.is_alive() for thread in threads):  # noqa: ASYNC110
                    await asyncio.sleep(0.01)

    def _data(self, samples: Iterable[Sample]) -> export.MetricsData:
        by_name = defaultdict(list)
        for sample in samples:
            by_name[sample.name].append(sample)
        metrics = [
            export.Metric(name, each.meaning, each.unit, self._points(each, by_name[name]))
            for name, each in INSTRUMENTS.items()
            if name in by_name
        ]
        scoped = export.ScopeMetrics(self._scope, metrics, "")
        return export.MetricsData([export.ResourceMetrics(self._resource, [scoped], "")])

    def _points(
        self, instrument: Instrument, samples: list[Sample]
    ) -> export.Sum | export.Gauge | export.Histogram:
        times = self._started_ns, time.time_ns()
        if instrument.kind == "histogram":
            bounds = instrument.bounds
            histograms = [
                export.HistogramDataPoint(
                    s.labels, *times, sum(s.counts), s.value, s.counts, bounds, None, None
                )
                for s in samples
            ]
            return export.Histogram(histograms, _CUMULATIVE)
        points = [export.NumberDataPoint(s.labels, *times, s.value) for s in samples]
        is_a_gauge = instrument.kind == "gauge"
        return export.Gauge(points) if is_a_gauge else export.Sum(points, _CUMULATIVE, True)


class _RateLimitFilter(logging.Filter):
    """Rate-limits a logger. An exporter logs every failed try, and a full queue every span."""

    _next_at = -math.inf

    def filter(self, record: logging.LogRecord) -> bool:
        if is_due := record.created >= self._next_at:
            self._next_at = record.created + LOG_EVERY_S
        return is_due


def _in_the_background(work: Callable[[], object]) -> threading.Thread:
    """Starts a daemon thread, so that a collector which hangs cannot hold up a shutdown."""
    (thread := threading.Thread(target=work, daemon=True)).start()
    return thread
