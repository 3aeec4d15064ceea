"""One attempt at one provider: journal, send, relay, settle. Every way out settles it once."""

import asyncio
import logging
import time
from contextlib import nullcontext, suppress

from msgspec.structs import replace

from gateway.accounting.sums import amount_of
from gateway.catalog.counting import guess
from gateway.catalog.models import ModelFacts
from gateway.catalog.usage import Tokens, Usage
from gateway.config.loader import Target
from gateway.errors import CallError, ProviderError
from gateway.ledger.row import Row, Status, usage_fields
from gateway.money import usd
from gateway.providers.base import Outbound, Reply
from gateway.proxy.admission import Ticket
from gateway.proxy.call import Call
from gateway.proxy.client import Client, header_safe, rules_header
from gateway.proxy.limit_headers import budget_headers, rate_headers
from gateway.proxy.linting import Linted
from gateway.proxy.relay import Relay
from gateway.proxy.services import Services
from gateway.proxy.trail import Ending
from gateway.text import as_label

log = logging.getLogger(__name__)


class Attempt:
    def __init__(
        self,
        services: Services,
        call: Call,
        client: Client,
        outbound: Outbound,
        model: ModelFacts,
        ticket: Ticket,
        linted: Linted,
    ) -> None:
        self._services = services
        self._call = call
        self._client = client
        self._outbound = outbound
        self._model = model
        self._ticket = ticket
        self._linted = linted
        self._cap = ticket.cap if call.request.answers else None
        worst = ticket.worst
        self._in_doubt = replace(
            call.next_row("interrupted", model.target, ticket.hold.started_at),
            estimated=True,
            max_tokens=self._cap,
            **usage_fields(*worst.worst(ticket.cap)),
        )
        self._passage = outbound.passage(ticket.size.likely)
        self._meter = self._passage.meter
        self._relay = Relay(client, self._passage, self._stored, self._answered)
        self._answered_by = model.target
        self._reply: Reply | None = None
        self._sent_at = time.monotonic()
        self._ended = False

    async def run(self, first_byte_s: float | None, may_fail_over: bool) -> None:
        self._relay.may_fail_over = may_fail_over
        try:
            self._announce([*self._linted.changed, *self._outbound.set_cap(self._cap)])
            self._journal()
            await self._exchange(first_byte_s)
        except asyncio.CancelledError:
            self._end("interrupted" if self._services.calls.cut_off else "cancelled")
            raise
        except CallError as error:
            if isinstance(error, ProviderError):
                self._end("error", error.code, billed=error.may_bill)
            else:
                self._end("refused", error.code, billed=False)
            await self._released()
            raise
        finally:
            self._end("error", "internal_error")
            if self._reply:
                self._reply.close()

    async def _exchange(self, first_byte_s: float | None) -> None:
        try:
            async with asyncio.timeout(first_byte_s) if first_byte_s else nullcontext() as patience:
                self._reply = await self._outbound.send()
                await self._relay.run(self._reply, self._call.request.stream, patience)
        except TimeoutError:
            provider = self._model.target.provider
            message = f"Provider {provider} did not begin to answer within {first_byte_s} s."
            raise ProviderError(504, "provider_timeout", message, may_bill=True) from None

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
        hold = self._ticket.hold
        if request.stream or request.background:  # Any other is told after its own cost.
            headers |= budget_headers(hold)
        if hold.paces:
            headers |= rate_headers(hold, request.dialect, granted=True)
        self._client.headers = headers
        self._client.report(changed)

    def _journal(self) -> None:
        try:
            self._services.books.journal.open(self._in_doubt)
        except OSError:
            message = "The gateway cannot record calls just now, so it makes none. Try again."
            retry = {"retry-after": "5"}
            raise CallError(503, "journal_unavailable", message, headers=retry) from None

    async def _stored(self) -> None:
        """The client is about to learn the id of a response that the provider keeps."""
        self._in_doubt = replace(self._in_doubt, response_id=as_label(self._meter.reply_id))
        self._services.stored.note(self._in_doubt)
        if self._meter.pending:
            await self._services.background.announce(self._in_doubt)

    async def _answered(self) -> None:
        """The relay has the reply's last bytes in hand, and has not yet sent them."""
        self._client.report(self._passage.changed)
        if self._call.lever and self._relay.content and not self._meter.failed:
            await self._call.lever.review(self._relay.content)
        self._end(*self._outcome(self._relay.abandoned))
        # A store in this process knows before the client's next call can be read.
        if self._services.books.accountant.is_remote:
            await self._released()

    def _outcome(self, abandoned: bool) -> tuple[Status, str | None, bool]:
        if self._meter.failed:
            return "error", "provider_error", self._meter.output_seen > 0
        return "cancelled" if abandoned or self._meter.cancelled else "ok", None, True

    async def _released(self) -> None:
        if not self._meter.pending:
            await self._services.books.accountant.released(self._ticket.hold)

    def _end(self, status: Status, error: str | None = None, billed: bool = True) -> None:
        """With no await in it, so that no cancellation can split it."""
        if self._ended:
            return
        self._ended = True
        if self._meter.pending:  # The provider works on, so the hold stays.
            provider = self._services.providers[self._model.target.provider]
            self._services.background.follow(provider, self._in_doubt, self._meter, self._followed)
        else:
            self._settle(status, error, billed)

    def _followed(self) -> None:
        if self._meter.pending:  # Its worst case stands until some gateway learns better.
            self._services.settle(self._in_doubt, self._ticket.hold)
        else:
            self._settle(*self._outcome(abandoned=False))

    def _settle(self, status: Status, error: str | None, billed: bool) -> None:
        row, hold = self._in_doubt, self._ticket.hold
        try:
            row = self._final_row(status, error, billed)
        finally:  # Even a fault in pricing must leave a row, and no hold.
            named = as_label(self._meter.usage.model) if self._meter.usage else ""
            self._services.settle(row, hold, named, self._meter.reply_id)
        trail = self._call.trail
        trail.last = Ending(row, self._model.target, self._meter)
        if not self._client.committed:
            self._client.headers |= budget_headers(hold, since=amount_of(row))
            self._client.headers["x-tallygate-model"] = header_safe(str(self._answered_by))
            if row.cost_nanos is not None:
                self._client.headers["x-tallygate-cost-usd"] = usd(
                    trail.extra_nanos + row.cost_nanos
                )
        self._inspect(row)

    def _inspect(self, row: Row) -> None:
        if row.overrun_nanos:
            log.warning("Attempt %s was billed $%s past its hold.", row.id, usd(row.overrun_nanos))
        if row.response_id:
            self._services.stored.note(row)
        if self._meter.usage and self._meter.final:
            survey, reported = self._outbound.request.survey, self._meter.usage.tokens.input
            self._services.counter.learn(survey, self._model, self._ticket.size, reported)
        if self._linted.subject and row.input_tokens:
            self._services.inspector.answered(self._linted.subject, self._meter.usage)
        self._services.books.watch.spent(self._ticket.hold)

    def _final_row(self, status: Status, error: str | None, billed: bool) -> Row:
        ticket, meter, first_event_at = self._ticket, self._meter, self._relay.first_event_at
        usage, estimated = self._usage(billed)
        priced = self._services.catalog.price(self._model, usage, ticket.hold.started_at)
        overrun = (priced.bill.cost_nanos or 0) - (self._in_doubt.cost_nanos or 0)
        bounded = any(budget.hard for budget in ticket.hold.counters)
        self._answered_by = Target(self._model.target.provider, priced.model)
        provider_id = (self._reply and self._reply.request_id) or meter.reply_id
        row = replace(
            self._in_doubt,
            status=status,
            error=error,
            estimated=estimated or priced.guessed,
            overrun_nanos=max(0, overrun) if bounded else 0,
            service_tier=usage.terms.tier and as_label(usage.terms.tier),
            region=as_label(usage.terms.region or ""),
            provider_request_id=as_label(provider_id) or None,
            cut_short=meter.hit_cap and self.own_cap,
            latency_ms=self._ms_until(time.monotonic()),
            ttft_ms=None if first_event_at is None else self._ms_until(first_event_at),
            **usage_fields(usage.total, priced.bill),
        )
        return self._call.lever.mark(row, usage) if self._call.lever else row

    def _usage(self, billed: bool) -> tuple[Usage, bool]:
        """What the provider reported, completed by estimates. The flag says if it had to be."""
        meter, size, request = self._meter, self._ticket.size, self._outbound.request
        if meter.usage and meter.final:
            return meter.usage, False
        if not billed and meter.usage is None:
            return Usage(), False
        usage = meter.usage
        if usage is None:
            likely = size.likely
            if size.counted is None:
                with suppress(CallError):  # The body was malformed below its top level.
                    likely = guess(self._call.prompt)
            usage = Usage(Tokens(input=min(likely, size.most)), terms=request.survey.terms)
        seen = min(meter.output_seen, self._ticket.cap * request.answers)
        tokens = replace(usage.tokens, output=max(usage.tokens.output, seen))
        return replace(usage, tokens=tokens), True

    def _ms_until(self, moment: float) -> int:
        return round((moment - self._sent_at) * 1000)
