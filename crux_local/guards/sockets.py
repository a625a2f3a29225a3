"""Listening sockets, opened before anything is announced so that a taken port gets a plain message."""

import errno
import socket
from contextlib import suppress

from crux_local.errors import CruxError

DEFAULT_HOST = "127.0.0.1"


def listen(host: str, port: int, option: str = "--port") -> list[socket.socket]:
    host = DEFAULT_HOST if host.lower() == "localhost" else host.strip("[]")
    try:
        main_socket = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=512
        )
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise CruxError(
                f"port {port} is already in use. Stop what is using it, or choose another with {option}"
            ) from None
        raise CruxError(f"cannot listen on {host} port {port}: {error.strerror}") from None
    sockets = [main_socket]
    if host == DEFAULT_HOST:
        # Some clients try `localhost` over IPv6 only.
        with suppress(OSError):
            sockets.append(
                socket.create_server(("::1", main_socket.getsockname()[1]), family=socket.AF_INET6, backlog=512)
            )
    return sockets


def listening_port(sockets: list[socket.socket]) -> int:
    """Returns 0 if there are no sockets."""
    return int(sockets[0].getsockname()[1]) if sockets else 0


def format_url(host: str, port: int) -> str:
    """Returns a URL that a person can open, which a wildcard address is not."""
    name = "localhost" if host in (DEFAULT_HOST, "0.0.0.0", "::") else host.strip("[]")
    return f"http://[{name}]:{port}" if ":" in name else f"http://{name}:{port}"
