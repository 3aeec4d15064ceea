"""Finds stop sequences and other marks in text that comes a piece at a time."""

from collections.abc import Sequence


def split_at(text: str, marks: Sequence[str]) -> tuple[str, str | None, str]:
    """What is before the first mark, that mark, and the rest.

    With no mark in the text, the rest is its end as far as that may be the start of one.
    """
    if found := [(at, mark) for mark in marks if (at := text.find(mark)) >= 0]:
        at, mark = min(found)
        return text[:at], mark, text[at + len(mark) :]
    begins = (at for at in range(len(text)) if any(mark.startswith(text[at:]) for mark in marks))
    safe = next(begins, len(text))
    return text[:safe], None, text[safe:]


class TextStream:
    def __init__(self, stop: Sequence[str]) -> None:
        self.stopped_by: str | None = None
        self._stop = [sequence for sequence in stop if sequence]
        self._held = ""

    def push(self, text: str) -> str:
        """The text that is now safe to show."""
        safe, self.stopped_by, rest = split_at(self._held + text, self._stop)
        self._held = "" if self.stopped_by else rest
        return safe

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
