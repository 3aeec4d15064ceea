"""What one attempt consumed, in terms that no longer depend on the provider."""

import msgspec

BATCH = "batch"
"""The service tier of a batch's lines."""


class Tokens(msgspec.Struct, frozen=True, kw_only=True):
    """Counts as reported. `input` and `output` are wholes, and the others are parts of them."""

    input: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0
    """The part of `cache_write` that lives for an hour."""
    cache_write_12h: int = 0
    input_audio: int = 0
    output: int = 0
    reasoning: int = 0
    output_audio: int = 0
    web_searches: int = 0
    file_searches: int = 0

    def __add__(self, other: "Tokens") -> "Tokens":
        return Tokens(**{f: getattr(self, f) + getattr(other, f) for f in self.__struct_fields__})


class Terms(msgspec.Struct, frozen=True):
    """How a call is served, as far as that changes its price."""

    service_tier: str | None = None
    speed: str | None = None
    region: str | None = None

    @property
    def tier(self) -> str | None:
        return "fast" if self.speed == "fast" else self.service_tier


class SubCall(msgspec.Struct, frozen=True):
    """Work that a provider bills beside the answer, such as an advisor's. `model` may be empty."""

    model: str
    tokens: Tokens


class Usage(msgspec.Struct, frozen=True):
    tokens: Tokens = Tokens()
    model: str = ""
    """The model that the reply names."""
    rerouted: bool = False
    """The provider says that it fell back to `model` from the one asked for."""
    terms: Terms = Terms()
    sub_calls: tuple[SubCall, ...] = ()
    stated_nanos: int | None = None
    """The charge, where the reply states one."""
    waived: bool = False
    """The provider reports `tokens` and does not charge for them."""

    @property
    def total(self) -> Tokens:
        return sum([call.tokens for call in self.sub_calls], self.tokens)
