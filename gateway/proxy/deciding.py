"""Gathers the facts of a call, and puts them to the policy."""

import asyncio
import hashlib
from datetime import UTC, datetime

from msgspec.structs import replace

from gateway.budgets.budget import Budget, share_used
from gateway.budgets.meter import RUN_IDLE, BudgetCounter, Meter
from gateway.config.loader import Target
from gateway.errors import FINAL, CallError, StoreUnavailable
from gateway.proxy.call import Call
from gateway.proxy.services import Services
from policies.rules import Decision


async def decide(services: Services, call: Call, is_a_step: bool = True) -> None:
    """Sets the call's decision. Raises if that is to deny it."""
    policy = services.config.policies.policy
    asked = policy.conditions.variables
    if "steps" in asked or "budget_used" in asked:
        steps, used = await asyncio.gather(
            _steps(services, call, is_a_step) if "steps" in asked else _unasked(),
            _budget_used(services, call) if "budget_used" in asked else _unasked(),
        )
        outage = (steps is None and "steps" in asked) or (used is None and "budget_used" in asked)
        call.traits = replace(call.traits, steps=steps, budget_used=used, outage=outage)
    call.decision = policy.decide(call.policy_facts)
    if call.decision.deny is not None:
        raise denial(call.decision)


def denial(decision: Decision) -> CallError:
    rule = decision.by["deny"]
    doubt = ", whose condition could not be evaluated" if rule in decision.failed else ""
    message = f"{decision.deny} (Denied by the rule {rule!r}{doubt}.)"
    return CallError(403, "policy_denied", message, headers=FINAL)


def key_of(*parts: str) -> str:
    return hashlib.blake2b("\t".join(parts).encode(), digest_size=12).hexdigest()


async def _unasked() -> None:
    return None


async def _steps(services: Services, call: Call, is_a_step: bool) -> int | None:
    if not call.run:
        return 0
    if services.accounting.store_down:
        return None
    key, ttl_s = f"steps:{key_of(call.team, call.run)}", int(RUN_IDLE.total_seconds())
    try:
        return await services.accounting.kv.count(key, int(is_a_step), ttl_s)
    except StoreUnavailable:
        return None


async def _budget_used(services: Services, call: Call) -> float | None:
    """Among the budgets that would apply if the call went where it asks to."""
    now, zone = datetime.now(UTC), services.config.timezone
    counters: dict[Budget, BudgetCounter] = {}
    for target in services.router.deployments(call.request.model) or [Target("", "")]:
        attribution = call.attribution(target)
        for budget in services.directory.budgets_for(attribution):
            if counter := Meter.of(budget, zone).counter(attribution, now):
                counters[budget] = counter
    if counters and services.accounting.store_down:
        return None
    try:
        levels = await services.accounting.enforcer.read(list(counters.values()))
    except StoreUnavailable:
        return None
    if any(counter not in levels for counter in counters.values()):
        return None  # It is being rebuilt.
    return share_used((b, levels[c].spent + levels[c].doubt) for b, c in counters.items())
