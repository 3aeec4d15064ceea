"""GET /v1/models: the aliases, and every provider's models as `provider/model`."""

import asyncio

import msgspec
from aiohttp import web

from gateway.config.loader import Target
from gateway.proxy.downstream import Downstream
from gateway.proxy.services import Services


async def list_models(services: Services, http: web.Request, downstream: Downstream) -> None:
    await services.directory.authenticate(http.headers)
    names = list(services.providers)
    lists = await asyncio.gather(*(services.providers[name].list_models() for name in names))
    targets = [Target(name, m) for name, models in zip(names, lists, strict=True) for m in models]
    owners = dict.fromkeys(services.config.aliases, "tallygate")
    owners |= {str(target): target.provider for target in (*services.config.targets, *targets)}
    ids = list(owners)
    listing = {
        "object": "list",
        "data": [_entry(name, owner) for name, owner in owners.items()],
        "has_more": False,
        "first_id": ids[0] if ids else None,
        "last_id": ids[-1] if ids else None,
    }
    downstream.reply(msgspec.json.encode(listing))


async def show_model(services: Services, http: web.Request, downstream: Downstream) -> None:
    await services.directory.authenticate(http.headers)
    name = http.match_info["name"]
    target = services.router.route(name).deployments[0]
    owner = "tallygate" if name.lower() in services.config.aliases else target.provider
    downstream.reply(msgspec.json.encode(_entry(name, owner)))


def _entry(name: str, owner: str) -> dict[str, object]:
    """It has the fields that each vendor's SDK requires. The epoch stands for an unknown date."""
    openai = {"id": name, "object": "model", "created": 0, "owned_by": owner}
    anthropic = {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
    return {**openai, **anthropic, "lifecycle": "active"}
