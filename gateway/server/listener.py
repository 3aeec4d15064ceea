"""The socket that a gateway listens on. Workers share one."""

import os
import socket

from gateway.errors import OperatorError

BACKLOG = 4_096


class Listener:
    """A socket that is opened last, so that nothing connects to a gateway that fails to start."""

    def __init__(self, host: str, port: int, inherited_fd: int | None = None) -> None:
        self._host = host
        self._port = port
        self._socket = None if inherited_fd is None else socket.socket(fileno=inherited_fd)

    @property
    def url(self) -> str:
        return f"http://{f'[{self._host}]' if ':' in self._host else self._host}:{self._port}"

    def open(self) -> socket.socket:
        if self._socket is None:
            family = socket.AF_INET6 if ":" in self._host else socket.AF_INET
            try:
                address = self._host, self._port
                self._socket = socket.create_server(address, family=family, backlog=BACKLOG)
            except (OSError, TypeError) as error:
                number = getattr(error, "errno", None) or 0
                cause = os.strerror(number) if number > 0 else "No such host"
                raise OperatorError(
                    f"Cannot listen on {self._host}:{self._port}: {cause}. "
                    "Choose another --host or --port."
                ) from error
        self._port = self._socket.getsockname()[1]
        return self._socket
