"""GET /v1/models: the aliases, and every provider's models as `provider/model`."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass

from gateway.access.keys import Key
from gateway.batches.listing import as_list
from gateway.config.loader import Config, Target
from gateway.providers.base import Provider
from gateway.providers.router import Router
from gateway.proxy.downstream import Downstream
from gateway.proxy.pipeline import Route


@dataclass(frozen=True)
class ModelRoutes:
    config: Config
    router: Router
    providers: Mapping[str, Provider]

    def routes(self) -> list[Route]:
        one = [Route(method, "/v1/models/{name:.+}", self._show) for method in ("GET", "HEAD")]
        return [Route("GET", "/v1/models", self._list), *one]

    async def _list(self, key: Key, downstream: Downstream) -> None:
        lists = await asyncio.gather(*(each.list_models() for each in self.providers.values()))
        listed = zip(self.providers, lists, strict=True)
        targets = [Target(name, model) for name, models in listed for model in models]
        owners = dict.fromkeys(self.config.aliases, "tallygate")
        owners |= {str(target): target.provider for target in (*self.config.targets, *targets)}
        downstream.reply_json(as_list([_entry(*each) for each in owners.items()], has_more=False))

    async def _show(self, key: Key, downstream: Downstream) -> None:
        name = downstream.http.match_info["name"]
        target = self.router.route(name).deployments[0]
        owner = "tallygate" if name.lower() in self.config.aliases else target.provider
        downstream.reply_json(_entry(name, owner))


def _entry(name: str, owner: str) -> dict[str, object]:
    """Returns the fields that each vendor's SDK requires. The epoch stands for an unknown date."""
    openai = {"id": name, "object": "model", "created": 0, "owned_by": owner}
    anthropic = {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
    return {**openai, **anthropic, "lifecycle": "active"}
