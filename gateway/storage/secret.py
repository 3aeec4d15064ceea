"""The installation's secret. Only the database has it, and it protects what Redis holds."""

import hashlib
import hmac

import sqlalchemy as sa

from gateway.storage.database import Database
from gateway.storage.tables import lint_key


async def read_secret(database: Database) -> str:
    async with database.read() as connection:
        return str((await connection.execute(sa.select(lint_key.c.secret))).scalar_one())


def derived_key(secret: str, purpose: str) -> bytes:
    return hmac.digest(secret.encode(), purpose.encode(), "sha256")


def hidden_name(key: bytes, name: str) -> str:
    """A keyed hash of `name`. A plain hash of a prompt would confirm a guess at that prompt."""
    return hashlib.blake2b(name.encode(), key=key, digest_size=16).hexdigest()
