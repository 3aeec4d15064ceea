"""The other models that a request lets its provider call: fallbacks, advisors and image makers."""

import msgspec

from gateway.dialects.base import tolerant
from gateway.dialects.body import Body
from gateway.dialects.fields import ANYTHING


def side_models(body: Body) -> list[str]:
    names = []
    for field in ("models", "fallbacks", "tools"):
        raw = body.raw(field)
        given = tolerant(ANYTHING, raw) if isinstance(raw, msgspec.Raw) else None
        for each in given if isinstance(given, list) else [given]:
            if isinstance(name := each.get("model") if isinstance(each, dict) else each, str):
                names.append(name)
    return names
