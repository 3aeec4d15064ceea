"""What drafts for Chat and for Responses have in common."""

from collections.abc import Iterable

from gateway.dialects.neutral.conversation import Json
from gateway.dialects.neutral.events import TokenLogprob
from gateway.dialects.neutral.markers import CacheMarker
from gateway.dialects.neutral.parts import Media
from gateway.dialects.neutral.schemas import all_required, has_a_map, rewritten
from gateway.dialects.neutral.toolbox import Tool, digest
from gateway.dialects.wire import Draft, present
from gateway.errors import Untranslatable

_MAX_USER_CHARS = 64


class OpenAIDraft(Draft):
    def _shared_settings(self) -> Json:
        conversation, own = self._conversation, self._to.vendor.whole_chat
        settings: Json = {"model": self._to.model.target.model, "stream": self._to.stream or None}
        if conversation.tools and conversation.one_call_at_a_time:
            settings["parallel_tool_calls"] = False
        sent = ["one_call_at_a_time", "detail"]
        if own:
            user = conversation.user
            fits = len(user) <= _MAX_USER_CHARS
            settings["safety_identifier"] = (user if fits else digest(user, 64)) or None
            settings |= conversation.openai_settings
            sent += [*conversation.openai_settings, *["user"] * fits]
        self._report_unsent(*sent)
        return settings

    def _function(self, tool: Tool) -> Json:
        strict = tool.strict and rewritten(tool.schema, all_required) == tool.schema
        if tool.strict != strict:
            self.report("strict")
        described = {"name": tool.name, "description": tool.description or None}
        return present({**described, "parameters": tool.schema, "strict": strict or None})

    def _schema(self) -> Json:
        """The output format's name and JSON schema."""
        wanted = self._conversation.format
        assert wanted is not None and wanted.schema is not None
        schema = wanted.schema
        if wanted.strict and self._to.vendor.kind in ("openai", "azure"):
            if has_a_map(schema):
                raise self._refusal("format", "a schema with `additionalProperties`")
            if (schema := rewritten(schema, all_required)) != wanted.schema:
                self.report("format")
        described = {"name": wanted.name, "description": wanted.description}
        return present({**described, "schema": schema, "strict": wanted.strict})

    def _breakpoint(self, marker: CacheMarker | None) -> Json:
        """The fields that mark a block. A marker with no place is reported."""
        if marker is None:
            return {}
        if not (self._can.cache_markers and self._to.vendor.whole_chat):
            self.report(marker.field)
            return {}
        if marker.long:
            self.report(f"{marker.field}.ttl")
        return {"prompt_cache_breakpoint": {"mode": "explicit"}}

    def _no_place_for(self, marker: CacheMarker | None) -> None:
        if marker:
            self.report(marker.field)

    def _note_last_marker(self) -> None:
        """Reports the top-level marker where it is lost. OpenAI caches unasked, but not as long."""
        marker = self._conversation.marker
        if marker and not self._to.vendor.whole_chat:
            self.report(marker.field)
        elif marker and marker.long:
            self.report(f"{marker.field}.ttl")


def as_url(media: Media) -> str:
    if media.kind == "audio":
        raise Untranslatable(media.path, "a sound")
    return media.url or f"data:{media.media_type};base64,{media.data}"


def write_logprobs(pieces: Iterable[Iterable[TokenLogprob]]) -> list[Json]:
    def entry(each: TokenLogprob) -> Json:
        token = each.token.decode(errors="backslashreplace")
        return {"token": token, "logprob": each.logprob, "bytes": list(each.token)}

    return [
        entry(each) | {"top_logprobs": list(map(entry, each.likeliest))}
        for piece in pieces
        for each in piece
    ]
