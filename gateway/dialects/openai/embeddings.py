"""OpenAI embeddings."""

from collections.abc import Mapping

import msgspec
from msgspec.json import Decoder

from gateway.catalog.prompt import Prompt, RequestFeatures
from gateway.catalog.usage import Tokens, Usage
from gateway.dialects import fields
from gateway.dialects.base import Request, UsageTracker, try_decode
from gateway.dialects.body import Body
from gateway.dialects.openai.base import OpenAIDialect

_INPUT: Decoder[str | list[str | int | list[int]]] = Decoder(str | list[str | int | list[int]])


class _Usage(msgspec.Struct):
    prompt_tokens: fields.ReportedCount = None
    total_tokens: fields.ReportedCount = None


class _Reply(msgspec.Struct):
    usage: msgspec.Raw = fields.NULL
    error: object = None


_REPLY, _USAGE = Decoder(_Reply), Decoder(_Usage, strict=False)


class EmbeddingsUsageTracker(UsageTracker):
    def read_reply(self, content: bytes) -> bool:
        if (reply := try_decode(_REPLY, content)) is None:
            return False
        self.failed = bool(reply.error)
        usage = try_decode(_USAGE, reply.usage) or _Usage()
        if tokens := usage.prompt_tokens or usage.total_tokens:
            self.usage, self.final = Usage(Tokens(input=tokens)), True
        return True


class Embeddings(OpenAIDialect):
    api = "openai-embeddings"
    path = "/embeddings"
    prompt_field = "input"

    def read(self, body: Body, headers: Mapping[str, str]) -> Request:
        model = body.require("model", fields.MODEL)
        body.require("input", _INPUT)
        user = body.get("user", fields.TEXT) or ""
        return Request(self, body, model, RequestFeatures(len(body)), answers=0, user=user)

    def prompt(self, body: Body) -> Prompt:
        given = body.require("input", _INPUT)
        items = [given] if isinstance(given, str) else given
        arrays = [len(item) for item in items if isinstance(item, list)]
        arrays.append(sum(isinstance(item, int) for item in items))
        texts = [item for item in items if isinstance(item, str)]
        return Prompt(certain=texts, token_arrays=arrays, separate=True)

    def tracker(self, request: Request) -> UsageTracker:
        return EmbeddingsUsageTracker()


EMBEDDINGS = Embeddings()
