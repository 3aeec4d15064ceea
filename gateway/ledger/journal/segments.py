"""The journal's files. A line is a CRC-32 in hex, a space, and one record in JSON."""

import logging
import zlib
from pathlib import Path
from typing import Literal

import msgspec

from gateway.errors import OperatorError
from gateway.ledger.row import Row

log = logging.getLogger(__name__)

SUFFIX = ".v1.journal"
BATCH_RECORDS = 1_000


class Record(msgspec.Struct, frozen=True):
    """An `open` record has the row that stands if no `settle` record ever follows it."""

    step: Literal["open", "settle"]
    row: Row


_OPENS = b'{"step":"open"'
_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Record).decode


def to_line(record: Record) -> bytes:
    data = _encode(record)
    return b"%08x %b\n" % (zlib.crc32(data), data)


def segment_path(folder: Path, number: int) -> Path:
    return folder / f"{number:012d}{SUFFIX}"


def list_segments(folder: Path) -> list[Path]:
    """Returns a journal's segments, oldest first."""
    segments = sorted(folder.glob("*.journal"))
    for segment in segments:
        if not segment.name.endswith(SUFFIX):
            raise OperatorError(
                f"{segment} was written by a newer Tallygate. Start that version to read it."
            )
    return segments


def read_batch(segment: Path, offset: int, only_settled: bool = False) -> tuple[list[Record], int]:
    """Reads records from `offset` on, and the offset after them. A line with no end is left."""
    records: list[Record] = []
    with segment.open("rb", buffering=2**18) as file:
        file.seek(offset)
        while len(records) < BATCH_RECORDS and (line := file.readline()).endswith(b"\n"):
            offset += len(line)
            if record := _parse(line, segment, only_settled):
                records.append(record)
    return records, offset


def from_line(line: bytes) -> Record:
    """Decodes a line that was never on a disk of the gateway's, and so cannot be torn."""
    return _decode(line.partition(b" ")[2])


def _parse(line: bytes, segment: Path, only_settled: bool) -> Record | None:
    checksum, _, data = line.strip().partition(b" ")
    try:
        if checksum == b"%08x" % zlib.crc32(data):
            return None if only_settled and data.startswith(_OPENS) else _decode(data)
    except msgspec.DecodeError:
        pass
    if line.strip():
        kept = segment.parent.with_name("damaged-records")
        log.error("A record in %s is damaged. It is kept in %s.", segment, kept)
        with kept.open("ab") as file:
            file.write(line)
    return None
