"""Moves settled rows from the journal's files to the database.

It reads the files back rather than keep rows in memory, so an outage costs only disk.
"""

import asyncio

from gateway.database.connection import Database
from gateway.ledger.journal import Journal
from gateway.ledger.segments import read_batch
from gateway.ledger.storage import store_rows


class Flusher:
    def __init__(self, journal: Journal, database: Database) -> None:
        self._segments = journal.segments
        self._database = database
        self._offset = 0

    @property
    def caught_up(self) -> bool:
        return len(self._segments) == 1 and self._offset == self._segments[0].stat().st_size

    async def flush(self) -> None:
        """Store what has been settled so far."""
        while len(self._segments) > 1:
            await self._flush_oldest()
            self._segments.popleft().unlink()
            self._offset = 0
        await self._flush_oldest()

    async def _flush_oldest(self) -> None:
        segment = self._segments[0]
        size = segment.stat().st_size
        while self._offset < size:
            records, offset = await asyncio.to_thread(read_batch, segment, self._offset)
            if offset == self._offset:
                return
            await store_rows(self._database, (r.row for r in records if r.step == "settle"))
            self._offset = offset
