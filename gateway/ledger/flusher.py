"""Moves settled rows from the journal's files to the database.

It reads the files back rather than keep rows in memory, so an outage costs only disk.
"""

import asyncio
import time

from gateway.database.connection import Database
from gateway.ledger.journal import Journal
from gateway.ledger.segments import read_batch
from gateway.ledger.storage import store_rows


class Flusher:
    def __init__(self, journal: Journal, database: Database) -> None:
        self.stored_sequence = 0
        self._journal = journal
        self._current_at = time.monotonic()
        self._segments = journal.segments
        self._database = database
        self._offset = 0
        self._turn = asyncio.Lock()

    @property
    def unstored(self) -> int:
        return self._journal.sequence - self.stored_sequence

    @property
    def lag_s(self) -> float:
        """No row has waited longer than this."""
        return time.monotonic() - self._current_at if self.unstored else 0

    async def flush(self) -> None:
        """Store what has been settled so far."""
        async with self._turn:
            began = time.monotonic()
            while len(self._segments) > 1:
                await self._flush_oldest()
                self._segments.popleft().unlink()
                self._offset = 0
            await self._flush_oldest()
            self._current_at = began

    async def _flush_oldest(self) -> None:
        segment = self._segments[0]
        size = segment.stat().st_size
        while self._offset < size:
            records, offset = await asyncio.to_thread(
                read_batch, segment, self._offset, only_settled=True
            )
            if offset == self._offset:
                return
            if rows := [record.row for record in records if record.step == "settle"]:
                async with self._database.write() as connection:
                    await store_rows(connection, rows)
                self.stored_sequence = rows[-1].sequence
            self._offset = offset
