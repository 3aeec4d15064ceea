"""Takes in a large body. A spool has no name on the disk, so no crash can leave it behind."""

import asyncio
import os
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import IO

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from gateway.access.keys import Key
from gateway.config.loader import Config
from gateway.config.schema import Timeouts
from gateway.errors import CallError, invalid_request
from gateway.proxy.byte_budget import ByteBudget, Share
from gateway.proxy.downstream import Downstream
from gateway.proxy.parse import Parser, parts
from gateway.text import as_label

MAX_FILE_BYTES = 256 * 2**20
MAX_FORM_BYTES = MAX_FILE_BYTES + 2**16
MAX_SPOOLED_BYTES = 5 * MAX_FILE_BYTES

NewSpool = Callable[[], IO[bytes]]

_LEAST_BYTES = 2**24
"""What even a small upload counts as, so that there cannot be thousands at once."""
_MAX_FIELDS = 16
_MAX_FIELD_BYTES = 1_024
_NOT_A_FORM = "Send multipart/form-data with one `file` and its `purpose`."


@dataclass(frozen=True)
class Spooler:
    config: Config
    parser: Parser
    disk: ByteBudget

    @asynccontextmanager
    async def spools(self, key: Key, size_bytes: int | None) -> AsyncIterator[NewSpool]:
        """Creates temporary files for an upload, and deletes them when the block exits."""
        room = Share(self.disk, key.team or "", self.config.timeouts.request)
        try:
            await room.resize(min(max(size_bytes or MAX_FILE_BYTES, _LEAST_BYTES), MAX_FILE_BYTES))
            with ExitStack() as stack:
                yield lambda: stack.enter_context(tempfile.TemporaryFile())
        except ConnectionError:
            raise
        except OSError:
            message = "The gateway has no room for temporary files. Tell its operator."
            raise CallError(503, "spool_unavailable", message) from None
        finally:
            room.release()

    @asynccontextmanager
    async def room_for_lines(
        self, key: Key, downstream: Downstream, spool: IO[bytes]
    ) -> AsyncIterator[None]:
        """Holds the memory for one line at a time."""
        memory = self.parser.memory_of(key, downstream)
        await memory.resize(min(os.fstat(spool.fileno()).st_size, self.config.limits.body))
        try:
            yield
        finally:
            memory.release()


async def fill(
    spool: IO[bytes],
    read: Callable[[], Awaitable[bytes]],
    timeouts: Timeouts,
    most: int = MAX_FILE_BYTES,
) -> IO[bytes]:
    async for part in parts(read, timeouts, most):
        spool.write(part)
    spool.seek(0)
    return spool


async def read_upload(
    http: web.Request, new_spool: NewSpool, timeouts: Timeouts
) -> tuple[IO[bytes], str, dict[str, str]]:
    """Returns the file, its name, and the form's other fields."""
    file, name, fields = None, "", dict[str, str]()
    try:
        form = await http.multipart()
        for _ in range(_MAX_FIELDS):
            part = await asyncio.wait_for(form.next(), min(timeouts.request, timeouts.idle))
            if not isinstance(part, BodyPartReader):
                break
            if part.name == "file" and file is None:
                file = await fill(new_spool(), _reader(part), timeouts)
                name = as_label(part.filename or "upload")
            else:
                value = await fill(new_spool(), _reader(part), timeouts, _MAX_FIELD_BYTES)
                fields[as_label(part.name or "")] = value.read().decode()
    except (ValueError, AssertionError, KeyError, TimeoutError, HttpProcessingError):
        raise invalid_request(_NOT_A_FORM) from None
    if file is None or "purpose" not in fields or "file" in fields:
        raise invalid_request(_NOT_A_FORM)
    return file, name, fields


def _reader(part: BodyPartReader) -> Callable[[], Awaitable[bytes]]:
    async def read() -> bytes:
        while not part.at_eof():
            if chunk := await part.read_chunk(2**16):
                return chunk
        return b""

    return read
