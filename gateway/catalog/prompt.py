"""What a dialect tells the catalog about a request's input, before any reply has counted it."""

from dataclasses import dataclass, field

import msgspec

from gateway.catalog.usage import Terms


class Survey(msgspec.Struct, frozen=True):
    """What a glance at the body shows. It is taken for every call, so it decodes no text."""

    body_bytes: int
    media: int = 0
    """Images, documents and sounds, inline or by reference."""
    preambles: int = 0
    """Tools and schemas for which the provider adds instructions of its own."""
    provider_tools: int = 0
    """Tools that the provider runs, and whose results it bills as input."""
    stored_context: bool = False
    stored_tokens: int | None = None
    """The size of that context, where the ledger knows it."""
    web_search: bool = False
    file_search: bool = False
    max_web_searches: int | None = None
    writes_cache: bool = False
    writes_cache_1h: bool = False
    writes_cache_12h: bool = False
    audio_in: bool = False
    audio_out: bool = False
    terms: Terms = Terms()
    in_batch: bool = False

    @property
    def hides_input(self) -> bool:
        return bool(self.media or self.preambles or self.provider_tools or self.stored_context)


@dataclass
class Prompt:
    """The body's text, for when it has to be counted."""

    certain: list[str] = field(default_factory=list)
    """Text that the model is sure to read."""
    possible: list[str] = field(default_factory=list)
    """Text that the provider may drop or respell: schemas, tool calls, earlier reasoning."""
    messages: int = 0
    media: int = 0
    token_arrays: list[int] = field(default_factory=list)
    """The length of each input that came as token ids."""
    file_bytes: int = 0
    """Inline documents and sounds, whose tokens grow with their size."""
    separate: bool = False
    """Each input has the context window to itself, as for embeddings."""
