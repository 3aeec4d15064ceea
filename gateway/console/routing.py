"""Finds what serves a request among the console's own routes."""

import re
from typing import Generic, TypeVar

from gateway.errors import CallError

_T = TypeVar("_T")


class Routes(Generic[_T]):
    def __init__(self) -> None:
        self.all: list[tuple[str, str, _T]] = []

    def add(self, method: str, path: str, target: _T) -> None:
        """`{name}` in a path stands for one segment."""
        self.all.append((method, path, target))

    def find(self, method: str, path: str) -> tuple[_T, dict[str, str]]:
        allowed = []
        for own_method, template, target in self.all:
            pattern = re.sub(r"\\\{(\w+)\\\}", r"(?P<\1>[^/]+)", re.escape(template))
            if found := re.fullmatch(f"{pattern}/?", path):
                if own_method == method:
                    return target, found.groupdict()
                allowed.append(own_method)
        if not allowed:
            raise CallError(404, "route_not_found", "There is nothing at this address.")
        listed = ", ".join(allowed)
        raise CallError(
            405, "method_not_allowed", f"This takes {listed}.", headers={"allow": listed}
        )
