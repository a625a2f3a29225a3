"""What each cause of a failure is called, and how to fix it.

The runtime, the tap, the gateway and the diagnosis of other senders' spans all take their words from here. Advice that
only one place can give, such as that for OAuth or for a script's `#!` line, is beside the code that detects it.

No fix here speaks of capture. Whether a message was kept, and what would keep it, is worked out where it is shown.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from crux_local.privacy.escaping import one_line
from crux_local.runs.diagnosis import Cause


class Advice(NamedTuple):
    """The part of a `Diagnosis` that is the same in every phase."""

    cause: Cause
    summary: str
    fix: str

    def with_summary(self, summary: str) -> "Advice":
        """The same cause and fix, for a caller that knows more, such as the name of the host."""
        return self._replace(summary=summary)


# Fixes that several causes share.

READ_THE_LOG = "Read the server's own log for this moment."
READ_THE_SERVERS_MESSAGE = "The server's message or its log says why."
READ_THE_EXCEPTION = "The message of the exception says why."
RUN_DISCOVER = "Run `crux discover` on the server for the exact cause."
MAY_HAVE_RUN = "A call that was in flight may or may not have run."
CHECK_THE_CALL = (
    "Compare the arguments with the tool's schema. "
    "The tool may have changed since it was listed: discover the server again, and look in the Catalog."
)
_CHECK_THE_PROXY = "Check that no proxy or configured header changes the request on its way."
_CHECK_THE_ORIGIN = "Check that the server is running, and that the proxy has its address and port."

# Starting a process.

COMMAND_NOT_FOUND = Advice(
    "command_not_found",
    "the command was not found",
    "Install it, or give its absolute path in command: an app's PATH can differ from your terminal's.",
)
NOT_EXECUTABLE = Advice(
    "not_executable",
    "the command is not executable",
    "Run `chmod +x` on it, or put its interpreter in command and the file in args.",
)

# Reaching a URL.

DNS = Advice(
    "dns", "the host name did not resolve", "Check the spelling of the host in its url, and your network or VPN."
)
CONNECTION_REFUSED = Advice(
    "connection_refused",
    "nothing accepted the connection",
    "Start the server, or correct the host and port in its url.",
)
TLS = Advice(
    "tls",
    "the TLS certificate was not accepted",
    "Check its host name and expiry. For a private authority, point SSL_CERT_FILE at its certificate, "
    "or NODE_EXTRA_CA_CERTS in a Node.js app.",
)
UNAUTHORIZED = Advice(
    "unauthorized",
    "the server refused the request as unauthorized",
    "Check that the Authorization header is sent and that its credential is current.",
)
FORBIDDEN = Advice(
    "forbidden",
    "the server refused access",
    "Check the credential's scopes, and any rule on the server about addresses, hosts or origins.",
)
NOT_FOUND = Advice(
    "not_found",
    "the server has nothing at that path",
    "Check the path in its url. Most servers use /mcp, and a trailing slash can matter.",
)
REDIRECT = Advice("redirect", "the server answered with a redirect", "Configure the URL that it redirects to.")

# Talking MCP.

SERVER_ERROR = Advice("server_error", "the server failed while answering", READ_THE_LOG)
CONNECTION_CLOSED = Advice(
    "server_error",
    "the connection closed before the server answered",
    f"The server may have crashed or exited. Read its own log for this moment. {MAY_HAVE_RUN}",
)
CANCELLED = Advice(
    "unknown", "it was cancelled", f"The caller gave up or was interrupted, as by a timeout or a person. {MAY_HAVE_RUN}"
)
SESSION_END_UNCONFIRMED = Advice(
    "timeout",
    "the server did not confirm the end of the session",
    "Nothing is left running here. The server keeps the session until it expires.",
)
PROTOCOL_MISMATCH = Advice(
    "protocol_mismatch", "client and server share no protocol version", "Update whichever side is older."
)
PAGINATION_LOOP = Advice(
    "pagination_loop",
    "its tool list never ended",
    "Correct the server's paging: each cursor must be new, and the last page must have no nextCursor.",
)
TOOL_ERROR = Advice(
    "tool_error", "the tool reported an error", "Correct the arguments or the tool, as its message says."
)
UNKNOWN_TOOL = Advice(
    "unknown_tool",
    "no tool of this name is available",
    "Check the name, and see in the Catalog whether the tool was removed, renamed or filtered out.",
)


def timed_out(summary: str, *, setting: str = "the timeout in the client") -> Advice:
    """`setting` names the timeout that ran out."""
    fix = (
        f"If the server is only slow, as on a first download, raise {setting}. "
        "Otherwise check that it speaks MCP on this transport and is not waiting for input."
    )
    return Advice("timeout", summary, fix)


def not_valid_mcp(what: str) -> Advice:
    fix = "Check that the command or URL is an MCP server, and update the server if it is."
    return Advice("not_mcp", f"{what} is not valid MCP", fix)


def protocol_mismatch(server_versions: Sequence[Any], crux_versions: Sequence[str] = ()) -> Advice:
    """`crux_versions` is empty where the client is not Crux, as behind a tap."""
    theirs = ", ".join(one_line(str(version))[:16] for version in server_versions[:8])
    if not crux_versions:
        only = f", only {theirs}" if theirs else ""
        return PROTOCOL_MISMATCH.with_summary(f"the server does not speak the client's version of the protocol{only}")
    asked_for = " or ".join(crux_versions[-2:])
    if theirs:
        summary = f"the server speaks protocol {theirs}, and Crux asked for {asked_for}"
    else:
        summary = f"the server does not speak protocol {asked_for}, and does not say which it speaks"
    return Advice("protocol_mismatch", summary, f"{PROTOCOL_MISMATCH.fix} Crux speaks {', '.join(crux_versions)}.")


# The advice for a failure of which only the cause is known, as from another sender's span.
BY_CAUSE: dict[Cause, Advice] = {
    advice.cause: advice
    for advice in (
        COMMAND_NOT_FOUND,
        NOT_EXECUTABLE,
        DNS,
        CONNECTION_REFUSED,
        TLS,
        UNAUTHORIZED,
        FORBIDDEN,
        NOT_FOUND,
        REDIRECT,
        SERVER_ERROR,
        PROTOCOL_MISMATCH,
        PAGINATION_LOOP,
        TOOL_ERROR,
        UNKNOWN_TOOL,
        timed_out("no answer came in time"),
        Advice(
            "invalid_name",
            "a selected tool has an invalid or repeated name",
            f"Filter that tool out, or shorten the prefix. {RUN_DISCOVER}",
        ),
        Advice(
            "invalid_schema",
            "a selected tool has a schema that cannot be compiled",
            f"Filter that tool out, or fix its schema. {RUN_DISCOVER}",
        ),
        Advice("name_collision", "two tools have the same name", "Give one of the servers a prefix."),
    )
}

# HTTP statuses, from an MCP server or from a proxy in front of it.

HTTP_STATUSES: dict[int, Advice] = {
    304: Advice(
        "bad_request",
        "a cache answered in the server's place",
        "Turn off caching for the MCP endpoint, and remove any If-None-Match or If-Modified-Since header.",
    ),
    400: Advice(
        "bad_request",
        "the server found the request malformed",
        "Its reply says why. Check that the URL is the MCP endpoint, with every header and parameter that it needs.",
    ),
    401: UNAUTHORIZED,
    402: Advice("forbidden", "the server wants payment", "Check the account's plan, credit and quota."),
    403: FORBIDDEN,
    404: NOT_FOUND,
    405: Advice(
        "not_mcp",
        "the URL does not allow the HTTP method that this transport uses",
        "Check that the URL is the MCP endpoint, often /mcp, and that the transport's type is the server's.",
    ),
    406: Advice(
        "bad_request",
        "the server refused the Accept header",
        "It must name both application/json and text/event-stream. Remove any Accept that a config or proxy sets.",
    ),
    407: Advice(
        "connection_refused",
        "a proxy wants a credential of its own",
        "Put the user and password in HTTPS_PROXY or HTTP_PROXY, or add the server's host to NO_PROXY.",
    ),
    408: Advice(
        "timeout", "the server gave up waiting for the request to arrive", "Check the network, then try again."
    ),
    409: Advice(
        "bad_request",
        "the request conflicts with another in the same session",
        "Close any other client that uses this session. Some servers take one client at a time.",
    ),
    410: Advice(
        "not_found",
        "the endpoint has been retired",
        "Find its successor in the provider's documentation. An old /sse has often become /mcp.",
    ),
    411: Advice("bad_request", "the request arrived without its length", _CHECK_THE_PROXY),
    412: Advice(
        "bad_request", "a condition of the server's is not met", "Its reply says which, such as a step of setting up."
    ),
    413: Advice(
        "message_too_large",
        "the server found the request too large",
        "Send less, or raise the limit on request bodies in the server or its proxy.",
    ),
    414: Advice("message_too_large", "the URL is too long for the server", "Move long values from it into headers."),
    415: Advice(
        "bad_request",
        "the server refused the request's Content-Type",
        "It must be application/json. Remove any Content-Type that a config or proxy sets, and check the URL.",
    ),
    421: Advice(
        "forbidden",
        "the server does not accept the Host header that reached it",
        "This is usually its protection against DNS rebinding. Add the URL's host to its allowed hosts.",
    ),
    422: Advice(
        "bad_request",
        "the server read the request and found it invalid",
        "Its reply says which part. Check that the URL is the MCP endpoint, and not a REST one.",
    ),
    423: Advice("forbidden", "the account or resource is locked", "Have the server's operator unlock it."),
    424: Advice(
        "server_error",
        "something that the server depends on failed",
        "Read its log. On a hosting platform, this often means that the server's own process failed.",
    ),
    425: Advice("server_error", "the server is not ready for the request", "Try again."),
    426: Advice(
        "protocol_mismatch",
        "the URL wants another protocol, such as WebSocket or TLS",
        "Use the server's Streamable HTTP endpoint, with https:// if it has that.",
    ),
    428: Advice("bad_request", "the server needs a step or a header first", "Its reply says which."),
    429: Advice(
        "server_error",
        "the server is limiting the rate of requests",
        "Wait and try again, or check the account's rate limit and quota.",
    ),
    431: Advice(
        "message_too_large",
        "the request's headers are too large for the server",
        "Shorten the token or cookie, or raise the limit on headers in the server or its proxy.",
    ),
    451: Advice(
        "forbidden", "access is blocked for legal reasons", "Check whether the provider serves your region or network."
    ),
    495: Advice("tls", "the proxy rejected the client certificate", "Connect through a proxy that has a valid one."),
    496: Advice("tls", "the proxy wants a client certificate", "Connect through a local proxy that presents one."),
    497: Advice("tls", "plain HTTP was sent to an HTTPS port", "Start the URL with https://."),
    499: Advice(
        "server_error",
        "a proxy reports that the request was abandoned before the server answered",
        "Raise the timeout of any proxy or balancer in front of that one.",
    ),
    500: SERVER_ERROR,
    501: Advice(
        "server_error",
        "the server does not implement this kind of request",
        "Check that the URL is the MCP endpoint, and not a server of static files.",
    ),
    502: Advice("server_error", "a proxy got no valid answer from the server behind it", _CHECK_THE_ORIGIN),
    503: Advice(
        "server_error",
        "the server is unavailable, as when it is starting or overloaded",
        "Wait and try again. If it lasts, check the server's health and its provider's status page.",
    ),
    504: Advice(
        "server_error",
        "a proxy timed out waiting for the server behind it",
        "Raise the proxy's timeout, and turn off its buffering of event streams. A client's timeout has no effect.",
    ),
    505: Advice("server_error", "the server does not speak HTTP/1.1", "Put a proxy that does in front of it."),
    507: Advice("server_error", "the server is out of storage", "Free space on it, or raise the account's quota."),
    508: Advice("server_error", "proxies pass the request round in a loop", "Correct the address that each sends to."),
    511: Advice(
        "connection_refused",
        "the network wants a sign-in before it lets anything through",
        "Open any page in a browser and sign in to the network, as on hotel Wi-Fi.",
    ),
    520: Advice("server_error", "Cloudflare got an empty or malformed answer from the server", "Read its log."),
    521: Advice("server_error", "the server refused Cloudflare's connection", _CHECK_THE_ORIGIN),
    522: Advice("server_error", "Cloudflare timed out connecting to the server", "Check its load and its firewall."),
    523: Advice("server_error", "Cloudflare has no route to the server", "Check the address in its DNS record."),
    524: Advice(
        "server_error",
        "Cloudflare timed out waiting for the server's answer",
        "Have the server answer with an event stream and send progress. A client's timeout has no effect.",
    ),
    525: Advice("server_error", "Cloudflare's TLS handshake with the server failed", "Check the server's TLS setup."),
    526: Advice("server_error", "Cloudflare does not trust the server's certificate", "Renew or replace it."),
    529: Advice("server_error", "the server is overloaded", "Wait and try again."),
    530: Advice(
        "server_error",
        "Cloudflare cannot find the server, as when its tunnel is down",
        "Start the tunnel, or correct the DNS record. A temporary tunnel gets a new URL at each start.",
    ),
}


def for_http_status(status: int) -> Advice:
    if status in HTTP_STATUSES:
        return HTTP_STATUSES[status]
    if 300 <= status < 400:
        return REDIRECT
    if status >= 500:
        return SERVER_ERROR
    return Advice("not_mcp", "the URL did not accept an MCP request", "Check that url is the MCP endpoint.")


# JSON-RPC errors.

INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
UNSUPPORTED_PROTOCOL_VERSION = -32022


class RpcCode(NamedTuple):
    """What a JSON-RPC error code means, whichever method it answers."""

    # A clause that follows the code and a colon.
    summary: str
    fix: str
    # Whether a server gives this code before it does anything.
    is_refusal: bool = True


RPC_CODES: dict[int, RpcCode] = {
    -32700: RpcCode("it could not read the request as JSON", _CHECK_THE_PROXY),
    INVALID_REQUEST: RpcCode(
        "it takes the request to be invalid, or out of place",
        "Its message says why. A server that wants a session or a header often answers so.",
    ),
    METHOD_NOT_FOUND: RpcCode(
        "it does not have that method, or that tool",
        "Discover the server again to see what it offers, and check that it is the version that you expect.",
    ),
    # Servers also give this code from inside a tool.
    INVALID_PARAMS: RpcCode("it refused the parameters", "Its message says which.", is_refusal=False),
    -32603: RpcCode("it failed inside", READ_THE_SERVERS_MESSAGE, is_refusal=False),
    # JSON-RPC leaves these to the server, so the summaries give only their usual meanings.
    -32001: RpcCode(
        "that is usually a timeout behind the server, or a session that it does not know",
        "Its message says which. Check any server that it passes requests on to, then connect again.",
        is_refusal=False,
    ),
    -32002: RpcCode(
        "that is usually a resource that it cannot find, or a request before it is ready",
        "Its message says which.",
        is_refusal=False,
    ),
    -32800: RpcCode("it cancelled the request", "Its log says why. It may have been stopping.", is_refusal=False),
    -32020: RpcCode(
        "the HTTP headers do not match the request's body",
        "Check that no proxy drops or changes the Mcp-* headers. If the tool has changed, discover the server again.",
    ),
    -32021: RpcCode(
        "it needs a capability that this client does not have, such as elicitation, sampling or tasks",
        "Use it from a client that has it, directly or through `crux gateway`.",
    ),
    -32042: RpcCode(
        "a person has to visit a URL first, usually to connect an account",
        "Call it once from a client that supports URL elicitation, and finish that step.",
    ),
}


def for_rpc_error(method: str, code: int, data: Any, crux_versions: Sequence[str] = ()) -> Advice:
    """The advice when a server answers `method` with an error. `crux_versions` is as for `protocol_mismatch`."""
    supported = data.get("supported") if isinstance(data, dict) else None
    if isinstance(supported, list) and (code == UNSUPPORTED_PROTOCOL_VERSION or method == "initialize"):
        return protocol_mismatch(supported, crux_versions)
    if code == UNSUPPORTED_PROTOCOL_VERSION:
        return protocol_mismatch([], crux_versions)
    if code == METHOD_NOT_FOUND and method == "initialize":
        fix = "Check that the command or URL is an MCP server, not another JSON-RPC service."
        return Advice("not_mcp", "the server does not know the MCP handshake", fix)
    if code == METHOD_NOT_FOUND and method == "tools/list":
        fix = "Have the server register its tools. If it has none, its capabilities must leave tools out."
        return Advice("server_error", f"the server does not know tools/list (JSON-RPC error {code})", fix)

    summary = f"the server answered {method} with JSON-RPC error {code}"
    if code not in RPC_CODES:
        return Advice("server_error", summary, READ_THE_SERVERS_MESSAGE)
    is_refused_call = code == INVALID_PARAMS and method == "tools/call"
    fix = CHECK_THE_CALL if is_refused_call else RPC_CODES[code].fix
    return Advice("server_error", f"{summary}: {RPC_CODES[code].summary}", fix)


# Version 0.1.0 of the runtime wrote the fixes on the left, which are still in stored runs. They speak of capture.
REWORDED_FIXES = {
    "The model was given its message. Capture errors to keep that here too.": TOOL_ERROR.fix,
    "Capture errors to keep the message of the exception.": READ_THE_EXCEPTION,
    "Look at the server's logs, or capture errors to keep its message.": READ_THE_SERVERS_MESSAGE,
}
