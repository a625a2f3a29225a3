"""The certificates and proxies that the environment sets for every request."""

import os
import ssl
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import httpx2

from crux_local.runtime.failure import Failure


def trusted_authorities() -> ssl.SSLContext:
    """Loading certificates takes longer than most requests, so clients share them until their file changes."""
    file, changed_at = os.environ.get("SSL_CERT_FILE", ""), 0
    with suppress(OSError):
        changed_at = Path(file).stat().st_mtime_ns if file else 0
    return _load_authorities(settings=(file, changed_at, os.environ.get("SSL_CERT_DIR")))


@lru_cache(maxsize=1)
def _load_authorities(settings: object) -> ssl.SSLContext:
    """The library reads the environment itself, so `settings` serves only as the key of the cache."""
    return httpx2.create_ssl_context()


def check_network_settings() -> None:
    """Raises `Failure` for a setting with which no request can be made, even one that would not use it."""
    try:
        authorities = trusted_authorities()
    except OSError as error:
        problem = "holds no certificate in PEM form" if isinstance(error, ssl.SSLError) else "cannot be read"
        fix = "Set SSL_CERT_FILE to the absolute path of a PEM file, or unset it."
        failure = Failure("tls", f"the file in SSL_CERT_FILE {problem}", fix, exception=type(error).__name__)
        failure.as_configured = f"SSL_CERT_FILE: {os.environ.get('SSL_CERT_FILE', '')}"
        raise failure from None
    try:
        httpx2.AsyncClient(verify=authorities)
    except (ValueError, ImportError, httpx2.InvalidURL) as error:
        # The library's message quotes the proxy's URL, which may have a credential in it.
        fix = (
            "Check HTTPS_PROXY, HTTP_PROXY, ALL_PROXY and NO_PROXY, in either case. "
            "A proxy is written as http://host:port, or as socks5://host:port with the socksio package installed."
        )
        raise Failure("unknown", "a proxy variable cannot be used", fix, exception=type(error).__name__) from None
