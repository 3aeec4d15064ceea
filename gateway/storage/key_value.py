"""What gateways remember of conversations for a while: where each is served, its steps, its shape.

Losing it costs a cache miss or a step count, and no money, so it needs no ledger behind it.
"""

import time
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from gateway.storage.secret import derived_key, hidden_name

if TYPE_CHECKING:
    from gateway.storage.redis_script import Script

MAX_IN_PROCESS = 100_000


class KeyValueStore(ABC):
    """Each use of a key renews it. Any method may raise StoreUnavailable."""

    @abstractmethod
    async def count(self, key: str, more: int, ttl_s: int) -> int:
        """Add to a count, and return what it was before."""

    @abstractmethod
    async def claim(self, key: str, value: str, ttl_s: int) -> str:
        """The key's value, which is `value` if it had none."""

    @abstractmethod
    async def replace(self, key: str, value: str, ttl_s: int) -> None: ...

    @abstractmethod
    async def put_all(self, values: Mapping[str, str], ttl_s: int) -> None: ...

    @abstractmethod
    async def get_all(self, keys: Sequence[str]) -> list[str | None]:
        """This alone renews nothing."""


class MemoryKeyValueStore(KeyValueStore):
    def __init__(self) -> None:
        self._kept: OrderedDict[str, tuple[str, float]] = OrderedDict()

    async def count(self, key: str, more: int, ttl_s: int) -> int:
        before = int(self._get(key) or 0)
        await self.replace(key, str(before + more), ttl_s)
        return before

    async def claim(self, key: str, value: str, ttl_s: int) -> str:
        await self.replace(key, value := self._get(key) or value, ttl_s)
        return value

    async def replace(self, key: str, value: str, ttl_s: int) -> None:
        self._kept[key] = value, time.monotonic() + ttl_s
        self._kept.move_to_end(key)
        if len(self._kept) > MAX_IN_PROCESS:
            self._kept.popitem(last=False)

    async def put_all(self, values: Mapping[str, str], ttl_s: int) -> None:
        for key, value in values.items():
            await self.replace(key, value, ttl_s)

    async def get_all(self, keys: Sequence[str]) -> list[str | None]:
        return list(map(self._get, keys))

    def _get(self, key: str) -> str | None:
        value, expires = self._kept.get(key, (None, 0))
        return value if time.monotonic() < expires else None


class RedisKeyValueStore(KeyValueStore):
    def __init__(self, script: "Script", secret: str) -> None:
        self._key = derived_key(secret, "recall names")
        self._send = script.send
        self._send_each = script.send_each

    async def count(self, key: str, more: int, ttl_s: int) -> int:
        after, _ = await self._send(self._name(key), ("INCRBY", more), ("EXPIRE", ttl_s))
        return int(after) - more

    async def claim(self, key: str, value: str, ttl_s: int) -> str:
        commands = ("SET", value, "NX", "EX", ttl_s), ("EXPIRE", ttl_s), ("GET",)
        return str((await self._send(self._name(key), *commands))[-1])

    async def replace(self, key: str, value: str, ttl_s: int) -> None:
        await self._send(self._name(key), ("SET", value, "EX", ttl_s))

    async def put_all(self, values: Mapping[str, str], ttl_s: int) -> None:
        await self._send_each(("SET", self._name(k), v, "EX", ttl_s) for k, v in values.items())

    async def get_all(self, keys: Sequence[str]) -> list[str | None]:
        return await self._send_each(("GET", self._name(key)) for key in keys)

    def _name(self, key: str) -> str:
        """Some keys are hashes of prompts."""
        return f"recall:{key.partition(':')[0]}:{hidden_name(self._key, key)}"
