"""Signs calls with a cloud's own credentials. Its library may block, so it runs in threads."""

import asyncio
import logging
import threading
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from gateway.config.endpoints import HostedEndpoint
from gateway.providers.rejections import credential_error

log = logging.getLogger(__name__)

_GOOGLE_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]


class CloudCredentials(ABC):
    def __init__(self, endpoint: HostedEndpoint, timeout_s: float) -> None:
        self._endpoint = endpoint
        self._timeout_s = timeout_s
        self._threads = ThreadPoolExecutor(2, "credentials")
        self._turn = threading.Lock()
        self._found: Any = None

    async def headers(self, method: str, url: str, content: bytes | None) -> dict[str, str]:
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(self._timeout_s):
                return await loop.run_in_executor(self._threads, self._sign, method, url, content)
        except Exception as error:  # Each library raises many types, all fatal to the call.
            name, kind = self._endpoint.name, type(error).__name__
            # The error's own words are left out, since they may quote a secret.
            log.error("Provider %s got no credentials (%s). %s", name, kind, self._config_warnings)
            raise credential_error(name, retry=True) from None

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    _config_warnings: str

    @abstractmethod
    def _sign(self, method: str, url: str, content: bytes | None) -> dict[str, str]: ...


class _Aws(CloudCredentials):
    _config_warnings = "Check its `profile`, or the AWS_* variables."

    def _sign(self, method: str, url: str, content: bytes | None) -> dict[str, str]:
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.exceptions import NoCredentialsError
        from botocore.session import Session

        account = self._endpoint.account
        with self._turn:
            self._found = self._found or Session(profile=account.profile).get_credentials()
        if self._found is None:
            raise NoCredentialsError
        request = AWSRequest(method, url, {"content-type": "application/json"}, content)
        current = self._found.get_frozen_credentials()  # Renews any that are about to expire.
        SigV4Auth(current, "bedrock", account.region).add_auth(request)
        return {name.lower(): value for name, value in request.headers.items()}


class _Google(CloudCredentials):
    _config_warnings = "Check its `credentials_file`, or GOOGLE_APPLICATION_CREDENTIALS."

    def _sign(self, method: str, url: str, content: bytes | None) -> dict[str, str]:
        from google.auth.transport.requests import Request

        with self._turn:
            self._found = self._found or self._find()
            if not self._found.valid:
                self._found.refresh(partial(Request(), timeout=self._timeout_s))
            headers: dict[str, str] = {}
            self._found.apply(headers)
        return headers

    def _find(self) -> Any:
        import google.auth
        from google.oauth2.service_account import Credentials

        if file := self._endpoint.account.credentials_file:
            load: Any = Credentials.from_service_account_file
            return load(str(file), scopes=_GOOGLE_SCOPES)
        return google.auth.default(scopes=_GOOGLE_SCOPES)[0]


def cloud_credentials(endpoint: HostedEndpoint, timeout_s: float) -> CloudCredentials | None:
    kinds: dict[str, type[_Aws | _Google]] = {"bedrock": _Aws, "vertex": _Google}
    kind = None if endpoint.api_key else kinds.get(endpoint.vendor.kind)
    return kind(endpoint, timeout_s) if kind else None
