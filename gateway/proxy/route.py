"""The models to try for a call, in order: by strategy, and then by where its conversation is."""

import random
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

from gateway.catalog.pricing import Item, price
from gateway.catalog.usage import Terms, Tokens
from gateway.config.loader import ModelRoute, Target
from gateway.dialects.openings import read_opening
from gateway.errors import FINAL, CallError, StoreUnavailable
from gateway.providers.router import Targets
from gateway.proxy.call import Call
from gateway.proxy.deciding import key_of
from gateway.proxy.services import Services
from gateway.text import as_label
from policies.choice import Candidate, order

AFFINITY_S = 3_600
CACHED_FROM_TOKENS = 1_024
LIKELY_OUTPUT_TOKENS = 500

_CHANCE = random.Random()


@dataclass
class Plan:
    route: ModelRoute
    targets: Targets
    conversation: str | None = None
    """The key under which its deployment is remembered."""
    home: str | None = None


async def plan_call(services: Services, call: Call) -> Plan:
    name = call.route
    if name != call.request.model and not services.router.deployments(name):
        message = (
            f"A rule sends this call to {name!r}, which is no model. Tell the gateway's operator."
        )
        raise CallError(503, "model_unavailable", message, headers=FINAL)
    plan = Plan(services.router.route(name), _targets(services, call, name))
    if call.request.previous and (origin := call.continues):
        plan.targets = _where_stored(
            services, call, plan.targets, Target(origin.provider, origin.model)
        )
    elif plan.route.affinity and len(plan.targets.deployments) > 1 and call.request.answers:
        await _bring_home(services, call, plan, name)
    if call.decision.allow:
        check_side_models(services, call, plan.targets)
    return plan


async def note_home(services: Services, plan: Plan, target: Target) -> None:
    """Its cache is now warm at the deployment that answered."""
    if plan.conversation and str(target) != plan.home and target in plan.targets.deployments:
        with suppress(StoreUnavailable):
            await services.accounting.kv.replace(plan.conversation, str(target), AFFINITY_S)


def _targets(services: Services, call: Call, name: str) -> Targets:
    dialect, ordered = call.request.dialect, partial(_ordered, services, call)
    found = services.router.targets(name, dialect, call.decision, ordered)
    if call.traits.images:  # If none is known to see, the provider or the translation says so.
        sees = [t for t in found.deployments if services.catalog.model(t).abilities.images]
        return Targets(sees or found.deployments, found.fallbacks)
    return found


def check_side_models(services: Services, call: Call, targets: Targets) -> None:
    policy = services.config.policies.policy
    for name in call.request.features.other_models:
        for target in (*targets.deployments, *targets.fallbacks):
            if rule := policy.forbids(call.decision, target.provider, name):
                message = (
                    f"The rule {rule!r} does not allow {as_label(name)!r}, which the request names."
                )
                raise CallError(403, "model_not_allowed", message, headers=FINAL)


def _ordered(services: Services, call: Call, route: ModelRoute) -> list[Target]:
    if len(route.deployments) == 1:
        return route.deployments
    candidates = []
    for target, weight in zip(route.deployments, route.weights, strict=True):
        health = services.health[target]
        cost = _likely_cost(services, call, target) if route.strategy == "cost" else None
        latency_s = health.latency_s.get(call.request.stream)
        candidates.append(Candidate(weight, cost, latency_s, health.in_flight))
    return [route.deployments[index] for index in order(candidates, route.strategy, _CHANCE)]


def _likely_cost(services: Services, call: Call, target: Target) -> int | None:
    output = min(call.request.cap or LIKELY_OUTPUT_TOKENS, LIKELY_OUTPUT_TOKENS)
    tokens = Tokens(input=call.traits.input_tokens, output=output * call.request.answers)
    rates = services.catalog.model(target).tariff.rates(datetime.now(UTC), Terms(), tokens.input)
    return price([Item(target.model, tokens, rates)]).cost_nanos


def _where_stored(services: Services, call: Call, routed: Targets, origin: Target) -> Targets:
    """A stored reply is continued where it is, even if a rule would now send the call elsewhere."""
    assert call.request.previous is not None
    provider = origin.provider
    there = [t for t in (*routed.deployments, *routed.fallbacks) if t.provider == provider]
    if not there and call.decision.route:
        with suppress(CallError):
            asked = _targets(services, call, call.request.model)
            there = [t for t in (*asked.deployments, *asked.fallbacks) if t.provider == provider]
    if not there:
        raise call.request.previous.elsewhere
    there.sort(key=lambda target: target != origin)
    return Targets(there[:1], there[1:])


async def _bring_home(services: Services, call: Call, plan: Plan, name: str) -> None:
    """The first call of a conversation claims its deployment, so two replicas cannot disagree."""
    if services.accounting.store_down:
        return
    request, deployments = call.request, plan.targets.deployments
    opening = None if call.run else await call.off_loop(lambda: read_opening(request))
    identity = ("opening", call.user, opening.text) if opening else ("run", call.run)
    key = f"home:{key_of(call.team, name.lower(), *identity)}"
    try:
        home = await services.accounting.kv.claim(key, str(deployments[0]), AFFINITY_S)
    except StoreUnavailable:
        return
    # A short first turn has nothing to keep warm, so many that are alike still spread out.
    if not opening or opening.goes_on or call.traits.input_tokens >= CACHED_FROM_TOKENS:
        plan.conversation, plan.home = key, home
        deployments.sort(key=lambda target: str(target) != home)
