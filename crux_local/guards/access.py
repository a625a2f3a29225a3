"""Which host names, origins and token a listener accepts, over HTTP or gRPC."""

import hmac
import ipaddress
import os
import re
import secrets
import socket
from collections.abc import Iterable
from dataclasses import dataclass, field

from crux_local.errors import CruxError

TOKEN_VARIABLE = "CRUX_TOKEN"
_SHORTEST_TOKEN = 16


def _parse_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    address = _parse_address(host)
    return address.is_loopback if address else host.lower() == "localhost"


def _choose_launch_token() -> str:
    token = os.environ.get(TOKEN_VARIABLE) or secrets.token_urlsafe(24)
    if not re.fullmatch(rf"[A-Za-z0-9_-]{{{_SHORTEST_TOKEN},}}", token):
        raise CruxError(f"{TOKEN_VARIABLE} must be at least {_SHORTEST_TOKEN} letters, digits, - or _")
    return token


def bearer_token(authorization: str | None) -> str | None:
    scheme, _, credential = (authorization or "").partition(" ")
    return credential.strip() if scheme.lower() == "bearer" else None


@dataclass(frozen=True)
class Access:
    # The token in CRUX_TOKEN, or a new one. Whatever spends the user's credentials needs it, on loopback too.
    launch_token: str = field(default_factory=_choose_launch_token, repr=False)
    always_needs_token: bool = False
    # The host names that a request may use, besides those of loopback.
    hosts: frozenset[str] = frozenset()
    # The browser origins that may send data. They can never read data.
    origins: frozenset[str] = frozenset()

    @classmethod
    def for_host(
        cls, host: str, *, always_token: bool = False, hosts: Iterable[str] = (), origins: Iterable[str] = ()
    ) -> "Access":
        """On any host but loopback, every request needs the token."""
        names = {name.lower() for name in hosts}
        if not is_loopback(host):
            names |= {host.lower(), socket.gethostname().lower(), "host.docker.internal"}
        return cls(
            always_needs_token=always_token or bool(names),
            hosts=frozenset(names),
            origins=frozenset(origin.lower().rstrip("/") for origin in origins),
        )

    @property
    def token(self) -> str | None:
        """The token that every request needs, if there is one."""
        return self.launch_token if self.always_needs_token else None

    def allows_host(self, host: str) -> bool:
        if is_loopback(host) or host.lower() in self.hosts:
            return True
        # DNS rebinding needs a name that the attacker owns, so any IP address is safe once a token is required.
        return bool(self.hosts) and _parse_address(host) is not None

    def is_launch_token(self, offered: str | None) -> bool:
        return hmac.compare_digest(self.launch_token.encode(), (offered or "").encode(errors="replace"))

    def accepts_header(self, authorization: str | None) -> bool:
        return not self.always_needs_token or self.is_launch_token(bearer_token(authorization))
