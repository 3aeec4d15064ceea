"""Loads what commands and gateways use, once, in the process that they are forked from."""

import gc
import importlib
import pkgutil

import gateway

_LIBRARIES = (
    *("aiosqlite", "alembic.command", "genai_prices.data", "redis.asyncio", "rich.table", "uvloop"),
    *("sqlalchemy.dialects.postgresql.asyncpg", "sqlalchemy.dialects.sqlite.aiosqlite"),
    "tests.support.command",
)
_SELDOM_USED = ("gateway.__main__", "gateway.simulation.tokenizing", "gateway.console.pages")

for name in (
    *_LIBRARIES,
    *(each.name for each in pkgutil.walk_packages(gateway.__path__, "gateway.")),
):
    if not name.startswith(_SELDOM_USED):
        importlib.import_module(name)
gc.freeze()
