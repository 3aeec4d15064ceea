"""OpenID Connect's code flow with PKCE. Authlib checks the token's signature and claims."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import httpx2
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.base_client import BaseApp, FrameworkIntegration
from authlib.integrations.base_client.async_app import AsyncOAuth2Mixin
from authlib.integrations.base_client.async_openid import AsyncOpenIDMixin
from authlib.integrations.httpx_client import AsyncOAuth2Client
from joserfc.errors import JoseError

from gateway.config.schema import Oidc
from gateway.errors import CallError
from gateway.text import as_label

log = logging.getLogger(__name__)

TIMEOUT_S = 10


class Person(NamedTuple):
    name: str
    groups: list[str]


class _Client(AsyncOAuth2Mixin[httpx2.Response], AsyncOpenIDMixin, BaseApp[Any]):
    client_cls = AsyncOAuth2Client


class IdentityProvider:
    def __init__(self, oidc: Oidc, returns_to: str) -> None:
        self._oidc = oidc
        self._returns_to = returns_to
        scope = " ".join(dict.fromkeys(["openid", *oidc.scopes]))
        self._client = _Client(
            FrameworkIntegration("tallygate"),
            client_id=oidc.client_id,
            client_secret=oidc.client_secret,
            server_metadata_url=f"{oidc.issuer}/.well-known/openid-configuration",
            client_kwargs={"scope": scope, "code_challenge_method": "S256", "timeout": TIMEOUT_S},
        )

    async def begin(self) -> dict[str, str]:
        """Returns the browser's `url`, and the `state`, `nonce` and `code_verifier` to keep."""
        with self._explained():
            return dict(await self._client.create_authorization_url(self._returns_to))

    async def finish(self, code: str, flow: dict[str, str]) -> Person:
        with self._explained():
            verifier = flow["code_verifier"]
            token = await self._client.fetch_access_token(
                self._returns_to, code=code, code_verifier=verifier
            )
            issuer = self._oidc.issuer
            ours: dict[str, Any] = {
                "iss": {"essential": True, "values": [issuer, f"{issuer}/"]},
                "aud": {"essential": True, "value": self._oidc.client_id},
            }
            claims = await self._client.parse_id_token(token, flow["nonce"], ours)
            if claims is None:
                raise ValueError("it gave no ID token")
            if self._groups(claims) is None and "userinfo_endpoint" in self._client.server_metadata:
                claims |= await self._client.userinfo(token=token | {"userinfo": claims})
        name = next(filter(None, map(claims.get, ("email", "preferred_username", "sub"))))
        return Person(as_label(str(name)), self._groups(claims) or [])

    def _groups(self, claims: dict[str, Any]) -> list[str] | None:
        """Reads the groups claim, whose name may be a path such as `realm_access.roles`."""
        name, found = self._oidc.groups_claim, claims
        for step in [name] if name in claims else name.split("."):
            found = found.get(step) if isinstance(found, dict) else None  # type: ignore[assignment]
        groups: object = [found] if isinstance(found, str) else found
        return (
            [g for g in map(str, groups) if g in self._oidc.groups]
            if isinstance(groups, list)
            else None
        )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (
            AuthlibBaseError,
            JoseError,
            httpx2.HTTPError,
            ValueError,
            KeyError,
            RuntimeError,
        ) as error:
            log.warning("Sign-in at %s failed: %s", self._oidc.issuer, as_label(repr(error)))
            message = "The identity provider could not sign you in. The gateway's log says why."
            raise CallError(502, "sign_in_failed", message) from None
