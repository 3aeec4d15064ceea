"""One attempt at one provider: journal, send, relay, settle. Every way out settles it once."""

import asyncio
import logging
import math
import time
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from gateway.budgets.budget import Unit
from gateway.budgets.sums import amount_of
from gateway.catalog.usage import Tokens, Usage
from gateway.config.loader import Target
from gateway.cpu import LARGE_BYTES
from gateway.errors import CallError, ProviderError, Work
from gateway.ledger.row import Row, Status, overrun, usage_fields
from gateway.money import usd
from gateway.providers.base import Outbound, Reply
from gateway.proxy.call import Call
from gateway.proxy.doubt import GROWTH, Doubt, price_attempt, terms_fields
from gateway.proxy.downstream import Downstream, header_safe, rules_header
from gateway.proxy.limit_headers import budget_headers, rate_headers
from gateway.proxy.linting import Linted
from gateway.proxy.relay import Relay
from gateway.proxy.reserve import Quoter, Reservation
from gateway.proxy.services import Services
from gateway.proxy.trail import Ending
from gateway.text import as_label

log = logging.getLogger(__name__)

_NEGLIGIBLE_TOKENS = 32
_KEPT_BYTES = 2**16


class Attempt:
    def __init__(
        self,
        services: Services,
        call: Call,
        downstream: Downstream,
        outbound: Outbound,
        quoter: Quoter,
        reservation: Reservation,
        linted: Linted,
    ) -> None:
        self._services = services
        self._call = call
        self._outbound = outbound
        self._model = model = reservation.sizing.model
        self._provider = services.providers[model.target.provider]
        self._reservation = reservation
        self._linted = linted
        self._cap = reservation.cap if call.request.answers else None
        self._transformer = outbound.transformer(reservation.sizing.size.likely)
        self._tracker = self._transformer.tracker
        self._doubt = Doubt(services, call, outbound.request, quoter, reservation, self._tracker)
        self._if_killed = replace(
            call.next_row("interrupted", model.target, reservation.hold.started_at),
            max_tokens=self._cap,
            held_nanos=reservation.held(Unit.USD),
            price_version=services.catalog.price_version,
            **self._doubt.if_killed(),
        )
        self._relay = Relay(
            downstream, self._transformer, self._stored, self._answered, self._progressed
        )
        self._relay.on_commit = self._committed
        self._answered_by = model.target
        self._reply: Reply | None = None
        self._sent_at = time.monotonic()
        self._given_up = False
        """The call has stopped waiting for it."""
        self._ended = False

    async def run(self, first_byte_s: float | None, may_fail_over: bool) -> None:
        self._relay.may_fail_over = may_fail_over
        if not first_byte_s:
            return await self._exchange()
        exchange = self._services.calls.start(self._exchange())
        exchange.add_done_callback(self._exchanged)
        try:
            await asyncio.wait([exchange], timeout=first_byte_s)
            if exchange.done() or self._relay.first_event_at or self._relay.content is not None:
                return await exchange
        except asyncio.CancelledError:
            exchange.cancel()
            raise
        # A provider that bills to the end is read to the end, so that the row has its own count.
        self._given_up, self._relay.downstream = True, self._downstream.detached()
        if self._provider.stops_on_hangup:
            exchange.cancel()
            await asyncio.wait([exchange])
            await self._released()
        provider = self._model.target.provider
        message = f"Provider {provider} did not begin to answer within {first_byte_s} s."
        raise ProviderError(504, "provider_timeout", message)

    async def _exchange(self) -> None:
        is_sent = False
        try:
            writing = partial(self._outbound.set_cap, self._cap, self._reservation.quote.features)
            changed = await self._call.off_loop(writing)
            self._announce([*self._call.dropped, *self._linted.changed, *changed])
            self._journal()
            self._call.forget_prompt()
            is_sent = True
            self._reply = await self._outbound.send()
            await self._relay.run(self._reply, self._call.request.stream)
        except asyncio.CancelledError:
            status: Status = "interrupted" if self._services.calls.cut_off else "cancelled"
            self._end(status, work=Work.MAY_GO_ON if is_sent else Work.NOT_BEGUN)
            raise
        except CallError as error:
            if isinstance(error, ProviderError):
                self._end("error", error.code, error.work)
            else:
                self._end("refused", error.code, Work.NOT_BEGUN)
            await self._released()
            raise
        finally:
            self._end("error", "internal_error")
            self._relay.forget_hooks()
            if self._reply:
                self._reply.close()

    def _exchanged(self, task: asyncio.Task[None]) -> None:
        self._end("cancelled", work=Work.NOT_BEGUN)  # If it was cancelled before it started.
        error = None if task.cancelled() else task.exception()
        if self._given_up and not isinstance(error, CallError | None):
            log.error("Attempt %s failed with %s.", self._if_killed.id, type(error).__name__)

    @property
    def _downstream(self) -> Downstream:
        return self._relay.downstream

    @property
    def first_byte_s(self) -> float:
        return (self._relay.first_event_at or time.monotonic()) - self._sent_at

    @property
    def own_cap(self) -> bool:
        """Whether the gateway set the cap or lowered it."""
        return self._cap != self._call.request.cap

    def _announce(self, changed: list[str]) -> None:
        request, target = self._call.request, self._model.target
        headers = {"x-tallygate-model": header_safe(str(target))}
        headers |= rules_header(self._call.decision.rules)
        if self._linted.warning:
            headers["x-tallygate-lint"] = self._linted.warning
        if self._call.route.lower() != request.model.lower():
            changed = ["model", *changed]
        if self.own_cap:
            headers["x-tallygate-max-tokens"] = str(self._cap)
            if request.cap is not None and request.cap_field:
                changed = [request.cap_field, *changed]
        hold = self._reservation.hold
        if request.stream or request.background:  # Any other is told after its own cost.
            headers |= budget_headers(hold)
        if hold.rate_statuses:
            headers |= rate_headers(hold, request.dialect, granted=True)
        self._downstream.headers = headers
        self._downstream.report(changed)

    def _journal(self) -> None:
        try:
            self._services.accounting.journal.open(self._if_killed)
        except OSError:
            message = "The gateway cannot record calls just now, so it makes none. Try again."
            retry = {"retry-after": "5"}
            raise CallError(503, "journal_unavailable", message, headers=retry) from None

    def _committed(self) -> None:
        """No other attempt can follow, so the prompt may go if another call needs its memory."""
        if self._downstream.memory:
            self._downstream.memory.offer(self._drop_prompt)

    def _drop_prompt(self) -> int:
        """That costs the call its lint. Returns the bytes that it still holds."""
        if not self._ended:  # Otherwise the lint has it already, and the call is about to end.
            if self._call.request.body.weight <= LARGE_BYTES:
                self._reservation.sizing.high_estimate()  # In case the stream breaks off.
            self._call.forget_prompt()
            for body in {self._call.request.body, self._outbound.request.body}:
                body.drop_prompt()
        return self._call.request.body.weight

    def _progressed(self) -> float:
        """Journal what the stream has shown, so that a crash is charged by that."""
        tracker = self._tracker
        if not (tracker.usage or tracker.output_seen):
            return 1
        self._if_killed = row = replace(
            self._if_killed, made=tracker.made, **self._doubt.if_killed()
        )
        with suppress(OSError):  # The earlier record stands.
            self._services.accounting.journal.open(row)
        is_all = row.output_tokens >= self._reservation.cap * self._call.request.answers
        return math.inf if is_all else max(2 * row.output_tokens / GROWTH, tracker.output_seen + 1)

    async def _stored(self) -> None:
        """The client is about to learn the id of a response that the provider keeps."""
        self._if_killed = replace(self._if_killed, response_id=as_label(self._tracker.reply_id))
        self._services.ownership.note(self._if_killed)
        if self._tracker.pending:
            await self._services.background.announce(self._if_killed)

    async def _answered(self) -> None:
        """The relay has the reply's last bytes in hand, and has not yet sent them."""
        self._downstream.report(self._transformer.changed)
        lever = None if self._given_up else self._call.lever
        if lever and self._relay.content and not self._tracker.failed:
            await lever.review(self._relay.content)
        self._end(*self._outcome(self._relay.abandoned))
        if usage := self._reported:
            await self._reservation.sizing.reported(usage.tokens)
        # A store in this process knows before the client's next call can be read.
        if self._services.accounting.enforcer.is_remote:
            await self._released()

    def _outcome(self, abandoned: bool) -> tuple[Status, str | None, Work]:
        if self._tracker.failed:
            return "error", "provider_error", self._tracker.work
        return "cancelled" if abandoned or self._tracker.cancelled else "ok", None, Work.STOPPED

    async def _released(self) -> None:
        if not self._tracker.pending:
            await self._services.accounting.enforcer.released(self._reservation.hold)

    def _end(self, status: Status, error: str | None = None, work: Work = Work.MAY_GO_ON) -> None:
        """With no await in it, so that no cancellation can split it."""
        if self._ended:
            return
        if (
            self._tracker.pending
            and not self._given_up
            and self._call.request.body.weight > _KEPT_BYTES
        ):
            self._drop_prompt()  # It may be followed for a day.
        self._ended = True
        if self._given_up and status != "interrupted":
            status, error = "error", "provider_timeout"
        if self._tracker.pending:  # The provider works on, so the hold stays.
            follow = self._services.background.follow
            follow(self._provider, self._if_killed, self._tracker, self._followed)
        else:
            self._settle(status, error, work)

    def _followed(self) -> None:
        if self._tracker.pending:  # Its estimate stands until some gateway learns better.
            self._services.settle(self._if_killed, self._reservation.hold)
        else:
            self._settle(*self._outcome(abandoned=False))

    def _settle(self, status: Status, error: str | None, work: Work) -> None:
        row, hold = self._if_killed, self._reservation.hold
        try:
            row = self._final_row(status, error, work)
        finally:  # Even a fault in pricing must leave a row, and no hold.
            named = as_label(self._tracker.usage.model) if self._tracker.usage else ""
            self._services.settle(row, hold, named, self._tracker.reply_id)
        trail = self._call.trail
        if not self._given_up:
            trail.last = Ending(row, self._model.target, self._tracker)
        if not self._downstream.committed:
            self._downstream.headers |= budget_headers(hold, since=amount_of(row))
            self._downstream.headers["x-tallygate-model"] = header_safe(str(self._answered_by))
            if row.cost_nanos is not None:
                self._downstream.headers["x-tallygate-cost-usd"] = usd(
                    trail.extra_nanos + row.cost_nanos
                )
        self._inspect(row)

    def _inspect(self, row: Row) -> None:
        services, call, model = self._services, self._call, self._model
        if row.overrun_nanos:
            log.warning("Attempt %s was billed $%s past its hold.", row.id, usd(row.overrun_nanos))
        if (usage := self._reported) and (quote := self._reservation.quote).is_one_pass:
            services.counter.learn(
                quote.features, model, self._reservation.sizing.size, usage.tokens.input
            )
            services.recent.add(call.team, model.target, call.traits.input_tokens, usage.tokens)
            services.catalog.note_served(model, quote.features.terms, usage.terms)
        if self._linted.subject and row.input_tokens:
            services.inspector.answered(self._linted.subject, self._tracker.usage)
        services.accounting.monitor.spent(self._reservation.hold)

    @property
    def _reported(self) -> Usage | None:
        """The provider's last word, unless it has a zero for a long prompt or answer."""
        tracker = self._tracker
        if (usage := tracker.usage) is None or not tracker.final:
            return None
        has_input = usage.tokens.input or self._call.traits.input_tokens <= _NEGLIGIBLE_TOKENS
        is_whole = has_input and (usage.tokens.output or tracker.output_seen <= _NEGLIGIBLE_TOKENS)
        return usage if is_whole or usage.sub_calls or usage.stated_nanos is not None else None

    def _final_row(self, status: Status, error: str | None, work: Work) -> Row:
        tracker, first_event_at = self._tracker, self._relay.first_event_at
        provider_id = (self._reply and self._reply.request_id) or tracker.reply_id
        row = replace(
            self._if_killed,
            status=status,
            error=error,
            made=tracker.made,
            provider_request_id=as_label(provider_id) or None,
            cut_short=tracker.hit_cap and self.own_cap,
            latency_ms=self._ms_until(time.monotonic()),
            ttft_ms=None if first_event_at is None else self._ms_until(first_event_at),
            **{"doubt_nanos": 0, "doubt_tokens": 0} | self._charge(status, work),
        )
        if (lever := self._call.lever) is None:
            return row
        usage = tracker.usage or Usage(Tokens(input=row.input_tokens, output=row.output_tokens))
        return replace(row, lever=lever.name) if self._given_up else lever.mark(row, usage)

    def _charge(self, status: Status, work: Work) -> dict[str, Any]:
        """The row's usage: as the provider reported it, or else by the rule for doubt."""
        tracker, usage = self._tracker, self._reported
        if usage is None and (work is not Work.NOT_BEGUN or tracker.usage):
            is_over = tracker.answer_finished or tracker.failed or self._provider.stops_on_hangup
            if work is Work.MAY_GO_ON and is_over:
                work = Work.STOPPED
            elif status == "interrupted":
                return self._doubt.at_shutdown()
            all_shown = self._call.request.stream or self._relay.content is not None
            return self._doubt.most(work, time.monotonic() - self._sent_at, all_shown)
        if usage is None:
            usage = Usage()
        elif usage.terms.tier is None:  # It does not say that it served another than was asked.
            usage = replace(usage, terms=replace(usage.terms, tier=self._asked_tier))
        priced = price_attempt(self._services.catalog, self._reservation, usage)
        self._answered_by = Target(self._model.target.provider, priced.model)
        return {
            "estimated": priced.guessed,
            "overrun_nanos": overrun(self._if_killed.held_nanos, priced.bill),
            **usage_fields(usage.total, priced.bill),
            **terms_fields(usage.terms),
        }

    @property
    def _asked_tier(self) -> str | None:
        return self._reservation.quote.features.terms.normal().tier

    def _ms_until(self, moment: float) -> int:
        return round((moment - self._sent_at) * 1000)
