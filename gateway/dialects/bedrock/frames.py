"""Parses AWS's binary event stream without botocore, which API keys do not need."""

import struct
from zlib import crc32

import msgspec

from gateway.dialects.neutral.toolbox import parse_object
from gateway.dialects.sse import Splitter
from gateway.errors import bad_reply

_PRELUDE = struct.Struct(">III")  # The frame's length, its headers' length, and their CRC.
_CRC_BYTES = 4
_STRING = 7
_VALUE_BYTES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}  # Types 6 and 7 state their own.


class FrameSplitter(Splitter):
    def feed(self, data: bytes) -> list[bytes]:
        buffer, frames = self._buffer, []
        buffer += data
        while len(buffer) >= _PRELUDE.size:
            length, headers, check = _PRELUDE.unpack_from(buffer)
            if check != crc32(buffer[:8]) or length < _PRELUDE.size + headers + _CRC_BYTES:
                raise bad_reply("a damaged event")
            if len(buffer) < length:
                break
            frame = bytes(buffer[:length])
            if int.from_bytes(frame[-_CRC_BYTES:]) != crc32(frame[:-_CRC_BYTES]):
                raise bad_reply("a damaged event")
            frames.append(frame)
            del buffer[:length]
        return frames

    def data(self, frame: bytes) -> bytes:
        """The frame as JSON with one key: the event's name, or `error`."""
        if not frame:
            return b""
        end = _PRELUDE.size + _PRELUDE.unpack_from(frame)[1]
        headers, payload = _headers(frame[_PRELUDE.size : end]), frame[end:-_CRC_BYTES]
        if headers.get(":message-type", "event") == "event":
            name = msgspec.json.encode(headers.get(":event-type", ""))
            return b"{%b:%b}" % (name, payload or b"{}")
        error = {
            "type": headers.get(":exception-type") or headers.get(":error-code"),
            "message": headers.get(":error-message"),
        }
        said = parse_object(payload.decode(errors="replace")) or {}
        return msgspec.json.encode({"error": error | said})


def _headers(data: bytes) -> dict[str, str]:
    """Parses a frame's string headers."""
    found, at = {}, 0
    while at < len(data):
        type_at = at + 1 + data[at]
        name, kind = data[at + 1 : type_at], int.from_bytes(data[type_at : type_at + 1])
        at = type_at + 1
        if (size := _VALUE_BYTES.get(kind)) is None:
            size, at = int.from_bytes(data[at : at + 2]), at + 2
        if kind == _STRING:
            found[name.decode(errors="replace")] = data[at : at + size].decode(errors="replace")
        at += size
    return found
