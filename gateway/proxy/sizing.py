"""How large a call's prompt is for one model, and what output cap that leaves."""

from dataclasses import replace

from gateway.catalog.counting import PromptSize, TokenCounter
from gateway.catalog.models import ModelFacts
from gateway.dialects.base import Request
from gateway.errors import CallError
from gateway.providers.base import ExactSize
from gateway.proxy.call import Call
from policies.caps import Cap, CapAsk, CapRule, CapTooLow, choose_cap

_CREDIBLE_ROOM = 1_024


class Sizing:
    """It starts from the body's bytes, and counts tokens only when asked to."""

    def __init__(
        self,
        counter: TokenCounter,
        everyone: CapRule,
        call: Call,
        model: ModelFacts,
        request: Request,
        exact: ExactSize | None,
    ):
        self._counter = counter
        self._rule = call.decision.cap_rule(everyone)
        self._call = call
        self._request = request
        self._exact = exact is not None
        self.model = model
        if exact:
            window = min(exact.context_window, model.context_window or exact.context_window)
            self.model = replace(model, context_window=window, overflows_past=window - 1)
            self.size = PromptSize.exact(exact.input_tokens)
        else:
            self.size = counter.bound(self._request.survey, model)
            if self._request.may_outgrow_window:
                self.model = replace(model, context_window=None, overflows_past=None)

    @property
    def counted(self) -> bool:
        return self.size.counted is not None

    @property
    def most(self) -> int:
        """One pass of a model reads no more than its window. Tools and batches take several."""
        one_pass = self._request.answers and not self._request.survey.provider_tools
        limit = self.model.overflows_past if one_pass else None
        return min(self.size.most, limit or self.size.most)

    async def count(self) -> None:
        survey, call = self._request.survey, self._call
        self.size = await self._counter.count(lambda: call.prompt, survey, self.model)

    async def check_window(self, ceiling: int | None) -> None:
        """Refuse a prompt that certainly overflows."""
        limit, window = self.model.overflows_past, self.model.context_window
        if limit is None or window is None:
            return
        # Without the model's tokenizer, no count is sure of more than a token for two bytes.
        spare = self._request.survey.body_bytes // 2 * (not self.model.family.vocabulary)
        if (
            not self.counted
            and self.size.most - spare + self._choose(ceiling, None).tokens > window
        ):
            await self.count()
        if self.size.least > limit:
            raise self._request.dialect.overflow(max(self.size.least, self.size.likely), window)

    def cap(self, ceiling: int | None) -> Cap:
        window, size = self.model.context_window, self.size
        room = window and window - size.likely
        # An estimate that leaves next to no room is likelier wrong than the prompt is that exact.
        # If it was right the provider says so for nothing, and the cap is lowered then.
        doubtful = room is not None and room < _CREDIBLE_ROOM and not size.precise
        return self._choose(ceiling, None if doubtful else room)

    def _choose(self, ceiling: int | None, room: int | None) -> Cap:
        request, model, configured = self._request, self.model, self._rule
        if not request.answers:
            return Cap(0, 0)
        ask = CapAsk(
            asked=request.cap,
            thinking_budget=0 if self._exact else request.thinking_budget,
            reasoning=request.reasoning or model.reasoning,
            output_limit=ceiling or model.max_output_tokens,
            room=room,
            room_is_exact=self._exact,
            least=request.least_cap,
        )
        try:
            return choose_cap(ask, configured)
        except CapTooLow:
            message = (
                f"This gateway limits max_tokens to {configured.limit}, which leaves no room after "
                f"a thinking budget of {request.thinking_budget}. Lower thinking.budget_tokens."
            )
            raise CallError(400, "max_tokens_limit", message, param="thinking") from None
