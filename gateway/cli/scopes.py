"""The options that say whose budget or rate limit is meant."""

from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gateway.budgets.scope import Scope
from gateway.cli.options import load_settings
from gateway.cli.output import note
from gateway.text import suggest

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncConnection


class Each(StrEnum):
    USER = "user"
    RUN = "run"


OrgOption = Annotated[bool, typer.Option("--org", help="Across all teams.")]
TeamOption = Annotated[str | None, typer.Option(metavar="NAME", help="This team's calls.")]
KeyOption = Annotated[
    str | None, typer.Option("--key", metavar="KEY", help="This key's calls, by its id or name.")
]
FeatureOption = Annotated[str | None, typer.Option(metavar="NAME", help="This feature's calls.")]
ModelOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="Calls to this alias, provider/model or model.")
]
EachOption = Annotated[
    Each | None, typer.Option(case_sensitive=False, help="For each end user or agent run apart.")
]
UserOption = Annotated[
    str | None, typer.Option(metavar="ID", help="One end user, in place of the default for each.")
]
RunOption = Annotated[
    str | None, typer.Option(metavar="ID", help="One run, in place of the default for each.")
]


@dataclass(frozen=True)
class ScopeOptions:
    org: bool = False
    team: str | None = None
    key: str | None = None
    feature: str | None = None
    model: str | None = None
    each: Each | None = None
    user: str | None = None
    run: str | None = None

    def check(self) -> None:
        """A forgotten `--team` must not set a budget for everyone."""
        if self.org and (self.team or self.key):
            raise typer.BadParameter("It leaves no room for --team or --key.", param_hint="--org")
        if not (self.org or self.team or self.key or self.feature or self.model or self.each):
            raise typer.BadParameter("Say whose it is.", param_hint="--team, --key or --org")
        if (self.user or self.run) and (self.each or not (self.team or self.key)):
            raise typer.BadParameter(
                "It needs --team, and no --each.", param_hint="--user or --run"
            )

    async def resolve(self, connection: "AsyncConnection", config: Path | None = None) -> Scope:
        from gateway.access.keys import find_key
        from gateway.access.teams import checked_name, find_team
        from gateway.errors import OperatorError

        labels = {"feature": self.feature, "user": self.user, "run": self.run}
        scope = Scope(
            each=str(self.each or ""),
            **{name: checked_name(v, f"A {name}") for name, v in labels.items() if v is not None},
            **({} if self.model is None else _model(checked_name(self.model, "A model"), config)),
        )
        if self.key is not None:
            key = await find_key(connection, self.key, self.team)
            if key.team is None:
                raise OperatorError(f"{key.id} has no team, and so makes no calls.")
            return replace(scope, team=key.team, key_id=key.id)
        return (
            scope
            if self.team is None
            else replace(scope, team=await find_team(connection, self.team))
        )


def _model(name: str, config: Path | None) -> dict[str, str]:
    """A name means what it would mean in a call."""
    from gateway.catalog.families import family_of, undated
    from gateway.config.loader import load_outline
    from gateway.config.vendors import VENDORS

    outline, name = load_outline(load_settings(config).config_file), name.lower()
    providers = {*VENDORS, "local", *map(str.lower, outline.providers)}
    provider, _, model = name.partition("/")
    if name in map(str.lower, outline.models):
        return {"alias": name}
    if provider in providers:
        return {"provider": provider, "model": undated(model)}
    routed = [d.model for alias in outline.models.values() if alias for d in alias.deployments]
    named = {undated(each.partition("/")[2]) for each in (*routed, *outline.catalog)}
    if undated(name) not in named and family_of(name).vendor is None:
        hint = suggest(name, [*outline.models, *named])
        note(f"Warning: the config has no model {name!r}, so this may match no call.{hint}")
    return {"model": undated(name)}
