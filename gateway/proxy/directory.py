"""The keys and budgets in force, kept in memory so that a call never waits for the database."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime

from gateway.access.keys import PREFIX, Key, digest_of, list_keys
from gateway.access.roles import Role
from gateway.budgets.budget import Budget
from gateway.budgets.definitions import list_budgets
from gateway.database.connection import Database
from gateway.database.directory_changes import current_version
from gateway.errors import CallError

REFRESH_EVERY_S = 0.25


class Directory:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._version = -1
        self._keys: dict[str, Key] = {}
        self._budgets: dict[str, list[Budget]] = {}
        self._next_refresh = asyncio.Event()

    async def refresh(self) -> None:
        refreshed, self._next_refresh = self._next_refresh, asyncio.Event()
        try:
            async with self._database.read() as connection:
                if (version := await current_version(connection)) == self._version:
                    return
                keys, budgets = await list_keys(connection), await list_budgets(connection)
            self._version = version
            self._keys = {key.digest: key for key in keys}
            self._budgets = defaultdict(list)
            for budget in budgets:
                self._budgets[budget.team].append(budget)
        finally:
            refreshed.set()

    def budgets_of(self, team: str) -> Sequence[Budget]:
        return self._budgets.get(team, ())

    async def authenticate(self, headers: Mapping[str, str]) -> Key:
        """The caller's key, which may call models."""
        digests = [digest_of(secret) for secret in _offered(headers)]
        if digests and not any(digest in self._keys for digest in digests):
            # It may have been made a moment ago. Waiting costs the database nothing.
            with suppress(TimeoutError):
                await asyncio.wait_for(self._next_refresh.wait(), 4 * REFRESH_EVERY_S)
        key = next((self._keys[digest] for digest in digests if digest in self._keys), None)
        if key is None:
            problem = "This key is not known." if digests else "The request has no Tallygate key."
            fix = f"Send one, which starts with {PREFIX}, as `Authorization: Bearer` or x-api-key."
            raise CallError(401, "invalid_api_key", f"{problem} {fix}")
        if (state := key.state(datetime.now(UTC))) != "active":
            raise CallError(401, f"key_{state}", f"This key is {state}. Ask for a new one.")
        if key.role is not Role.MEMBER:
            message = f"A key with the role {key.role} cannot call models. Use a member's key."
            raise CallError(403, "role_denied", message)
        return key


def _offered(headers: Mapping[str, str]) -> list[str]:
    """A client may send both headers, with a vendor's key left over in one of them."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    secrets = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    return [secret.strip() for secret in secrets if secret.strip().startswith(PREFIX)]
