"""Keys. Only a key's digest is stored, so a key is seen once: when it is made."""

import hashlib
import secrets
from dataclasses import dataclass
from datetime import UTC, datetime

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncConnection

from gateway.access.roles import Role
from gateway.access.teams import checked_name, find_team
from gateway.database.tables import keys
from gateway.errors import OperatorError

PREFIX = "tg-"


@dataclass(frozen=True)
class Key:
    id: str
    digest: str
    label: str
    team: str | None
    role: Role
    created_at: datetime
    expires_at: datetime | None = None
    revoked_at: datetime | None = None

    def state(self, now: datetime) -> str:
        if self.revoked_at:
            return "revoked"
        return "expired" if self.expires_at and self.expires_at <= now else "active"


def digest_of(secret: str) -> str:
    """A key has 192 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


async def create_key(
    connection: AsyncConnection,
    team: str | None,
    label: str | None = None,
    role: Role = Role.MEMBER,
    expires_at: datetime | None = None,
) -> tuple[Key, str]:
    """The key's record, and the key itself."""
    secret, key_id = PREFIX + secrets.token_hex(24), f"key_{secrets.token_hex(6)}"
    key = Key(
        id=key_id,
        digest=digest_of(secret),
        label=key_id if label is None else checked_name(label, "A key's name"),
        team=None if team is None else await find_team(connection, team),
        role=role,
        created_at=datetime.now(UTC),
        expires_at=expires_at,
    )
    await connection.execute(keys.insert().values(vars(key)))
    return key, secret


async def list_keys(connection: AsyncConnection, team: str | None = None) -> list[Key]:
    query = sa.select(keys).order_by(keys.c.created_at)
    if team is not None:
        query = query.where(keys.c.team == await find_team(connection, team))
    rows = (await connection.execute(query)).mappings()
    return [Key(**{**row, "role": Role(row["role"])}) for row in rows]


async def find_key(connection: AsyncConnection, which: str, team: str | None = None) -> Key:
    """`which` is a key's id, its label, or the key itself."""
    which, digest = which.strip(), digest_of(which.strip())
    known = await list_keys(connection, team)
    found = [key for key in known if which == key.id or digest == key.digest]
    found = found or [key for key in known if which.casefold() == key.label.casefold()]
    found = [key for key in found if not key.revoked_at] or found[-1:]
    if not found:
        raise OperatorError("No key has that id or name. `tallygate key list` shows them.")
    if len(found) > 1:
        ids = ", ".join(f"{key.id} ({key.team or key.role})" for key in found)
        raise OperatorError(f"Several keys have that name. Name one by its id: {ids}.")
    return found[0]


async def revoke_key(connection: AsyncConnection, which: str, team: str | None = None) -> Key:
    key = await find_key(connection, which, team)
    unrevoked = sa.and_(keys.c.id == key.id, keys.c.revoked_at.is_(None))
    await connection.execute(keys.update().where(unrevoked).values(revoked_at=datetime.now(UTC)))
    return key
