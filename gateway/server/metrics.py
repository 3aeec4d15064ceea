"""Gets metrics and spans out of the process: to a scrape, to other workers, to a collector."""

import asyncio
import hmac
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

from aiohttp import web

from gateway.access.roles import Role
from gateway.config.settings import Settings
from gateway.errors import CallError
from gateway.periodic import PeriodicTask, running
from gateway.proxy.downstream import Downstream
from gateway.proxy.services import Services
from gateway.server.gauges import budget_gauges, process_gauges
from gateway.server.reloading import Reloader
from gateway.telemetry.metrics import Sample
from gateway.telemetry.recorder import export_every_s
from gateway.telemetry.shared_metrics import SharedMetrics

POST_EVERY_S = 2


class Publisher:
    def __init__(
        self, settings: Settings, reloader: Reloader, shared_metrics: SharedMetrics | None
    ) -> None:
        self._settings = settings
        self._reloader = reloader
        self._shared_metrics = shared_metrics
        self._collector = reloader.services.recorder.collector
        self._scraping = asyncio.Lock()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        collector = self._collector
        periodic_tasks = (
            [PeriodicTask("Posting metrics", self._post, POST_EVERY_S)]
            if self._shared_metrics
            else []
        )
        if collector and collector.traces:
            periodic_tasks.append(PeriodicTask("Making spans", collector.traces.catch_up, 0.1))
        if collector and collector.takes_metrics:
            periodic_tasks.append(PeriodicTask("Sending metrics", self._send, export_every_s()))
        try:
            async with running(periodic_tasks):
                yield
        finally:
            if collector:
                await collector.close()

    async def scrape(self, services: Services, http: web.Request, downstream: Downstream) -> None:
        from gateway.telemetry.prometheus import CONTENT_TYPE, exposition

        await self._admit(services, http.headers)
        async with self._scraping:
            await self._post()
            samples = (
                list(self._shared_metrics.read()) if self._shared_metrics else self._own_samples()
            )
            samples += await budget_gauges(services)
            text = await asyncio.to_thread(exposition, samples)
        downstream.reply(text).headers["content-type"] = CONTENT_TYPE

    async def _admit(self, services: Services, headers: Mapping[str, str]) -> None:
        """Metrics name teams and say what they spend."""
        if self._settings.public_metrics:
            return
        if token := self._settings.metrics_token:
            offered = headers.get("authorization", "").partition(" ")[2].strip()
            expected = token.get_secret_value().strip()
            if hmac.compare_digest(offered.encode(errors="replace"), expected.encode()):
                return
        try:
            await services.directory.authenticate(headers, (Role.ADMIN, Role.FINANCE))
        except CallError as error:
            message = (
                "To read metrics, send TALLYGATE_METRICS_TOKEN, or a key with the role admin or "
                "finance, as `Authorization: Bearer`."
            )
            raise CallError(error.status, error.code, message) from None

    def _own_samples(self) -> list[Sample]:
        services = self._reloader.services
        counted = services.recorder.metrics.samples(services.system_of)
        return [*counted, *process_gauges(self._reloader)]

    async def _post(self) -> None:
        if self._shared_metrics:
            self._shared_metrics.post(self._own_samples())

    async def _send(self) -> None:
        assert self._collector is not None
        self._collector.send(self._own_samples() + await budget_gauges(self._reloader.services))
