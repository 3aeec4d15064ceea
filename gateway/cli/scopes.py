"""The options that say whose budget or rate limit is meant."""

from dataclasses import dataclass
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

    from gateway.admin.scopes import ModelNames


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
        from gateway.admin.scopes import ModelNames, named_scope

        models = ModelNames() if self.model is None else _model_names(self.model.lower(), config)
        names = {name: value for name, value in vars(self).items() if name not in ("org", "each")}
        return await named_scope(connection, models, each=self.each and str(self.each), **names)


def _model_names(name: str, config: Path | None) -> "ModelNames":
    """Warns if `name` is none of them, nor of a known line of models."""
    from gateway.admin.scopes import ModelNames
    from gateway.catalog.families import family_of
    from gateway.config.loader import load_outline
    from policies.model_names import undated

    outline = load_outline(load_settings(config).config_file)
    names = ModelNames({*map(str.lower, outline.models)}, {*map(str.lower, outline.providers)})
    routed = [d.model for alias in outline.models.values() if alias for d in alias.deployments]
    named = {undated(each.partition("/")[2]) for each in (*routed, *outline.catalog)}
    is_bare = names.scope(name).fixed.keys() == {"model"}
    if is_bare and undated(name) not in named and family_of(name).vendor is None:
        hint = suggest(name, [*outline.models, *named])
        note(f"Warning: the config has no model {name!r}, so this may match no call.{hint}")
    return names
