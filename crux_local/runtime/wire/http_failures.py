"""What an HTTP status or a network error means for someone setting up a server."""

import errno
import re
import socket
import ssl
from collections.abc import Iterator
from contextlib import suppress

import httpx2

from crux_local.privacy.secrets import mask_values, safe_url
from crux_local.runs.diagnosis import Cause
from crux_local.runtime.failure import Failure
from crux_local.runtime.transports import Http

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[\t\x20-\x7e]*")


def check_settings(transport: Http) -> None:
    """Raises `Failure` for a URL or a header that cannot be sent."""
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


def legacy_sse() -> Failure:
    fix = 'Set the transport\'s type to "sse", or use its Streamable HTTP URL if it has one, often /mcp.'
    return Failure("legacy_sse", "this is a legacy SSE-only server", fix)


def session_forgotten() -> Failure:
    summary = "the server no longer knows this session (HTTP 404), though the path is right"
    fix = "It restarted, or another replica answered. Connect again; behind a balancer, use sticky sessions."
    return Failure("not_found", summary, fix, http_status=404)


def not_mcp(content_type: str, legacy: bool) -> Failure:
    what = {"text/html": "a web page", "application/json": "JSON"}.get(content_type, "something else")
    summary = f"the URL answered with {what} in place of {'an event stream' if legacy else 'an MCP message'}"
    fix = 'Set the transport\'s type to "http" unless this is a legacy server. ' if legacy else ""
    return Failure("not_mcp", summary, fix + "Use the MCP endpoint, often /mcp, not a home or sign-in page.")


def redirect_failure(response: httpx2.Response, to: httpx2.URL, transport: Http, can_follow: bool) -> Failure:
    target = safe_url(str(to.copy_with(query=None)))
    target = mask_values(target, [value for value in transport.private_values() if len(value) >= 8])
    fix = f"If you trust it, set url to {target}"
    if can_follow:
        fix += ' (or set redirect = "follow", which drops your headers when the origin changes).'
    else:
        fix += ". Redirects that loop, leave https or turn a POST into a GET are never followed."
    summary = f"the server redirected to {target} (HTTP {response.status_code})"
    return Failure("redirect", summary, fix, http_status=response.status_code)


def status_failure(response: httpx2.Response, body: bytes, transport: Http, endpoint: str) -> Failure:
    from crux_local.runtime.oauth.refusals import refusal  # it imports the SDK

    status = response.status_code
    cause: Cause
    refused = refusal(response, transport)
    if refused:
        cause, summary, fix = refused.cause, refused.summary, refused.fix
    elif status == 403:
        cause, summary = "forbidden", "the server refused access"
        fix = "Check the credential's scopes, and any rule on the server about addresses, hosts or origins."
    elif status in (404, 410):
        cause, summary = "not_found", f"there is nothing at {endpoint}"
        fix = "Check the path in url. Most servers use /mcp, and a trailing slash can matter."
    elif status == 413:
        cause, summary, fix = "message_too_large", "the server found the request too large", "Send less."
    elif status == 429:
        cause, summary, fix = "server_error", "the server is limiting requests", "Wait, then try again."
    elif status >= 500:
        cause, summary = "server_error", "the server failed"
        fix = "Look at its logs, and those of any proxy in front of it, then try again."
    else:
        cause, summary = "not_mcp", "the URL did not accept an MCP request"
        other = "http" if transport.kind == "sse" else "sse"
        fix = f'Check that url is the MCP endpoint, and whether the transport\'s type should be "{other}".'
    detail = body[: 16 * 1024].decode(errors="replace")
    return Failure(cause, f"{summary} (HTTP {status})", fix, detail=detail, http_status=status)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__ or error.__context__


def network_failure(error: Exception, endpoint: str) -> Failure:
    host = endpoint.partition("://")[2].partition("/")[0] or endpoint
    for cause in _causes(error):
        if isinstance(cause, ssl.SSLError):
            return _tls_failure(cause, host)
        if isinstance(cause, socket.gaierror):
            fix = "Check the spelling of the host in url, and your network or VPN."
            return Failure("dns", f"the host name in {host} does not resolve", fix, exception="gaierror")
        if isinstance(cause, OSError) and (code := errno.errorcode.get(cause.errno or 0)):
            if code == "ECONNREFUSED":
                fix = "Start the server, or correct the host and port in url."
                return Failure("connection_refused", f"nothing is listening at {host}", fix, errno=code)
            if code in ("ENETUNREACH", "EHOSTUNREACH", "EADDRNOTAVAIL", "ETIMEDOUT"):
                fix = "Check the host in url, and your network, VPN or firewall."
                return Failure("connection_refused", f"{host} cannot be reached", fix, errno=code)
    name = type(error).__name__
    if isinstance(error, httpx2.ProxyError):
        summary, fix = "the proxy refused the connection", "Check HTTPS_PROXY and NO_PROXY."
        return Failure("connection_refused", summary, fix, detail=str(error), exception=name)
    fix = "Look at the server's logs, and check the port and whether url should start with http or https."
    return Failure("server_error", f"the connection to {host} broke off", fix, detail=str(error), exception=name)


def _tls_failure(error: ssl.SSLError, host: str) -> Failure:
    if isinstance(error, ssl.SSLCertVerificationError):
        summary = f"the certificate of {host} is not trusted"
        fix = "Check its host name and expiry. For a private authority, point SSL_CERT_FILE at its certificate."
    else:
        summary, fix = f"the TLS handshake with {host} failed", "If the port serves plain HTTP, use http://."
    return Failure("tls", summary, fix, detail=str(error), exception=type(error).__name__)
