"""What a rule can turn on to cut the bill. The ledger stores these by field name."""

from typing import Literal

import msgspec

CheckName = Literal["complete", "no_refusal", "json", "schema", "tool_arguments"]

USUAL_CHECKS: tuple[CheckName, ...] = ("complete", "no_refusal", "schema", "tool_arguments")
STRICT_SIMILARITY = 0.92


class Caching(msgspec.Struct, frozen=True, omit_defaults=True):
    ttl_s: float
    embedder: str | None = None
    """The embedding model for semantic hits. Without one, only an identical request is a hit."""
    threshold: float = STRICT_SIMILARITY


class Cascade(msgspec.Struct, frozen=True, omit_defaults=True):
    first: tuple[str, ...]
    """The models to try before the call's own."""
    checks: tuple[CheckName, ...] = USUAL_CHECKS
    condition: str | None = None
    retry: bool = False
    check_last: bool = True
