"""What each HTTP status and JSON-RPC error code means, when an MCP server or a proxy in front of it gives one."""

from typing import NamedTuple

from crux_local.runs.diagnosis import Cause


class Advice(NamedTuple):
    cause: Cause
    summary: str
    fix: str


_CHECK_THE_PROXY = "Check that no proxy or configured header changes the request on its way."
_CHECK_THE_ORIGIN = "Check that the server is running, and that the proxy has its address and port."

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
    402: Advice("forbidden", "the server wants payment", "Check the account's plan, credit and quota."),
    403: Advice(
        "forbidden",
        "the server refused access",
        "Check the credential's scopes, and any rule on the server about addresses, hosts or origins.",
    ),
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
        "Wait and try again, or check the account's quota.",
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
    500: Advice("server_error", "the server failed while answering", "Read the server's own log for this moment."),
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


class RpcMeaning(NamedTuple):
    # It reads on from the code, after a colon.
    summary: str
    fix: str
    # Whether a server gives this code before it does anything.
    is_refusal: bool = True


RPC_CODES: dict[int, RpcMeaning] = {
    -32700: RpcMeaning("it could not read the request as JSON", _CHECK_THE_PROXY),
    -32600: RpcMeaning(
        "it takes the request to be invalid, or out of place",
        "Its message says why. A server that wants a session or a header often answers so.",
    ),
    -32601: RpcMeaning(
        "it does not have that method, or that tool",
        "Discover the server again to see what it offers, and check that it is the version that you expect.",
    ),
    # Servers also give this one from inside a tool.
    -32602: RpcMeaning("it refused the parameters", "Its message says which.", is_refusal=False),
    -32603: RpcMeaning("it failed inside", "The server's message or its log says why.", is_refusal=False),
    # JSON-RPC leaves these to the server, so the summaries give only their usual meanings.
    -32001: RpcMeaning(
        "that is usually a timeout behind the server, or a session that it does not know",
        "Its message says which. Check any server that it passes requests on to, then connect again.",
        is_refusal=False,
    ),
    -32002: RpcMeaning(
        "that is usually a resource that it cannot find, or a request before it is ready",
        "Its message says which.",
        is_refusal=False,
    ),
    -32800: RpcMeaning("it cancelled the request", "Its log says why. It may have been stopping.", is_refusal=False),
    -32020: RpcMeaning(
        "the HTTP headers do not match the request's body",
        "Check that no proxy drops or changes the Mcp-* headers. If the tool has changed, discover the server again.",
    ),
    -32021: RpcMeaning(
        "it needs a capability that this client does not have, such as elicitation, sampling or tasks",
        "Use it from a client that has it, directly or through `crux gateway`.",
    ),
    -32042: RpcMeaning(
        "a person has to visit a URL first, usually to connect an account",
        "Call it once from a client that supports URL elicitation, and finish that step.",
    ),
}
