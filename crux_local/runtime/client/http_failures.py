"""What an HTTP status or a network error means for someone setting up a server."""

import errno
import re
import socket
import ssl
from collections.abc import Iterator

import httpx2

from crux_local.privacy.secrets import mask_values, safe_url
from crux_local.runs import advice
from crux_local.runs.advice import HTTP_STATUSES, Advice
from crux_local.runtime.client.rpc_failures import SessionForgotten
from crux_local.runtime.failure import Failure
from crux_local.runtime.transports import Http

# Servers and their proxies say these things only in the words of a 400 or a 403.
_NO_SESSION = re.compile(
    rb"(?:no valid|invalid|unknown|expired)(?: or missing)? session|session(?: id)? (?:not found|expired)"
    rb"|server not initialized|no transport found",
    re.IGNORECASE,
)
_BAD_HOST = re.compile(rb"invalid host|host (?:header )?(?:is )?not allowed|allowedHosts", re.IGNORECASE)
# These statuses mean that a request did not run. With any other from 500 up, a proxy may have passed it on.
_REFUSING_SERVER_ERRORS = (501, 505, 511, 521, 522, 523, 525, 526, 530)
# Every status below 500 means that a request did not run, except these.
_UNCERTAIN_CLIENT_ERRORS = (424, 499)


def legacy_sse() -> Failure:
    fix = 'Set the transport\'s type to "sse", or use its Streamable HTTP URL if it has one, often /mcp.'
    return Failure("legacy_sse", "this is a legacy SSE-only server", fix)


def session_forgotten(status: int = 404) -> SessionForgotten:
    summary = f"the server no longer knows this session (HTTP {status}), though the path is right"
    fix = "It restarted, or another replica answered. Connect again; behind a balancer, use sticky sessions."
    return SessionForgotten("not_found", summary, fix, http_status=status)


def is_session_forgotten(status: int, body: bytes) -> bool:
    """For a request in a session. The specification says 404, but the TypeScript SDK's examples answer 400."""
    return status == 404 or (status == 400 and _NO_SESSION.search(body[:1024]) is not None)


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
    failure = Failure("redirect", summary, fix, http_status=response.status_code)
    failure.did_not_run = response.status_code != 303  # A 303 points to the outcome of a request that did run.
    return failure


def status_failure(response: httpx2.Response, body: bytes, transport: Http, endpoint: str) -> Failure:
    from crux_local.runtime.oauth.refusals import diagnose_refusal  # It imports the SDK.

    status = response.status_code
    found = diagnose_refusal(response, transport) or _advice_for_response(response, body, endpoint)
    fix = found.fix
    wait = response.headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]{1,6}", wait):
        fix = f"It asks for a wait of {int(wait)} s. {fix}"
    detail = body[: 16 * 1024].decode(errors="replace")
    failure = Failure(found.cause, f"{found.summary} (HTTP {status})", fix, detail=detail, http_status=status)
    if status < 500:
        failure.did_not_run = status not in _UNCERTAIN_CLIENT_ERRORS
    else:
        failure.did_not_run = status in _REFUSING_SERVER_ERRORS
    return failure


def _advice_for_response(response: httpx2.Response, body: bytes, endpoint: str) -> Advice:
    status = response.status_code
    if response.headers.get("cf-mitigated") == "challenge":
        fix = "Have the server's operator exempt the MCP endpoint from that check."
        return Advice("forbidden", "Cloudflare answered with a check that only a browser can pass", fix)
    if status in (400, 403) and _BAD_HOST.search(body[:1024]):
        return HTTP_STATUSES[421]
    if status == 400 and b"plain HTTP request was sent to HTTPS port" in body[:1024]:
        return HTTP_STATUSES[497]
    if status == 404:
        return advice.NOT_FOUND.with_summary(f"there is nothing at {endpoint}")
    if status in (400, 405) and response.request.method == "GET":
        fix = 'Check that url is the MCP endpoint, and whether the transport\'s type should be "http".'
        return Advice("not_mcp", "the URL does not serve the legacy SSE transport", fix)
    if 300 <= status < 400 and status not in HTTP_STATUSES:
        fix = "Check that url is the MCP endpoint, and the rules of any proxy in front of it."
        return Advice("redirect", "the server redirected without saying where to", fix)
    return advice.for_http_status(status)


def _chain_of_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__ or error.__context__


def network_failure(error: Exception, endpoint: str) -> Failure:
    failure = _diagnose_network_error(error, endpoint)
    failure.did_not_run = isinstance(error, httpx2.ConnectError | httpx2.ProxyError)
    return failure


def _diagnose_network_error(error: Exception, endpoint: str) -> Failure:
    host = endpoint.partition("://")[2].partition("/")[0] or endpoint
    for cause in _chain_of_causes(error):
        # In TLS 1.3, a server's refusal of the handshake can come as an alert after connecting has succeeded.
        if isinstance(cause, ssl.SSLError) and (isinstance(error, httpx2.ConnectError) or "ALERT" in str(cause)):
            return _tls_failure(cause, host)
        if isinstance(cause, socket.gaierror):
            unresolved = advice.DNS.with_summary(f"the host name in {host} does not resolve")
            return Failure.from_advice(unresolved, exception="gaierror")
        if isinstance(cause, OSError):
            code = errno.errorcode.get(cause.errno or 0, "")
            if code == "ECONNREFUSED":
                refused = advice.CONNECTION_REFUSED.with_summary(f"nothing is listening at {host}")
                return Failure.from_advice(refused, errno=code)
            if code in ("ENETUNREACH", "EHOSTUNREACH", "EADDRNOTAVAIL", "ETIMEDOUT"):
                fix = "Check the host in url, and your network, VPN or firewall."
                return Failure("connection_refused", f"{host} cannot be reached", fix, errno=code)
    name = type(error).__name__
    if isinstance(error, httpx2.ProxyError):
        summary = "the proxy refused the connection"
        fix = "Check HTTPS_PROXY and NO_PROXY."
        # httpx gives the proxy's status only at the start of its message. A test guards that.
        if str(error).startswith("407"):
            summary = HTTP_STATUSES[407].summary
            fix = HTTP_STATUSES[407].fix
        return Failure("connection_refused", summary, fix, detail=str(error), exception=name)
    fix = "Look at the server's logs, and check the port and whether url should start with http or https."
    return Failure("server_error", f"the connection to {host} broke off", fix, detail=str(error), exception=name)


def _tls_failure(error: ssl.SSLError, host: str) -> Failure:
    if isinstance(error, ssl.SSLCertVerificationError):
        summary = f"the certificate of {host} is not trusted"
        fix = advice.TLS.fix
    else:
        summary = f"the TLS handshake with {host} failed"
        fix = "If the port serves plain HTTP, use http://."
    return Failure("tls", summary, fix, detail=str(error), exception=type(error).__name__)
