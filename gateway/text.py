"""Text from outside: making it safe to store, and finding the name that was meant."""

import difflib
import re
from collections.abc import Iterable

MAX_LABEL_CHARS = 256
TAG_NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,64}")

# Controls garble terminals and headers. NUL and lone surrogates cannot be stored in PostgreSQL.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def is_label(text: str) -> bool:
    """Whether `text` can stand in a ledger row, a log line and a table as it is."""
    return len(text) <= MAX_LABEL_CHARS and not _UNPRINTABLE.search(text)


def as_label(text: str) -> str:
    return _UNPRINTABLE.sub("\ufffd", text[:MAX_LABEL_CHARS])


def suggest(name: str, known: Iterable[str], most: int = 1) -> str:
    """A sentence, with a space before it, that offers the nearest names. Empty if none is near."""
    spellings = {each.casefold(): each for each in known}
    nearest = difflib.get_close_matches(name.casefold(), spellings, most)
    return f" Did you mean {' or '.join(repr(spellings[n]) for n in nearest)}?" if nearest else ""
