"""Writes samples in Prometheus's text format."""

from collections.abc import Iterable
from itertools import accumulate

from prometheus_client import Metric
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.registry import Collector

from gateway.telemetry.conventions import INSTRUMENTS
from gateway.telemetry.metrics import Sample

CONTENT_TYPE = CONTENT_TYPE_PLAIN_0_0_4


def exposition(samples: Iterable[Sample]) -> bytes:
    return generate_latest(_Families(samples))


class _Families(Collector):
    def __init__(self, samples: Iterable[Sample]) -> None:
        self._samples = samples

    def collect(self) -> Iterable[Metric]:
        families = {
            name: Metric(each.prometheus_name.removesuffix("_total"), each.meaning, each.kind)
            for name, each in INSTRUMENTS.items()
        }
        for sample in self._samples:
            instrument, family = INSTRUMENTS[sample.name], families[sample.name]
            name = instrument.prometheus_name
            labels = {label.replace(".", "_"): value for label, value in sample.labels.items()}
            if instrument.kind != "histogram":
                family.add_sample(name, labels, sample.value)
                continue
            bounds = (*map(repr, instrument.bounds), "+Inf")
            for bound, count in zip(bounds, accumulate(sample.counts), strict=True):
                family.add_sample(f"{name}_bucket", labels | {"le": bound}, count)
            family.add_sample(f"{name}_count", labels, sum(sample.counts))
            family.add_sample(f"{name}_sum", labels, sample.value)
        return families.values()
