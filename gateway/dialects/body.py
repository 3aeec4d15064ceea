"""A request's JSON body, parsed at the top level only, so that the rest keeps its bytes."""

import re
from array import array
from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from itertools import accumulate
from typing import Any, TypeVar

import msgspec

from gateway.dialects.neutral.seals import STAMP
from gateway.errors import invalid_request

MAX_DEPTH = 128
MAX_FIELDS = 1_000

_T = TypeVar("_T")

_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_ITEMS = msgspec.json.Decoder(list[msgspec.Raw])
_STAMP = STAMP.encode()
_NULL = msgspec.Raw(b"null")
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_STRUCTURE = bytes(byte for byte in range(256) if byte not in b'"[]{}')
_SPLIT_UP_TO_BYTES = 2**21
_ESCAPED_LETTER = re.compile(rb"\\u00(3[0-9]|5[fF]|6[1-9a-fA-F]|7[0-9aA])")
_HALF_A_PAIR = re.compile(rb"\\ud[89ab][0-9a-f]{2}(?!\\ud[c-f])", re.IGNORECASE)
_EMPTY_LIST = re.compile(rb"\[\s*\]")
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"')
_FILE_IDS = re.compile(rb'(?<!\\)"file_ids?"\s*:\s*\[?((?:\s*%b\s*,?)+)' % _STRING.pattern)
_MARK = re.compile(rb'"(?:type|ttl)"\s*:\s*"(\w{1,40})"')


class Body:
    """A key that appears twice counts as its last value, and only that value is sent on."""

    def __init__(self, content: bytes) -> None:
        self._content = content = content.removeprefix(b"\xef\xbb\xbf")
        try:
            if not content.isascii():
                content.decode()
            self._fields = _decode_fields(content)
            too_deep = any(map(_too_deep, self._fields.values()))
        except RecursionError:
            too_deep = True
        except UnicodeDecodeError as error:
            raise invalid_request(f"The body is not UTF-8 (byte {error.start}).") from None
        except msgspec.DecodeError as error:
            if not (too_deep := _depth(content) > MAX_DEPTH):
                raise invalid_request(
                    f"The body must be one JSON object. {_cause(error, content)}"
                ) from None
        if too_deep:
            raise invalid_request(f"The body is nested deeper than {MAX_DEPTH} levels. Flatten it.")
        self._present = {name for name, raw in self._fields.items() if raw != _NULL}
        if len(self._fields) > MAX_FIELDS:
            raise invalid_request(f"The body has more than {MAX_FIELDS} top-level fields.")

    def __len__(self) -> int:
        return len(self._content)

    def __contains__(self, name: str) -> bool:
        """A field that is null counts as absent."""
        return name in self._present

    @property
    def fields(self) -> Mapping[str, msgspec.Raw]:
        return self._fields

    def mentions(self, word: bytes) -> bool:
        return word in self._content

    def stamped(self, name: str) -> list[Any]:
        """A list's items, if any bears the gateway's stamp. Only those that do are decoded."""
        if _STAMP not in self._content or not bytes(self._fields.get(name, b"")).startswith(b"["):
            return []
        items = self.require(name, _ITEMS)
        return [_decoded(item) if _STAMP in bytes(item) else item for item in items]

    def has_items(self, name: str) -> bool:
        return name in self._present and not _EMPTY_LIST.match(self._fields[name])

    def names(self) -> list[str]:
        return [name for name in self._fields if name in self]

    def raw(self, name: str, otherwise: object = None) -> object:
        """A field as it was sent, to be encoded inside another document."""
        return self._fields[name] if name in self._present else otherwise

    def text(self, name: str) -> str:
        """A field as the JSON that was sent."""
        return bytes(self._fields[name]).decode()

    def get(self, name: str, decoder: "msgspec.json.Decoder[_T]") -> _T | None:
        if name not in self._present:
            return None
        try:
            return decoder.decode(self._fields[name])
        except msgspec.DecodeError as error:
            problem = _cause(error, bytes(self._fields[name])).replace("`$", f"`{name}")
            raise invalid_request(f"Invalid `{name}`: {problem}", name) from None

    def require(self, name: str, decoder: "msgspec.json.Decoder[_T]") -> _T:
        if (value := self.get(name, decoder)) is None:
            raise invalid_request(f"The request needs `{name}`.", name)
        return value

    @cached_property
    def marks(self) -> Mapping[bytes, int]:
        """How often each value of a `type` or `ttl` key occurs, at any depth.

        A quote inside a string is escaped, so text cannot pass for one of these.
        """
        found = _MARK.findall(self._plain)
        return Counter(found) if found else {}

    @property
    def file_ids(self) -> set[str]:
        """The values of every `file_id` and `file_ids`, at any depth."""
        found: set[str] = set()
        for value in _FILE_IDS.findall(self._plain) if b'"file_id' in self._plain else ():
            found.update(map(msgspec.json.decode, _STRING.findall(value)))
        return found

    @cached_property
    def _plain(self) -> bytes:
        return _ESCAPED_LETTER.sub(_unescaped, self._content)

    def rewrite(self, changes: Mapping[str, Any]) -> bytes:
        """The body with these fields set, or removed where the value is None."""
        fields = {**self._fields, **changes}
        return msgspec.json.encode({k: v for k, v in fields.items() if v is not None})


def _unescaped(code: re.Match[bytes]) -> bytes:
    return bytes([int(code[1], 16)])


def _cause(error: msgspec.DecodeError, content: bytes) -> str:
    if not isinstance(error, msgspec.ValidationError) and (half := _HALF_A_PAIR.search(content)):
        return f"{half[0].decode()} is half of a character. Do not cut text inside an emoji."
    return f"{error}."


def _decoded(item: msgspec.Raw) -> Any:
    try:
        return msgspec.json.decode(item)
    except msgspec.DecodeError:  # Such as a number out of range, which is the provider's to judge.
        return item


def _too_deep(field: msgspec.Raw) -> bool:
    """Measuring is slow. A long field is mostly a list, whose items have too few brackets."""
    if len(field) < 2 * MAX_DEPTH:
        return False
    is_list = len(field) <= _SPLIT_UP_TO_BYTES and memoryview(field)[0] == ord("[")
    parts, room = (_ITEMS.decode(field), MAX_DEPTH - 2) if is_list else ([field], MAX_DEPTH - 1)
    long = [bytes(part) for part in parts if len(part) > 2 * room]
    return any(_depth(part) > room for part in long if part.count(b"{") + part.count(b"[") > room)


def _depth(content: bytes) -> int:
    unescaped = content.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(_STEPS, _NOT_STRUCTURE).replace(b'""', b"")
    outside_strings = b"".join(marks.split(b'"')[::2])
    return max(accumulate(array("b", outside_strings)), default=0)
