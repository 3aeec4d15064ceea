"""Translates OpenAI's embeddings API to Gemini's `batchEmbedContents`."""

import base64
import struct
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from msgspec.json import Decoder

from gateway.catalog.usage import Tokens, Usage
from gateway.dialects.base import UsageTracker, try_decode
from gateway.dialects.body import Body
from gateway.dialects.fields import ReportedCount
from gateway.dialects.neutral.reading import Node
from gateway.dialects.transformers import PassThrough
from gateway.dialects.wire import present
from gateway.errors import Untranslatable, bad_reply


class _Usage(msgspec.Struct, rename="camel"):
    prompt_token_count: ReportedCount = None


class _Vector(msgspec.Struct):
    values: list[float]


class _Counted(msgspec.Struct, rename="camel"):
    usage_metadata: _Usage | None = None


class _Reply(msgspec.Struct):
    embeddings: list[_Vector]


_COUNTED, _REPLY = Decoder(_Counted), Decoder(_Reply)


class EmbeddingsDraft:
    def __init__(self, body: Body, model: str) -> None:
        root = Node.of(body)
        root.skip("model")
        given = root.need("input", str | list[Any])
        texts = [given] if isinstance(given, str) else given
        if not all(isinstance(text, str) for text in texts):
            raise Untranslatable("input", "OpenAI's token ids", "Send text")
        size = root.take("dimensions", Annotated[int, Meta(ge=1)])
        each = present({"model": f"models/{model}", "outputDimensionality": size})
        requests = [each | {"content": {"parts": [{"text": text}]}} for text in texts]
        self.model = model
        self.count = len(texts)
        self.in_base64 = root.take("encoding_format", Literal["float", "base64"]) == "base64"
        self.content = msgspec.json.encode({"requests": requests})
        self.changed = root.changes()


class _EmbeddingsUsageTracker(UsageTracker):
    def read_reply(self, content: bytes) -> bool:
        if (reply := try_decode(_COUNTED, content)) is None:
            return False
        if tokens := reply.usage_metadata and reply.usage_metadata.prompt_token_count:
            self.usage, self.final = Usage(Tokens(input=tokens)), True
        return True


class EmbeddingsTransformer(PassThrough):
    def __init__(self, draft: EmbeddingsDraft, likely_input: int) -> None:
        super().__init__(_EmbeddingsUsageTracker())
        self._draft = draft
        self._likely_input = likely_input

    def _whole(self, content: bytes) -> bytes:
        reply = try_decode(_REPLY, content)
        if reply is None or len(reply.embeddings) != self._draft.count:
            raise bad_reply("no embedding for some of the input")
        data = [
            {"object": "embedding", "index": index, "embedding": self._written(vector.values)}
            for index, vector in enumerate(reply.embeddings)
        ]
        tokens = self.tracker.usage.tokens.input if self.tracker.usage else self._likely_input
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        listed = {"object": "list", "data": data, "model": self._draft.model, "usage": usage}
        return msgspec.json.encode(listed)

    def _written(self, values: list[float]) -> object:
        if not self._draft.in_base64:
            return values
        return base64.b64encode(struct.pack(f"<{len(values)}f", *values)).decode()
