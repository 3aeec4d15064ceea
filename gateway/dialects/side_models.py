"""The other models that a request lets its provider call: fallbacks, advisors and image makers."""

import msgspec

from gateway.dialects.base import tolerant
from gateway.dialects.body import Body
from gateway.dialects.fields import ANYTHING

_MAY_NAME_A_MODEL = b'"model"', b"\\u00"


def side_models(body: Body) -> list[str]:
    names = []
    for field in ("models", "fallbacks", "tools"):
        raw = body.raw(field)
        if not isinstance(raw, msgspec.Raw):
            continue
        if field == "tools" and not any(map(bytes(raw).__contains__, _MAY_NAME_A_MODEL)):
            continue
        given = tolerant(ANYTHING, raw)
        for each in given if isinstance(given, list) else [given]:
            if isinstance(name := each.get("model") if isinstance(each, dict) else each, str):
                names.append(name)
    return names
