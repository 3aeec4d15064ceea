"""What a call must pass before any of it goes to a provider: the policy, and the rule for ids."""

from itertools import islice

from gateway.dialects.base import MAX_IDS
from gateway.dialects.neutral.signatures import is_own_id
from gateway.dialects.references import without
from gateway.errors import invalid_request
from gateway.proxy.call import Call
from gateway.proxy.deciding import decide
from gateway.proxy.name_limit import OTHER
from gateway.proxy.services import Services


async def authorize(services: Services, call: Call, is_a_step: bool = True) -> None:
    has_a_budget = call.feature in services.directory.features
    if call.feature and not (has_a_budget or services.features.admits(call.team, call.feature)):
        call.booked_feature = OTHER
    await decide(services, call, is_a_step)
    request, headers = call.request, call.metadata.headers
    if request.previous and is_own_id(request.previous.id):
        raise request.previous.elsewhere
    named = islice(request.dialect.references(request.body, headers), MAX_IDS + 1)
    if not (references := await call.off_loop(lambda: list(named))):
        return
    if len(references) > MAX_IDS:
        raise invalid_request(f"A request may name {MAX_IDS:,} stored objects at most.")
    owned = await services.ownership.require(call.team, references)

    if unknown := [each for each in references if each not in owned]:
        call.dropped = list(dict.fromkeys(each.path for each in unknown))
        call.request = await call.off_loop(
            lambda: request.edited(without(request.body, unknown), headers)
        )
    sizes = {each.id: each.size for each in owned.values() if each.size}
    call.request = call.request.with_files(sizes)
    if previous := request.previous:
        [call.continues, *_] = (
            each for each in owned.values() if (each.kind, each.id) == ("response", previous.id)
        )
        call.request = call.request.after(call.continues.tokens)
