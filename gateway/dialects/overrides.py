"""Writes a policy's reasoning limits and sampling defaults into the client's own dialect."""

from collections.abc import Mapping

from gateway.catalog.abilities import USUAL_EFFORTS, Abilities
from gateway.catalog.models import ModelInfo
from gateway.dialects import fields
from gateway.dialects.anthropic.dialect import MESSAGES
from gateway.dialects.base import Request
from gateway.dialects.body import Body
from gateway.dialects.neutral.conversation import Json
from gateway.dialects.openai.chat.dialect import CHAT
from gateway.dialects.wire import BUDGETS
from policies.facts import EFFORTS, Effort
from policies.rules import Decision

_LEAST_BUDGET = 1_024


def apply_overrides(
    request: Request, decision: Decision, model: ModelInfo, headers: Mapping[str, str]
) -> tuple[Request, list[str]]:
    """Returns the request for one model and the changed fields. Adds nothing the model refuses."""
    changes: Json = {}
    if not request.answers:
        return request, []
    if decision.effort is not None or decision.thinking_budget is not None:
        limit = _Limit(decision, model.abilities, model.reasoning)
        edit = {CHAT.api: _in_chat, MESSAGES.api: _in_messages}.get(
            request.dialect.api, _in_responses
        )
        changes |= edit(request.body, limit)
    if decision.cap_limit and decision.cap_limit <= request.thinking_budget:
        left = changes.get("thinking", {"budget_tokens": request.thinking_budget})
        if decision.cap_limit <= left.get("budget_tokens", 0):
            changes |= _under_the_cap(request.body, decision.cap_limit)
    if decision.temperature is not None or decision.top_p is not None:
        changes |= _sampling(request, decision, model, headers)
    if not changes:
        return request, []
    return request.edited(changes, headers), list(changes)


class _Limit:
    """A rule's limit on reasoning. A limit on either effort or budget limits both."""

    def __init__(self, decision: Decision, can: Abilities, thinks_unasked: bool) -> None:
        most: Effort = next((level for level in EFFORTS if level == decision.effort), "max")
        budgets = [BUDGETS[most]] if decision.effort else []
        budgets += [] if decision.thinking_budget is None else [decision.thinking_budget]
        self.budget = min(budgets)
        self.can = can
        self._levels = [level for level in EFFORTS if BUDGETS[level] <= self.budget]
        self._unasked = can.usual_effort if thinks_unasked else "none"

    def effort(self, asked: object) -> Effort | None:
        """The effort to send in place of `asked`, or None if that is within the limit."""
        asked = asked or self._unasked
        known = self.can.efforts or (EFFORTS if self.can.budgets else ("none", *USUAL_EFFORTS))
        lower = next((level for level in reversed(known) if level in self._levels), known[0])
        return None if asked in self._levels or asked == lower else lower


def _in_chat(body: Body, limit: _Limit) -> Json:
    """Limits `reasoning_effort`, and the effort or budget in OpenRouter's `reasoning`."""
    changes: Json = {}
    reasoning = body.get("reasoning", fields.OBJECT) or {}
    lowered: Json = {}
    budget = reasoning.get("max_tokens")
    if isinstance(budget, int | float) and budget > limit.budget:
        lowered["max_tokens"] = limit.budget
    by_level = "effort" in reasoning or (reasoning and budget is None)
    if by_level and (effort := limit.effort(reasoning.get("effort") or "medium")):
        lowered["effort"] = effort
    if lowered:
        changes["reasoning"] = reasoning | lowered
    asked = body.get("reasoning_effort", fields.TEXT)
    if (asked or not reasoning) and (effort := limit.effort(asked)):
        changes["reasoning_effort"] = effort
    return changes


def _in_responses(body: Body, limit: _Limit) -> Json:
    reasoning = body.get("reasoning", fields.OBJECT) or {}
    effort = limit.effort(reasoning.get("effort"))
    return {"reasoning": reasoning | {"effort": effort}} if effort else {}


def _in_messages(body: Body, limit: _Limit) -> Json:
    thinking = body.get("thinking", fields.OBJECT) or {}
    output = body.get("output_config", fields.OBJECT) or {}
    kind, changes = thinking.get("type"), Json()
    thinks = kind != "disabled" and (kind is not None or limit.effort(None) is not None)
    if thinks and limit.budget < _LEAST_BUDGET and not limit.can.always_thinks:
        changes, kind = _without_thinking(body), "disabled"
    elif kind == "enabled" and thinking.get("budget_tokens", 0) > limit.budget:
        changes["thinking"] = thinking | {"budget_tokens": limit.budget}
    # Adaptive thinking is at high effort unless it is told otherwise.
    usual = {None: None, "enabled": "none", "disabled": "none"}.get(kind, "high")
    asked = output.get("effort") or usual
    if asked != "none" and (effort := limit.effort(asked)):
        changes["output_config"] = output | {"effort": "low" if effort == "none" else effort}
    return changes


def _under_the_cap(body: Body, cap: int) -> Json:
    """Lowers the thinking budget below the cap, or the provider would refuse the call."""
    if cap <= _LEAST_BUDGET:
        return _without_thinking(body)
    thinking = body.require("thinking", fields.OBJECT)
    return {"thinking": thinking | {"budget_tokens": max(_LEAST_BUDGET, cap // 2)}}


def _without_thinking(body: Body) -> Json:
    needs_it = any(mark.startswith(b"clear_thinking") for mark in body.marks)
    return {"thinking": {"type": "disabled"}, **dict.fromkeys(["context_management"] * needs_it)}


def _sampling(
    request: Request, decision: Decision, model: ModelInfo, headers: Mapping[str, str]
) -> Json:
    """The rule's sampling defaults, unless the client set `temperature` or `top_p` itself."""
    if not model.abilities.sampling or "temperature" in request.body or "top_p" in request.body:
        return {}
    given = {"temperature": decision.temperature, "top_p": decision.top_p}
    defaults = {name: value for name, value in given.items() if value is not None}
    if request.dialect is MESSAGES and model.family.vendor == "anthropic":
        if request.reasoning or not headers.get("anthropic-version", "2023").startswith("2023"):
            return {}
        name, value = next(iter(defaults.items()))  # Claude takes only one of the two.
        return {name: min(value, 1)}
    return defaults
