"""Whose a stored response is, and where. The ledger is the record; memory has the recent ones."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from sqlalchemy.ext.asyncio import AsyncConnection

from gateway.database.connection import Database, DatabaseUnavailable
from gateway.dialects.base import Previous
from gateway.dialects.neutral.seals import is_own_id
from gateway.errors import CallError
from gateway.ledger.responses import Origin, awaits_its_cost, find_origin, has_an_owner
from gateway.ledger.row import Row
from gateway.text import as_label, is_label

MAX_RECENT = 10_000
_PAUSES_S = (0, 0.25, 0.25, 0.5)  # Another gateway's row reaches the database within a second.


class StoredResponses:
    """Another team's response is answered for exactly as one that does not exist."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._recent: OrderedDict[tuple[str, str | None], Origin] = OrderedDict()
        self._readers = asyncio.Semaphore(2)  # The ledger needs the other connections.

    def note(self, row: Row) -> None:
        self._recent[row.team, row.response_id] = Origin.of(row)
        if len(self._recent) > MAX_RECENT:
            self._recent.popitem(last=False)

    async def to_continue(self, previous: Previous, team: str) -> Origin | None:
        if origin := await self._find(previous.id, team):
            return origin
        if previous.may_be_unknown:
            async with self._reading() as connection:
                if not await has_an_owner(connection, as_label(previous.id)):
                    return None
        raise previous.not_found

    async def to_open(self, response_id: str, team: str) -> Origin:
        if origin := await self._find(response_id, team):
            return origin
        why = "Its model's provider stores none." if is_own_id(response_id) else _WHOSE
        message = f"Response with id {as_label(response_id)!r} not found. {why}"
        raise CallError(404, "response_not_found", message)

    async def awaits_its_cost(self, response_id: str, team: str) -> bool:
        if (recent := self._recent.get((team, response_id))) and recent.tokens is not None:
            return False  # Its row may not have reached the database yet.
        async with self._reading() as connection:
            return await awaits_its_cost(connection, response_id, team)

    async def _find(self, response_id: str, team: str) -> Origin | None:
        if is_own_id(response_id) or not is_label(response_id):
            return None
        if origin := self._recent.get((team, response_id)):
            return origin
        for pause_s in _PAUSES_S:
            await asyncio.sleep(pause_s)
            async with self._reading() as connection:
                if origin := await find_origin(connection, response_id, team):
                    return origin
        return None

    @asynccontextmanager
    async def _reading(self) -> AsyncIterator[AsyncConnection]:
        try:
            async with self._readers, self._database.read() as connection:
                yield connection
        except DatabaseUnavailable:
            message = "The gateway cannot look up stored responses just now. Try again."
            retry = {"retry-after": "5"}
            raise CallError(503, "ledger_unavailable", message, headers=retry) from None


_WHOSE = "A team can use only those that it made through this gateway."
