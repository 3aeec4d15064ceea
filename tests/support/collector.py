"""An OTLP receiver on loopback, which reads what it is sent with the protocol's own definitions."""

from aiohttp import web
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.fake_provider import FakeProvider


def attributes(thing):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in thing.attributes}


class Collector(FakeProvider):
    async def usual(self, request, seen):
        return web.Response(content_type="application/x-protobuf")

    def _sent(self, path, kind):
        return [kind.FromString(seen.content) for seen in self.seen if seen.path == path]

    @property
    def resources(self):
        sent = self._sent("/v1/traces", ExportTraceServiceRequest)
        return [resource for each in sent for resource in each.resource_spans]

    @property
    def spans(self):
        spans = [span for r in self.resources for scope in r.scope_spans for span in scope.spans]
        return sorted(spans, key=lambda span: span.start_time_unix_nano)

    @property
    def metrics(self):
        """The last of each, by name."""
        return {
            metric.name: metric
            for each in self._sent("/v1/metrics", ExportMetricsServiceRequest)
            for resource in each.resource_metrics
            for scope in resource.scope_metrics
            for metric in scope.metrics
        }
