"""Gets metrics and spans out of the process: to a scrape, to other workers, to a collector."""

import asyncio
import hmac
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

from aiohttp import web

from gateway.access.roles import Role
from gateway.chores import Chore, running
from gateway.config.settings import Settings
from gateway.errors import CallError
from gateway.proxy.client import Client
from gateway.proxy.gauges import budget_gauges, process_gauges
from gateway.proxy.reloading import Reloader
from gateway.proxy.services import Services
from gateway.telemetry.board import Board
from gateway.telemetry.metrics import Sample
from gateway.telemetry.recorder import export_every_s

POST_EVERY_S = 2


class Publisher:
    def __init__(self, settings: Settings, reloader: Reloader, board: Board | None) -> None:
        self._settings = settings
        self._reloader = reloader
        self._board = board
        self._collector = reloader.services.recorder.collector
        self._scraping = asyncio.Lock()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        collector = self._collector
        chores = [Chore("Posting metrics", self._post, POST_EVERY_S)] if self._board else []
        if collector and collector.traces:
            chores.append(Chore("Making spans", collector.traces.catch_up, 0.1))
        if collector and collector.takes_metrics:
            chores.append(Chore("Sending metrics", self._send, export_every_s()))
        try:
            async with running(chores):
                yield
        finally:
            if collector:
                await collector.close()

    async def scrape(self, services: Services, http: web.Request, client: Client) -> None:
        from gateway.telemetry.prometheus import CONTENT_TYPE, exposition

        await self._admit(services, http.headers)
        async with self._scraping:
            await self._post()
            samples = list(self._board.read()) if self._board else self._own_samples()
            samples += await budget_gauges(services)
            text = await asyncio.to_thread(exposition, samples)
        client.reply(text).headers["content-type"] = CONTENT_TYPE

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
        if self._board:
            self._board.post(self._own_samples())

    async def _send(self) -> None:
        assert self._collector is not None
        self._collector.send(self._own_samples() + await budget_gauges(self._reloader.services))
