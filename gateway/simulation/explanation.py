"""What would become of one request, by the code that would serve it."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from gateway.catalog.counting import TokenCounter
from gateway.config.endpoints import HostedEndpoint
from gateway.config.loader import Target
from gateway.dialects.base import Request
from gateway.dialects.overrides import apply_overrides
from gateway.errors import CallError
from gateway.money import usd
from gateway.providers.base import Outbound
from gateway.providers.hosted import HostedProvider
from gateway.proxy.call import Call
from gateway.proxy.reserve import Quoter
from gateway.proxy.sizing import Sizing
from gateway.simulation.simulator import Simulator

_RESULTS = {True: "matched", False: "failed", None: "not matched"}


async def explain(simulator: Simulator, call: Call) -> dict[str, Any]:
    facts, policy = call.policy_facts, simulator.policy
    outcome = simulator.outcome(facts)
    call.decision = outcome.decision
    results = policy.conditions.evaluate(facts)
    rules = [
        {
            "name": rule.name,
            "when": rule.when,
            "result": _RESULTS[results.get(index)],
            "shadow": rule.shadow,
            "sets": _sets(rule.name, call),
        }
        for index, rule in enumerate(policy.rules)
    ]
    models = [
        {"model": str(target), "fallback": target in outcome.targets.fallbacks}
        | await _attempt(simulator, call, target)
        for target in (*outcome.targets.deployments, *outcome.targets.fallbacks)
    ]
    return {
        "policy_version": policy.version,
        "facts": policy.conditions.values(facts),
        "rules": rules,
        "route": outcome.route,
        "on_budget_spent": outcome.decision.on_budget_spent,
        "refused": outcome.refusal and outcome.refusal.message,
        "models": models,
    }


def _sets(rule: str, call: Call) -> Mapping[str, object]:
    """What it has the last word on. A rule in shadow mode shows what it would set."""
    decision = call.decision
    won = {name: getattr(decision, name) for name, by in decision.by.items() if by == rule}
    allows = {"allow": rule} if rule in decision.allow else {}
    return decision.shadow.get(rule) or won | allows


async def _attempt(simulator: Simulator, call: Call, target: Target) -> dict[str, object]:
    """The hold is the one that a budget with room to spare would take."""
    config, model = simulator.config, simulator.catalog.model(target)
    counter = TokenCounter(config.allowances)
    try:
        request, changed = apply_overrides(call.request, call.decision, model, {})
        outbound = await _prepared(simulator, call, target, request)
        request = outbound.request if outbound else request
        sizing = Sizing(counter, config.max_tokens, call, model, request, None)
        await sizing.check_window(None)
        cap = sizing.cap(None).tokens
        quoter, now = (
            Quoter(simulator.catalog, config.allowances, request, sizing),
            datetime.now(UTC),
        )
        quote = quoter.quote(quoter.limited(True, now), now)
        changed += outbound.set_cap(cap, quote.features) if outbound else []
    except CallError as error:
        return {"refused": error.message}
    hold = quote.amount(cap)
    held = {
        "hold_tokens": hold.tokens,
        "hold_usd": None if quote.unpriced(cap) else usd(hold.nanos),
    }
    return {"max_tokens": cap, **held, "changed": list(dict.fromkeys(changed))}


async def _prepared(
    simulator: Simulator, call: Call, target: Target, request: Request
) -> Outbound | None:
    """A local model is not loaded for this, so its input is a bound and not a count."""
    endpoint = simulator.config.providers[target.provider]
    if not isinstance(endpoint, HostedEndpoint):
        return None
    provider = HostedProvider(endpoint, simulator.config.timeouts)
    try:
        return await provider.prepare(request, simulator.catalog.model(target), call.metadata)
    finally:
        await provider.close()
