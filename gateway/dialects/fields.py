"""Decoders for the kinds of field that several dialects share."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta
from msgspec.json import Decoder

from gateway.text import MAX_LABEL_CHARS


class _Message(msgspec.Struct):
    role: str


class Item(msgspec.Struct):
    """Of a Responses request's input."""

    type: str | None = None
    role: str | None = None
    id: object = None

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or (self.type is None and self.role is None)


class Tool(msgspec.Struct):
    type: str | None = None
    max_uses: Annotated[int, Meta(ge=0, le=10_000)] | None = None


Reported = Annotated[int, Meta(ge=0, lt=2**31)] | None
"""A count in a provider's reply. A missing count differs from zero."""

ANYTHING: Decoder[Any] = Decoder()
FLAG = Decoder(bool)
TEXT = Decoder(str)
MODEL: Decoder[str] = Decoder(Annotated[str, Meta(min_length=1, max_length=MAX_LABEL_CHARS)])
OBJECT = Decoder(dict[str, Any])
OBJECTS = Decoder(list[dict[str, Any]])
TOOLS = Decoder(list[Tool])
MESSAGES: Decoder[list[_Message]] = Decoder(Annotated[list[_Message], Meta(min_length=1)])
