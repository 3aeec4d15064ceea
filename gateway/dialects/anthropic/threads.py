"""Anthropic's threads: histories that it stores. Its SDK's tool runner uses them unasked.

The SDK knows both error codes here, and answers them by sending the whole history.
"""

from typing import Annotated

import msgspec
from msgspec import Meta
from msgspec.json import Decoder

from gateway.dialects.base import Previous
from gateway.errors import Untranslatable
from gateway.text import MAX_LABEL_CHARS


class Thread(msgspec.Struct):
    type: str | None = None
    previous_message_id: Annotated[str, Meta(max_length=MAX_LABEL_CHARS)] | None = None

    @property
    def previous(self) -> Previous | None:
        if not self.previous_message_id:
            return None
        return Previous(self.previous_message_id, no_threads())


THREAD = Decoder(Thread)


def no_threads() -> Untranslatable:
    what, fix = "a history that Anthropic stores", "Send the whole history"
    return Untranslatable("thread", what, fix, "thread_unsupported_request")
