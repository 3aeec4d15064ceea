"""Takes in a large body. A spool has no name on the disk, so no crash can leave it behind."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from typing import IO

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from gateway.errors import CallError, invalid_request
from gateway.proxy.services import Services
from gateway.text import as_label

MAX_FILE_BYTES = 256 * 2**20

_MAX_FIELDS = 16
_MAX_FIELD_BYTES = 1_024
_NOT_A_FORM = "Send multipart/form-data with one `file` and its `purpose`."


@asynccontextmanager
async def spools(services: Services) -> AsyncIterator[Callable[[], IO[bytes]]]:
    """What makes them. They all end with the block."""
    try:
        async with services.spools:
            with ExitStack() as stack:
                yield lambda: stack.enter_context(tempfile.TemporaryFile())
    except ConnectionError:
        raise
    except OSError:
        message = "The gateway has no room for temporary files. Tell its operator."
        raise CallError(503, "spool_unavailable", message) from None


async def fill(
    spool: IO[bytes],
    read: Callable[[], Awaitable[bytes]],
    idle_s: float,
    most: int = MAX_FILE_BYTES,
) -> IO[bytes]:
    try:
        while part := await asyncio.wait_for(read(), idle_s):
            if spool.tell() + len(part) > most:
                message = f"This is larger than the gateway's limit of {most:,} bytes. Split it."
                raise CallError(413, "request_too_large", message)
            spool.write(part)
    except TimeoutError:
        message = f"The body stopped arriving for {idle_s:g} seconds."
        raise CallError(408, "request_timeout", message) from None
    except (web.RequestPayloadError, HttpProcessingError):
        raise invalid_request("The body does not match its Content-Encoding or length.") from None
    spool.seek(0)
    return spool


async def read_upload(
    http: web.Request, new_spool: Callable[[], IO[bytes]], idle_s: float
) -> tuple[IO[bytes], str, dict[str, str]]:
    """The file, its name, and the form's other fields."""
    file, name, fields = None, "", dict[str, str]()
    try:
        form = await http.multipart()
        for _ in range(_MAX_FIELDS):
            if not isinstance(part := await asyncio.wait_for(form.next(), idle_s), BodyPartReader):
                break
            if part.name == "file" and file is None:
                file = await fill(new_spool(), _reader(part), idle_s)
                name = as_label(part.filename or "upload")
            else:
                value = await fill(new_spool(), _reader(part), idle_s, _MAX_FIELD_BYTES)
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
