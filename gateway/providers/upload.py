"""Sends a large JSON body in slices, and lets go of each piece once it has left."""

import asyncio
from collections import deque
from collections.abc import Iterable

from aiohttp import Payload
from aiohttp.abc import AbstractStreamWriter

SLICE_BYTES = 2**18


class Upload(Payload):
    """A request body written in slices. One write would copy it into the socket's buffer."""

    _autoclose = True

    def __init__(self, pieces: Iterable[bytes | memoryview], idle_s: float) -> None:
        self._pieces = deque(memoryview(piece) for piece in pieces)
        super().__init__(None, content_type="application/json")
        self._size = sum(map(len, self._pieces))
        self._idle_s = idle_s

    def joined(self) -> bytes:
        return b"".join(self._pieces)

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return self.joined().decode(encoding, errors)

    async def write(self, writer: AbstractStreamWriter) -> None:
        while self._pieces:
            piece = self._pieces.popleft()
            for start in range(0, len(piece), SLICE_BYTES):
                async with asyncio.timeout(self._idle_s):
                    await writer.write(bytes(piece[start : start + SLICE_BYTES]))
