"""Tries a plan's models until one answers: deployments, then fallbacks, then any at rest."""

import asyncio
import logging
import random
import time
from collections.abc import Sequence
from contextlib import nullcontext

from gateway.config.loader import Target
from gateway.dialects.overrides import apply_overrides
from gateway.errors import CallError, ProviderError, Untranslatable
from gateway.providers.rejections import lower_cap
from gateway.proxy.attempt import Attempt
from gateway.proxy.call import Call
from gateway.proxy.downstream import Downstream
from gateway.proxy.linting import linted
from gateway.proxy.reserve import Admission
from gateway.proxy.route import Plan, note_home
from gateway.proxy.services import Services
from policies.health import Health, backoff_s

log = logging.getLogger(__name__)

_ABOUT_ONE_MODEL = ("budget_exceeded", "model_unpriced")  # Another deployment may have room.


class Chain:
    def __init__(self, services: Services, call: Call, downstream: Downstream, plan: Plan) -> None:
        self._services = services
        self._call = call
        self._downstream = downstream
        self._plan = plan
        self._has_a_choice = sum(map(len, plan.targets)) > 1
        self._failure: ProviderError | None = None
        self._refusals: dict[Target, CallError] = {}
        self._resting: list[Target] = []
        self._overflow: CallError | None = None
        self._too_small = 0
        """The longest window that the prompt has overflowed."""

    async def run(self) -> None:
        deployments, fallbacks = self._plan.targets
        if await self._try(deployments):
            return
        # A fallback is for a failure, not for a request that no deployment can take.
        if (self._failure or self._resting or self._overflow) and await self._try(fallbacks):
            return
        if await self._try(self._resting, as_last_resort=True):
            return
        for target, refusal in self._refusals.items():
            self._services.record_refusal(self._call, target, refusal)
        raise self._failure or self._overflow or next(iter(self._refusals.values()))

    async def _try(self, targets: Sequence[Target], as_last_resort: bool = False) -> bool:
        """Each once, and then again those that failed, as often as the config allows."""
        due = dict.fromkeys(targets, 0.0)
        for retry in range(self._plan.route.retries + 1):
            waiting, due = due, {}
            for target in sorted(waiting, key=waiting.__getitem__):
                if retry:
                    await asyncio.sleep(waiting[target] - time.monotonic())
                if not self._may_fit(target):
                    continue
                health = self._services.health[target] if self._has_a_choice else Health()
                if not health.admit(began := time.monotonic()) and not (retry or as_last_resort):
                    self._resting.append(target)
                    continue
                try:
                    await self._ask(target, health)
                except CallError as error:
                    if (wait_s := self._after(error, target, health, began, retry)) is not None:
                        due[target] = time.monotonic() + wait_s
                    error.forget_frames()
                else:
                    await note_home(self._services, self._plan, target)
                    return True
        return False

    def _after(
        self, error: CallError, target: Target, health: Health, began: float, retry: int
    ) -> float | None:
        """Raises if the call ends with this error. Returns when to try the same model again."""
        if not isinstance(error, ProviderError):
            self._refused(error, target)
            return None
        config, asked_s = self._services.config, error.retry_after_s
        # That a model is missing is the config's fault, where the config chose it.
        failed = error.falls_back or (self._has_a_choice and error.model_missing)
        if failed and health.failed(began, time.monotonic(), config.breaker, asked_s):
            log.warning("%s keeps failing (%s), and is tried last.", target, error.code)
        if self._downstream.committed or self._downstream.gone or not (failed or error.overflow):
            raise error
        if error.overflow:
            self._overflowed(error, target)
            return None
        self._failure = error
        if (
            not error.falls_back
            or error.headers.get("x-should-retry") == "false"
            or asked_s > config.retry.max_wait
        ):
            return None
        wait_s = backoff_s(retry, config.retry.backoff, asked_s, random.random())
        return min(wait_s, config.retry.max_wait)

    def _refused(self, error: CallError, target: Target) -> None:
        """The gateway itself turned the call away from this model."""
        self._downstream.headers = {}
        deployments = self._plan.targets.deployments
        if error.overflow:
            self._overflowed(error, target)
        if error.overflow or isinstance(error, Untranslatable):
            self._refusals[target] = error
        elif error.code in _ABOUT_ONE_MODEL and target in deployments and len(deployments) > 1:
            if all(error.code != earlier.code for earlier in self._refusals.values()):
                self._refusals[target] = error
        else:
            self._services.record_refusal(self._call, target, error)
            # That a fallback cannot take the call is not why the call failed.
            if not (
                self._failure or self._overflow or (self._resting and target not in deployments)
            ):
                raise error

    def _overflowed(self, error: CallError, target: Target) -> None:
        self._overflow = error
        self._too_small = max(self._too_small, self._window(target) or 0)

    def _may_fit(self, target: Target) -> bool:
        if self._overflow is None:
            return True
        window = self._window(target)
        return window > self._too_small if window else target in self._plan.targets.deployments

    def _window(self, target: Target) -> int | None:
        return self._services.catalog.model(target).context_window

    async def _ask(self, target: Target, health: Health) -> None:
        """One attempt, and a second if the provider turns down a cap that the gateway chose."""
        services, call, downstream = self._services, self._call, self._downstream
        provider, model = services.providers[target.provider], services.catalog.model(target)
        edits = await call.off_loop(
            lambda: apply_overrides(call.request, call.decision, model, call.metadata.headers)
        )
        request = (edited := linted(services, call, model, *edits)).request
        outlives = not provider.stops_on_hangup or request.background
        health.in_flight += 1
        try:
            ceiling = None
            while True:
                outbound = await provider.prepare(request, model, call.metadata)
                admission = Admission(services, call, model, outbound)
                reservation = await admission.reserve(ceiling)
                attempt = Attempt(
                    services, call, downstream, outbound, admission.quoter, reservation, edited
                )
                try:
                    with downstream.outlived() if outlives else nullcontext():
                        await attempt.run(self._plan.route.first_byte_s, self._has_a_choice)
                    break
                except ProviderError as error:
                    may_retry = (
                        ceiling is None
                        and attempt.own_cap
                        and not (downstream.committed or downstream.gone)
                    )
                    if not may_retry or (ceiling := lower_cap(error, reservation.cap)) is None:
                        raise
        finally:
            health.in_flight -= 1
        if health.succeeded(request.stream, attempt.first_byte_s):
            log.info("%s works again.", target)
