"""Who may talk to a listener."""

import hmac
import ipaddress
import os
import secrets
import socket
from collections.abc import Iterable
from dataclasses import dataclass

from crux_local.errors import CruxError

TOKEN_VARIABLE = "CRUX_TOKEN"
_SHORTEST_TOKEN = 16


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host.lower() == "localhost"


@dataclass(frozen=True)
class Access:
    # Required of every request when set.
    token: str | None = None
    # Host names that a request may use, besides loopback's.
    hosts: frozenset[str] = frozenset()
    # Browser origins that may send data. They can never read any.
    origins: frozenset[str] = frozenset()

    @classmethod
    def for_host(
        cls, host: str, *, always_token: bool = False, hosts: Iterable[str] = (), origins: Iterable[str] = ()
    ) -> "Access":
        """Any host but loopback needs a token: the one in CRUX_TOKEN, or a new one."""
        names = {name.lower() for name in hosts}
        token = None
        if always_token or names or not is_loopback(host):
            token = os.environ.get(TOKEN_VARIABLE) or secrets.token_urlsafe(24)
            if (
                len(token) < _SHORTEST_TOKEN
                or not token.replace("-", "").replace("_", "").isalnum()
                or not token.isascii()
            ):
                raise CruxError(f"{TOKEN_VARIABLE} must be at least {_SHORTEST_TOKEN} letters, digits, - or _")
        if not is_loopback(host):
            names |= {host.lower(), socket.gethostname().lower(), "host.docker.internal"}
        return cls(token, frozenset(names), frozenset(origin.lower().rstrip("/") for origin in origins))

    def allows_host(self, host: str) -> bool:
        # DNS rebinding needs a name that the attacker owns, so an address is safe wherever a token is asked for.
        return is_loopback(host) or host.lower() in self.hosts or (bool(self.hosts) and _address(host) is not None)

    def accepts(self, offered: str | None) -> bool:
        return self.token is None or hmac.compare_digest(self.token.encode(), (offered or "").encode(errors="replace"))

    def accepts_header(self, authorization: str | None) -> bool:
        scheme, _, credential = (authorization or "").partition(" ")
        return self.accepts(credential.strip() if scheme.lower() == "bearer" else None)
