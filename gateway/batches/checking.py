"""Puts each line of a batch through the rules and the caps, as if it were a call."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

from aiohttp import web
from msgspec.structs import replace

from gateway.access.keys import Key
from gateway.batches.records import batch_api
from gateway.budgets.budget import Amount, Unit
from gateway.budgets.scope import Attribution
from gateway.catalog.usage import BATCH
from gateway.config.loader import Target
from gateway.cpu import unless_quick
from gateway.dialects.batches import OPENAI, BatchFormat, Line, line_key
from gateway.dialects.body import Body
from gateway.dialects.overrides import apply_overrides
from gateway.errors import FINAL, CallError, invalid_request
from gateway.ledger.row import Row, usage_fields
from gateway.providers.outbound import PassedOn
from gateway.providers.router import Targets
from gateway.proxy.authorize import authorize
from gateway.proxy.call import Call, call_of
from gateway.proxy.reserve import Quoter, require_price
from gateway.proxy.route import check_side_models
from gateway.proxy.services import Services
from gateway.proxy.sizing import Sizing

MAX_LINES = 100_000

_LINES_AT_A_STRETCH = 10
_MAX_CHANGED = 100


class Checked(NamedTuple):
    key: str
    line: bytes
    """As it is to be sent."""
    in_doubt: Row
    facts: Attribution
    worst: Amount


class Checker:
    def __init__(
        self, services: Services, http: web.Request, request_id: str, key: Key, form: BatchFormat
    ) -> None:
        self.started_at = datetime.now(UTC)
        self.first: Call | None = None
        self.headers: Mapping[str, str] = {}
        """For the provider."""
        self.changed: dict[str, None] = {}
        self._services = services
        self._http = http
        self._request_id = request_id
        self._key = key
        self._form = form
        self._first_target: Target | None = None
        self._numbers: dict[str, int] = {}

    @property
    def provider(self) -> str | None:
        """That of the first line, and so of all."""
        return self._first_target.provider if self._first_target else None

    async def check(self, lines: Iterable[tuple[int, bytes]]) -> AsyncIterator[Checked]:
        """Raises at the first line that cannot go, with its number."""
        team = self._key.team or ""
        for number, raw in lines:
            try:
                reading = partial(self._read, number, raw)
                yield await self._checked(number, *await unless_quick(team, len(raw), reading))
            except CallError as error:
                message = f"{self._form.unit} {number}: {error.message}"
                raise CallError(
                    error.status, error.code, message, param=error.param, headers=error.headers
                ) from None
            if len(self._numbers) % _LINES_AT_A_STRETCH == 0:
                await asyncio.sleep(0)
        if self.first is None:
            raise invalid_request("The batch has no requests.")

    def _read(self, number: int, raw: bytes) -> tuple[Line, Call]:
        line = self._form.read_line(Body(raw))
        request = line.dialect.read(line.body, self._http.headers)
        return line, call_of(self._http, f"{self._request_id}_{number}", self._key, request)

    async def _checked(self, number: int, line: Line, call: Call) -> Checked:
        key = line_key(line.custom_id)
        if (earlier := self._numbers.setdefault(key, number)) != number:
            message = f"Its `custom_id` is that of {self._form.unit.lower()} {earlier}. Change one."
            raise invalid_request(message, "custom_id")
        if len(self._numbers) > MAX_LINES:
            message = f"A batch may have {MAX_LINES:,} requests. Split it."
            raise CallError(413, "request_too_large", message)
        request, self.first = call.request, self.first or call
        with self._services.recording_refusal(call):
            if request.stream or request.background or request.previous:
                raise invalid_request(
                    "It cannot stream, run in the background or continue another."
                )
            if request.dialect is not self.first.request.dialect:
                raise invalid_request("All lines must have the same `url`.", "url")
            await allow_batches(self._services, call)
            return await self._priced(call, key, line, self._target(call))

    def _target(self, call: Call) -> Target:
        """There is no falling back, and all lines go to one provider."""
        services, first = self._services, self._first_target
        routed = services.router.targets(call.route, call.request.dialect, call.decision)
        able = [
            target
            for target in routed.deployments
            if (api := batch_api(services, target.provider)) and api.form is self._form
        ]
        if not able:
            message = f"{call.route!r} is at no provider of the kind {self._form.kind}."
            raise CallError(400, "batch_unsupported", f"{message} Name a model that is.")
        there = [target for target in able if self.provider in (None, target.provider)]
        if not there or (first and self._form is OPENAI and first not in there):
            where = f"It goes to {able[0]}, and the batch to {first}."
            raise CallError(400, "batch_unsupported", f"{where} Put it in a batch of its own.")
        target = first if first and first in there else there[0]
        check_side_models(services, call, Targets([target], []))
        self._first_target = first or target
        return target

    async def _priced(self, call: Call, key: str, line: Line, target: Target) -> Checked:
        services, config, facts = self._services, self._services.config, call.attribution(target)
        model = services.catalog.model(target)
        request, changed = apply_overrides(
            call.request, call.decision, model, call.metadata.headers
        )
        outbound = await services.providers[target.provider].prepare(request, model, call.metadata)
        if not isinstance(outbound, PassedOn):
            message = f"{target} does not take this API, and a batch is not translated."
            raise CallError(400, "batch_unsupported", f"{message} Use /v1/responses.")
        hard = [budget for budget in services.directory.budgets_for(facts) if budget.hard]
        sizing = Sizing(services.counter, config.max_tokens, call, model, request, None)
        await sizing.check_window(None)
        if hard and not sizing.counted:
            await sizing.count()
        quoter = Quoter(services.catalog, config.allowances, request, sizing)
        features = replace(quoter.limited(bool(hard), self.started_at), in_batch=True)
        quote, cap = quoter.quote(features, self.started_at), sizing.cap(None).tokens
        require_price(quote, cap, hard)
        # If its result never comes, it is charged as a live call whose end was not seen.
        if_lost = quoter.quote(features, self.started_at, sizing.high_estimate()).worst(cap)

        changed += outbound.set_cap(sent_cap := cap if request.answers else None, features)
        changed += call.dropped
        changed += ["model"] * (call.route.lower() != request.model.lower())
        changed += (
            [request.cap_field] if request.cap_field and request.cap not in (None, cap) else []
        )
        if len(self.changed) < _MAX_CHANGED:
            self.changed |= dict.fromkeys(changed)
        body, self.headers = outbound.for_a_batch
        in_doubt = replace(
            call.next_row("interrupted", target, self.started_at),
            estimated=True,
            max_tokens=sent_cap,
            service_tier=BATCH,
            held_nanos=quote.amount(cap).nanos if any(b.unit is Unit.USD for b in hard) else None,
            price_version=services.catalog.price_version,
            **usage_fields(*if_lost),
        )
        written = self._form.write_line(line, body)
        return Checked(key, written, in_doubt, facts, quote.amount(cap))


async def allow_batches(services: Services, call: Call) -> None:
    """Authorizes the call. Raises unless a rule turns batches on for it."""
    await authorize(services, call, is_a_step=False)
    if not call.decision.batch:
        message = "No rule turns on batches and files here. Ask the operator for `batch: true`."
        raise CallError(403, "batches_off", message, headers=FINAL)
