"""One attempt at one provider: journal, send, relay, settle. Every way out settles it once."""

import asyncio
import logging
import time
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from msgspec.structs import replace

from gateway.accounting.sums import Spend
from gateway.catalog.models import ModelFacts
from gateway.catalog.pricing import Bill
from gateway.catalog.usage import Tokens, Usage
from gateway.config.loader import Target
from gateway.errors import CallError, ProviderError
from gateway.ledger.row import Row, Status
from gateway.money import usd
from gateway.providers.base import Outbound, Reply
from gateway.proxy.admission import Ticket
from gateway.proxy.call import Call
from gateway.proxy.client import Client
from gateway.proxy.limit_headers import budget_headers, rate_headers
from gateway.proxy.relay import Relay
from gateway.proxy.services import Services
from gateway.text import as_label

log = logging.getLogger(__name__)

_MAX_CHANGED_CHARS = 1_024


class Attempt:
    def __init__(
        self, services: Services, call: Call, client: Client, model: ModelFacts, ticket: Ticket
    ) -> None:
        self._services = services
        self._call = call
        self._client = client
        self._model = model
        self._ticket = ticket
        self._cap = ticket.cap if call.request.answers else None
        worst = ticket.worst
        self._in_doubt = replace(
            call.next_row("interrupted", model.target, ticket.hold.started_at),
            estimated=True,
            max_tokens=self._cap,
            **_usage_fields(worst.tokens(ticket.cap), worst.bill(ticket.cap)),
        )
        self._meter = call.request.dialect.meter(call.request)
        self._relay = Relay(client, self._meter, self._answered)
        self._answered_by = model.target
        self._reply: Reply | None = None
        self._sent_at = time.monotonic()
        self._settled = False

    async def run(self, outbound: Outbound) -> None:
        try:
            self._announce(outbound.set_cap(self._cap))
            self._journal()
            self._reply = await outbound.send()
            await self._relay.run(self._reply, self._call.request.stream)
        except asyncio.CancelledError:
            self._settle("interrupted" if self._services.calls.cut_off else "cancelled")
            raise
        except CallError as error:
            if isinstance(error, ProviderError):
                self._settle("error", error.code, billed=error.may_bill)
            else:
                self._settle("refused", error.code, billed=False)
            await self._services.books.accountant.released(self._ticket.hold)
            raise
        finally:
            self._settle("error", "internal_error")
            if self._reply:
                self._reply.close()

    @property
    def own_cap(self) -> bool:
        """Whether the gateway set the cap or lowered it."""
        return self._cap != self._call.request.cap

    def _announce(self, changed: list[str]) -> None:
        request, target = self._call.request, self._model.target
        headers = {"x-tallygate-model": _header_safe(str(target))}
        if self.own_cap:
            headers["x-tallygate-max-tokens"] = str(self._cap)
            if request.cap is not None and request.cap_field:
                changed = [request.cap_field, *changed]
        if changed:
            names = ",".join(map(_header_safe, dict.fromkeys(changed)))
            headers["x-tallygate-changed"] = names[:_MAX_CHANGED_CHARS]
        hold = self._ticket.hold
        headers |= budget_headers(hold) | rate_headers(hold, request.dialect, granted=True)
        self._client.headers = headers

    def _journal(self) -> None:
        try:
            self._services.books.journal.open(self._in_doubt)
        except OSError:
            message = "The gateway cannot record calls just now, so it makes none. Try again."
            retry = {"retry-after": "5"}
            raise CallError(503, "journal_unavailable", message, headers=retry) from None

    async def _answered(self) -> None:
        """The relay has the reply's last bytes in hand, and has not yet sent them."""
        if self._meter.failed:
            self._settle("error", "provider_error", billed=self._meter.output_seen > 0)
        else:
            self._settle("cancelled" if self._relay.abandoned else "ok")
        await self._services.books.accountant.released(self._ticket.hold)

    def _settle(self, status: Status, error: str | None = None, billed: bool = True) -> None:
        """With no await in it, so that no cancellation can split it."""
        if self._settled:
            return
        self._settled = True
        row, hold = self._in_doubt, self._ticket.hold
        try:
            row = self._final_row(status, error, billed)
        finally:  # Even a fault in pricing must leave a row, and no hold.
            self._services.books.accountant.settle(row, hold)
        if not self._client.committed:
            self._client.headers |= budget_headers(hold, since=Spend.of(row).amount)
            self._client.headers["x-tallygate-model"] = _header_safe(str(self._answered_by))
            if row.cost_nanos is not None:
                self._client.headers["x-tallygate-cost-usd"] = usd(row.cost_nanos)
        self._inspect(row)

    def _inspect(self, row: Row) -> None:
        if row.overrun_nanos:
            log.warning("Attempt %s was billed $%s past its hold.", row.id, usd(row.overrun_nanos))
        if self._meter.usage and self._meter.final:
            survey, reported = self._call.request.survey, self._meter.usage.tokens.input
            self._services.counter.learn(survey, self._model, self._ticket.size, reported)
        self._services.books.watch.spent(self._ticket.hold)

    def _final_row(self, status: Status, error: str | None, billed: bool) -> Row:
        ticket, meter, first_event_at = self._ticket, self._meter, self._relay.first_event_at
        usage, estimated = self._usage(billed)
        priced = self._services.catalog.price(self._model, usage, ticket.hold.started_at)
        overrun = (priced.bill.cost_nanos or 0) - (self._in_doubt.cost_nanos or 0)
        bounded = any(budget.hard for budget in ticket.hold.counters)
        self._answered_by = Target(self._model.target.provider, priced.model)
        provider_id = (self._reply and self._reply.request_id) or meter.reply_id
        return replace(
            self._in_doubt,
            status=status,
            error=error,
            estimated=estimated or priced.guessed,
            overrun_nanos=max(0, overrun) if bounded else 0,
            service_tier=usage.terms.tier and as_label(usage.terms.tier),
            provider_request_id=as_label(provider_id) or None,
            cut_short=meter.hit_cap and self.own_cap,
            latency_ms=self._ms_until(time.monotonic()),
            ttft_ms=None if first_event_at is None else self._ms_until(first_event_at),
            **_usage_fields(usage.total, priced.bill),
        )

    def _usage(self, billed: bool) -> tuple[Usage, bool]:
        """What the provider reported, completed by estimates. The flag says if it had to be."""
        meter, size, request = self._meter, self._ticket.size, self._call.request
        if meter.usage and meter.final:
            return meter.usage, False
        if not billed and meter.usage is None:
            return Usage(), False
        usage = meter.usage
        if usage is None:
            likely = size.likely
            if size.counted is None:
                with suppress(CallError):  # The body was malformed below its top level.
                    likely = self._services.counter.guess(self._call.prompt)
            usage = Usage(Tokens(input=min(likely, size.most)), terms=request.survey.terms)
        seen = min(meter.output_seen, self._ticket.cap * request.answers)
        tokens = replace(usage.tokens, output=max(usage.tokens.output, seen))
        return replace(usage, tokens=tokens), True

    def _ms_until(self, moment: float) -> int:
        return round((moment - self._sent_at) * 1000)


def _usage_fields(tokens: Tokens, bill: Bill) -> dict[str, Any]:
    return {
        "input_tokens": tokens.input,
        "cache_read_tokens": tokens.cache_read,
        "cache_write_tokens": tokens.cache_write,
        "output_tokens": tokens.output,
        "reasoning_tokens": tokens.reasoning,
        "cost_nanos": bill.cost_nanos,
        "charges": bill.charges,
    }


def _header_safe(text: str) -> str:
    return quote(text, safe="/:@+[]")
