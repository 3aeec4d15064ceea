"""The context of one console or admin API request: who is calling, and what they may see."""

import asyncio
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime

from aiohttp import web
from sqlalchemy.ext.asyncio import AsyncConnection

from gateway.access.keys import Key
from gateway.access.roles import Role
from gateway.catalog.usage import Terms
from gateway.config.loader import Target
from gateway.console.app import ConsoleApp, resolve
from gateway.errors import CallError
from gateway.storage.audit_log import Actor
from gateway.storage.directory_changes import changing_directory

READ_WITHIN_S = 120

ADMINS = (Role.ADMIN,)
SEE_ALL_TEAMS = (*ADMINS, Role.FINANCE)
READERS = (*SEE_ALL_TEAMS, Role.VIEWER)


@dataclass(frozen=True)
class Principal:
    name: str
    role: Role
    teams: tuple[str, ...] = ()
    """The teams that a viewer may see."""

    @classmethod
    def of(cls, key: Key) -> "Principal":
        name = key.id if key.label == key.id else f"{key.label} ({key.id})"
        return cls(name, key.role, (key.team,) if key.team and key.role.needs_team else ())

    @property
    def is_team_scoped(self) -> bool:
        return self.role not in SEE_ALL_TEAMS

    def require(self, roles: Collection[Role]) -> None:
        if self.role not in roles:
            message = f"This needs the role {' or '.join(roles)}, and yours is {self.role}."
            raise CallError(403, "role_denied", message)

    def sees(self, team: str | None) -> bool:
        own = map(str.casefold, self.teams)
        return self.role in SEE_ALL_TEAMS or (team is not None and team.casefold() in own)

    def team(self, asked: str | None) -> str | None:
        """Returns the team to filter by, or None for all teams, which a viewer never gets."""
        if asked is None:
            return None if self.role in SEE_ALL_TEAMS else self.teams[0]
        if not self.sees(asked):
            raise CallError(403, "role_denied", "A viewer sees only its own team.")
        return asked


class RequestContext:
    def __init__(self, console: ConsoleApp, principal: Principal, via: str) -> None:
        self.console = console
        self.principal = principal
        self.config, self.catalog = console.current()
        self.zone = self.config.timezone
        self.now = datetime.now(UTC)
        self.upload = b""
        self.path_values: dict[str, str] = {}
        self._actor = Actor(principal.name, via)

    async def serve(self, router: web.UrlDispatcher, http: web.Request) -> web.StreamResponse:
        """Runs the request's handler, which finds this context in `http[CONTEXT]`."""
        match = await resolve(router, http)
        http[CONTEXT], self.path_values = self, match
        return await match.handler(http)

    @asynccontextmanager
    async def read(self) -> AsyncIterator[AsyncConnection]:
        try:
            async with (
                asyncio.timeout(READ_WITHIN_S) as timeout,
                self.console.readers,
                self.console.database.read() as connection,
            ):
                yield connection
        except Exception:
            if timeout.expired():
                message = f"This took over {READ_WITHIN_S} seconds. Choose a team, or fewer days."
                raise CallError(503, "report_timeout", message) from None
            raise

    def change(self) -> AbstractAsyncContextManager[AsyncConnection]:
        self.principal.require(ADMINS)
        return changing_directory(self.console.database, self._actor)

    def rates_of(self, provider: str, model: str) -> Mapping[str, int]:
        return self.catalog.model(Target(provider, model)).tariff.rates(self.now, Terms(), 0)


CONTEXT = web.RequestKey("context", RequestContext)
