"""Tables that share one bound on their size and age.

Each has two generations. When the newer is full or old enough, the older is dropped whole, so
nothing is spent on ordering entries, and what is still in use has been written again by then.
"""

from typing import Any, Generic, TypeVar

_K = TypeVar("_K")
_V = TypeVar("_V")

ENTRY_BYTES = 120


class MemoryTable(Generic[_K, _V]):
    def __init__(self) -> None:
        self.new: dict[_K, _V] = {}
        self.old: dict[_K, _V] = {}

    def get(self, key: _K) -> _V | None:
        found = self.new.get(key)
        return self.old.get(key) if found is None else found


class LintMemory:
    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.generation = 0
        self._tables: list[MemoryTable[Any, Any]] = []
        self._used_bytes = 0

    def table(self) -> MemoryTable[Any, Any]:
        self._tables.append(table := MemoryTable[Any, Any]())
        return table

    def charge(self, size_bytes: int) -> None:
        self._used_bytes += size_bytes
        if self._used_bytes > self.limit_bytes // 2:
            self.age()

    def age(self) -> None:
        for table in self._tables:
            table.old, table.new = table.new, {}
        self._used_bytes = 0
        self.generation += 1
