"""Measures a JSON document's nesting and its number of parts, without decoding it."""

from array import array
from itertools import accumulate
from typing import NamedTuple

MAX_DEPTH = 128
MAX_CONTAINERS = 200_000
MAX_VALUES = 1_000_000

_SLICE_BYTES = 2**18
_STEPS = bytes.maketrans(b"[{]},", b"\x01\x01\xff\xff\x00")
_NOT_STRUCTURE = bytes(byte for byte in range(256) if byte not in b'"[]{},')


class Shape(NamedTuple):
    depth: int = 0
    containers: int = 0
    """The number of objects and lists."""
    values: int = 0

    @property
    def decoded_bytes(self) -> int:
        """The approximate memory that the decoded values take, besides their text."""
        return 256 * self.containers + 48 * self.values


def shape_of(content: bytes) -> Shape:
    """Measures `content`, and stops early once any limit is passed."""
    deepest = depth = containers = values = in_string = 0
    escape = b""
    for start in range(0, len(content), _SLICE_BYTES):
        text = escape + content[start : start + _SLICE_BYTES]
        if in_string and b'"' not in text and b"\\" not in text:
            continue  # Such as the middle of a picture.
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" * text.endswith(b"\\")
        pieces = text.translate(_STEPS, _NOT_STRUCTURE).replace(b'""', b"").split(b'"')
        steps = b"".join(pieces[in_string::2])
        in_string = (in_string + len(pieces) - 1) % 2
        opened = steps.count(b"\x01")
        deepest = max(deepest, *accumulate(array("b", steps.replace(b"\0", b"")), initial=depth))
        depth += opened - steps.count(b"\xff")
        containers, values = containers + opened, values + steps.count(b"\0")
        if deepest > MAX_DEPTH or containers > MAX_CONTAINERS or values > MAX_VALUES:
            break
    return Shape(deepest, containers, values)
