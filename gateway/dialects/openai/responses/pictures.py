"""The media type of an `image_generation_call`, which names at most a format."""

_MEDIA_TYPES = {
    **{kind: f"image/{kind}" for kind in ("png", "jpeg", "webp", "gif")},
    "svg": "image/svg+xml",
}
_BASE64_OPENINGS = {"/9j/": "jpeg", "UklGR": "webp", "R0lGOD": "gif"}


def output_format_of(media_type: str) -> str | None:
    return next((name for name, known in _MEDIA_TYPES.items() if known == media_type), None)


def media_type_of_result(result: str, output_format: str | None) -> str:
    """The media type of a result, from its first bytes if the client dropped the format."""
    seen = (name for opening, name in _BASE64_OPENINGS.items() if result.startswith(opening))
    return _MEDIA_TYPES.get(output_format or "") or _MEDIA_TYPES[next(seen, "png")]
