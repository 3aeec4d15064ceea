"""What a caller's Cache-Control header asks of the cache."""

import re
from collections.abc import Mapping
from typing import NamedTuple

_MAX_AGE = re.compile(r'max-age\s*=\s*"?(\d{1,10})')


class Control(NamedTuple):
    stores: bool
    max_age_s: float
    """The oldest acceptable answer. 0 asks for a fresh one."""


def read_control(headers: Mapping[str, str], ttl_s: float) -> Control:
    said = ",".join(v for name, v in headers.items() if name.lower() == "cache-control").lower()
    ages = [0] if "no-cache" in said else map(int, _MAX_AGE.findall(said))
    return Control("no-store" not in said, min([ttl_s, *ages]))
