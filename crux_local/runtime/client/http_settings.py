"""How every HTTP request to a server is set up, by the runtime and by the tap: its checks, client and headers."""

import os
import re
import socket
import ssl
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import httpx2

from crux_local.runtime import protocol
from crux_local.runtime.client.http_failures import network_failure
from crux_local.runtime.failure import Failure
from crux_local.runtime.protocol import Json, as_object
from crux_local.runtime.transports import LOOPBACK_HOSTS, Http

MOST_REDIRECTS = 5
# A proxy from the environment cannot reach this machine's servers, and would see their headers.
_LOOPBACK_MOUNTS: dict[str, None] = dict.fromkeys(["all://localhost", "all://127.0.0.1", "all://[::1]"])
_LOCAL_PORT_SECS = 0.2
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[\t\x20-\x7e]*")


def client_options(transport: Http) -> dict[str, Any]:
    """The arguments, other than `auth`, of an `httpx2.AsyncClient` that speaks MCP with this server."""
    return {
        "headers": {name: value.strip() for name, value in transport.headers.items()},
        "timeout": None,  # The caller of each request has its own.
        "limits": httpx2.Limits(max_connections=None, max_keepalive_connections=20),
        **network_options(),
    }


def network_options() -> dict[str, Any]:
    """The arguments of any `httpx2.AsyncClient` that are about proxies and certificates."""
    return {"mounts": _LOOPBACK_MOUNTS, "verify": _trusted_authorities()}


def routing_headers(message: Json, input_schema: Any = None) -> dict[str, str]:
    """The headers in which a request of the 2026-07-28 era repeats parts of its body. Other messages have none.

    For a tool call, `input_schema` says which arguments are repeated too.
    """
    params = as_object(message.get("params"))
    version = as_object(params.get("_meta")).get(protocol.PROTOCOL_VERSION_META_KEY)
    if not isinstance(version, str):
        return {}
    method = str(message.get("method"))
    headers = {protocol.MCP_PROTOCOL_VERSION_HEADER: version, protocol.MCP_METHOD_HEADER: method}
    if params.keys().isdisjoint(("name", "uri", "taskId")):
        return headers
    from mcp.shared import inbound  # It takes most of a second, which the tap spends only if it must.

    name = params.get(inbound.NAME_BEARING_METHODS.get(method, "taskId"))
    if isinstance(name, str):
        headers[inbound.MCP_NAME_HEADER] = inbound.encode_header_value(name)
    if input_schema is not None:
        header_names = inbound.x_mcp_header_map(input_schema)
        headers |= inbound.mcp_param_headers(header_names, as_object(params.get("arguments")))
    return headers


def content_type(response: httpx2.Response) -> str:
    """The type alone, in lower case and without parameters such as the charset."""
    return str(response.headers.get("content-type", "")).partition(";")[0].strip().lower()


def check_settings(transport: Http) -> None:
    """Raises `Failure` for a URL, a header or a network setting with which nothing can be sent."""
    url = httpx2.URL()
    with suppress(httpx2.InvalidURL):
        url = httpx2.URL(transport.url)
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
        fix = "Write it in full, as in https://example.com/mcp. Other schemes are not supported."
        raise Failure("unknown", "its url is not a valid http or https URL", fix)
    for name, value in transport.headers.items():
        if not _HEADER_NAME.fullmatch(name):
            raise Failure("unknown", "a header has an invalid name", "Remove spaces and colons from it.")
        if not _HEADER_VALUE.fullmatch(value.strip()):
            summary = f"the value of its {name} header holds a line break or a character beyond ASCII"
            raise Failure("unknown", summary, "Correct the value; it was not sent.")
    _check_environment()


def check_local_port(transport: Http, endpoint: str) -> None:
    """Raises `Failure` if the server is on this machine and nothing listens on its port."""
    url = httpx2.URL(transport.url)
    if url.host not in LOOPBACK_HOSTS or url.port is None:
        return
    try:
        socket.create_connection((url.host, url.port), _LOCAL_PORT_SECS).close()
    except ConnectionRefusedError as error:
        raise network_failure(error, endpoint) from None
    except OSError:
        pass  # The first request will meet the same error, and explain it.


def _check_environment() -> None:
    """A bad setting of certificates or proxies stops every request, even one that would not use it."""
    try:
        authorities = _trusted_authorities()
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


def _trusted_authorities() -> ssl.SSLContext:
    """Loading certificates takes longer than most requests, so clients share them until their file changes."""
    file = os.environ.get("SSL_CERT_FILE", "")
    changed_at = 0
    if file:
        with suppress(OSError):
            changed_at = Path(file).stat().st_mtime_ns
    return _load_authorities(file, changed_at, os.environ.get("SSL_CERT_DIR"))


@lru_cache(maxsize=1)
def _load_authorities(file: str, changed_at: int, folder: str | None) -> ssl.SSLContext:
    """The library reads the environment itself, so the arguments serve only as the key of the cache."""
    return httpx2.create_ssl_context()
