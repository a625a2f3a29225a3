"""Reads a cause out of someone else's error text, and puts a cause into words."""

import re
from typing import Any, cast

from msgspec.structs import replace

from crux_local.runs.advice import HTTP_STATUSES
from crux_local.runs.diagnosis import Cause, Diagnosis, Phase
from crux_local.runs.spans import ErrorInfo

_READ_CHARACTERS = 2000
_SIGNS: list[tuple[Cause, str]] = [
    ("command_not_found", r"spawn \S+ enoent|failed to connect: \[errno 2\]|command not found"),
    ("not_executable", r"spawn \S+ eacces|failed to connect: \[errno (?:8|13)\]"),
    ("connection_refused", r"econnrefused|connection refused|all connection attempts failed"),
    ("dns", r"enotfound|eai_again|getaddrinfo|name or service not known|name resolution|nodename nor"),
    ("tls", r"certificate.verify|self.signed.cert|cert_has_expired|\bssl(?:\w*error|:)|err_tls"),
    ("protocol_mismatch", r"unsupported protocol version|protocol version is not supported"),
    ("unauthorized", r"\bunauthorized|invalid_token"),
    ("forbidden", r"\bforbidden"),
    # The bare word is as often the name of an argument.
    (
        "timeout",
        r"timed out|deadline.?exceeded|^timeout\W*$|timeout ?(?:error|exception)|(?:read|connect|pool)timeout"
        r"|(?:request|read|connect|connection|operation) timeout\W*$|timeout (?:after|exceeded|expired|waiting|of \d)",
    ),
    ("pagination_loop", r"repeated (?:\w+ )?cursor|cursor (?:\w+ )?repeat|64 pages"),
    ("name_collision", r"tool_source_collision|toolsourcecollision"),
]
_SIGN = re.compile("|".join(f"(?P<{cause}>{pattern})" for cause, pattern in _SIGNS))
_HTTP_STATUS = re.compile(r"(?:\bhttp|\bstatus(?:.code)?|(?:client|server) error|error code)\W{1,3}([345]\d\d)\b")
_RPC_CODE = re.compile(r"(?<![\w.])-32\d\d\d\b")
_ERRNO = re.compile(r"\b(?:E(?:NOENT|ACCES|CONN[A-Z]{5,7}|NOTFOUND|TIMEDOUT|PIPE|AI_AGAIN))\b")
_CLASS_NAME = re.compile(r"(?:[a-z_][a-z0-9_]{0,30}\.){0,6}(?:[A-Z][A-Za-z]{1,60}|[a-z]+(?:_[a-z]+){0,4})")
# OpenTelemetry's Python SDK describes a failed span as "ValueError: its message".
_LEADING_CLASS = re.compile(r"(?:[a-z_][a-z0-9_]{0,30}\.){0,6}[A-Z][A-Za-z]{0,50}(?:Error|Exception)(?=:|$)")
# The stage of a call that lost its connection. Every official SDK words that alike, and frameworks quote them.
CONNECTION_CLOSED = "connection closed"
_SAYS_CLOSED = re.compile(
    r"(?:^|Error\('|Error: |execution failed: |-32000: |'error': ')Connection closed(?: ?$|'| Conn)"
)
_HTTP_CAUSES: dict[int, Cause] = {401: "unauthorized", 404: "not_found"}
# The JSON-RPC error that comes with it says more.
_TOO_VAGUE = (400,)
# Version 1 of the official Python SDK gives its own timeout the code 408.
_RPC_CAUSES: dict[int, Cause] = {-32001: "timeout", 408: "timeout", -32022: "protocol_mismatch"}
_ERRNO_CAUSES: dict[str, Cause] = {
    "ECONNREFUSED": "connection_refused",
    "ENOTFOUND": "dns",
    "EAI_AGAIN": "dns",
    "ETIMEDOUT": "timeout",
}
_CLASS_CAUSES: dict[str, Cause] = {
    "ConnectionRefusedError": "connection_refused",
    "gaierror": "dns",
    "SSLError": "tls",
    "SSLCertVerificationError": "tls",
    # These are about a value, which their messages quote, so no word in them is a sign of anything.
    "AssertionError": "unknown",
    "AttributeError": "unknown",
    "KeyError": "unknown",
    "RangeError": "unknown",
    "ValidationError": "unknown",
    "ValueError": "unknown",
    "ZodError": "unknown",
}


def read_error(kind: str, text: str, http_status: int | None = None, rpc_code: int | None = None) -> ErrorInfo:
    """The cause and the safe facts in an error of class `kind` with this message.

    A code outranks a class, and a class outranks the words of the message.
    """
    kind, text = kind[:200], text[:_READ_CHARACTERS]
    if http_status is None and re.fullmatch(r"[345]\d\d", kind):
        http_status = int(kind)
    if rpc_code is None and _RPC_CODE.fullmatch(kind):
        rpc_code = int(kind)
    if http_status is not None and http_status < 300:
        http_status = None
    if http_status is None and rpc_code is None:
        http_status, rpc_code = _first_code(text)
    leading_class = _LEADING_CLASS.match(text)
    if not kind and leading_class:
        kind = leading_class[0]
    errno_match = _ERRNO.search(f"{kind} {text}")
    errno = errno_match[0] if errno_match else ""

    if http_status:
        cause = _http_cause(http_status) or _RPC_CAUSES.get(rpc_code or 0)
    elif rpc_code:
        cause = _RPC_CAUSES.get(rpc_code) or _refused_version(text)
    else:
        cause = _ERRNO_CAUSES.get(errno) or _CLASS_CAUSES.get(kind.rpartition(".")[2]) or _sign(kind) or _sign(text)
    evidence: dict[str, Any] = {
        "exception": kind if _CLASS_NAME.fullmatch(kind) and kind != errno else None,
        "errno": errno,
        "http_status": http_status,
        "rpc_code": rpc_code,
        "stage": CONNECTION_CLOSED if _SAYS_CLOSED.search(text.strip()) else None,
    }
    return ErrorInfo(cause or "unknown", {name: value for name, value in evidence.items() if value})


def _first_code(text: str) -> tuple[int | None, int | None]:
    """An HTTP status or a JSON-RPC code. If a message has both, the second is part of what the first is quoting."""
    http, rpc = _HTTP_STATUS.search(text.lower()), _RPC_CODE.search(text)
    if http and not (rpc and rpc.start() < http.start()):
        return int(http[1]), None
    return None, int(rpc[0]) if rpc else None


def _sign(text: str) -> Cause | None:
    found = _SIGN.search(text.lower())
    return cast(Cause, found.lastgroup) if found else None


def _refused_version(text: str) -> Cause | None:
    """Before 2026-07-28 there was no code for this, and the specification's example of it uses -32602."""
    return "protocol_mismatch" if _sign(text) == "protocol_mismatch" else None


def _http_cause(status: int) -> Cause | None:
    if status in HTTP_STATUSES and status not in _TOO_VAGUE:
        return HTTP_STATUSES[status].cause
    return "server_error" if status >= 500 else "redirect" if 300 <= status < 400 else _HTTP_CAUSES.get(status)


# No fix speaks of capture. Whether a message was kept, and what would keep it, is worked out where it is shown.
CORRECT_THE_CALL = "Correct the arguments or the tool, as its message says."
READ_THE_EXCEPTION = "The message of the exception says why."
READ_THE_SERVERS_MESSAGE = "The server's message or its log says why."
# Version 0.1.0 of the runtime wrote these, and they are in stored runs.
_RELEASED_FIXES = {
    "The model was given its message. Capture errors to keep that here too.": CORRECT_THE_CALL,
    "Capture errors to keep the message of the exception.": READ_THE_EXCEPTION,
    "Look at the server's logs, or capture errors to keep its message.": READ_THE_SERVERS_MESSAGE,
}
_PROBE = "Run `crux discover` on the server for the exact cause."
_WORDS: dict[str, tuple[str, str]] = {
    "command_not_found": (
        "the command was not found",
        "Install it, or give its absolute path: the app's PATH can differ from your terminal's.",
    ),
    "not_executable": ("the command is not executable", "Make it executable, or name its interpreter."),
    "connection_refused": (
        "nothing accepted the connection",
        "Start the server, or correct the host and port in its URL.",
    ),
    "dns": ("the host name did not resolve", "Check the host in the server's URL, and any VPN it needs."),
    "tls": ("the TLS certificate was not accepted", "Renew the certificate, or trust the CA that issued it."),
    "unauthorized": (
        "the server refused the request as unauthorized",
        "Check that the Authorization header is sent and that its credential is current.",
    ),
    "forbidden": ("the server forbade the request", "Give the credential the scope that this server needs."),
    "not_found": ("the server has nothing at that path", "Check the path in the URL; it often ends in /mcp."),
    "redirect": ("the server answered with a redirect", "Configure the URL that it redirects to."),
    "server_error": ("the server failed while answering", "Read the server's own log for this moment."),
    "protocol_mismatch": (
        "client and server share no protocol version",
        "Upgrade the MCP SDK on whichever side is older.",
    ),
    "timeout": ("no answer came in time", "Check that the server is responsive, or raise the timeout."),
    "pagination_loop": ("its tool list never ended", "Fix the server so that its last page has no cursor."),
    "invalid_name": (
        "a selected tool has an invalid or repeated name",
        f"Filter that tool out, or shorten the prefix. {_PROBE}",
    ),
    "invalid_schema": (
        "a selected tool has a schema that cannot be compiled",
        f"Filter that tool out, or fix its schema. {_PROBE}",
    ),
    "name_collision": ("two tools have the same name", "Give one of the servers a prefix."),
    "tool_error": ("the tool reported an error", CORRECT_THE_CALL),
}
# Crux names a stage where it gives no cause.
_STAGES: dict[object, tuple[str, str]] = {
    "transport-configuration": (
        "its transport could not be built",
        "Check the transport's resolver, and the variables that it reads.",
    ),
    "tool_not_found": (
        "the model asked for a tool that was not offered",
        "See in the Catalog whether the tool was removed, renamed or filtered out.",
    ),
    "tool_input_validation": (
        "the arguments did not fit the tool's schema",
        "See in the Catalog whether the schema changed.",
    ),
    "tool_input_decode": ("the arguments were not valid JSON", "Let the model try the call again."),
    "request changed": (
        "the request changed between asking and resuming",
        "Review what changed, then ask for approval again.",
    ),
    "invalid token": (
        "its token does not match any request",
        "Resume with the token and the messages of the run that asked.",
    ),
    CONNECTION_CLOSED: (
        "the connection closed before the server answered",
        "The server probably crashed or exited. Read its own log for this moment.",
    ),
    "cancelled": ("it was cancelled", "Look at what aborted the run, such as a timeout or a closed request."),
}
_CALL_CAUSES = {"timeout", "connection_refused", "dns", "tls"}
_CHANGED = "See in the Catalog whether the tool was removed, or its schema changed."
# The codes by which a server refuses a call without running the tool.
_REFUSED_CALLS: dict[object, tuple[str, str]] = {
    -32600: ("the server refused the request as invalid", _WORDS["server_error"][1]),
    -32601: ("the server does not know that tool or method", _CHANGED),
    -32602: ("the server refused the tool's name or arguments", _CHANGED),
}


def _is_the_tools_error(clue: ErrorInfo) -> bool:
    """For a call. A server that answered with a code of its own was reached, and in time, whatever its message says."""
    if "http_status" in clue.evidence:
        return False
    rpc_code = clue.evidence.get("rpc_code")
    return clue.cause not in _CALL_CAUSES or (rpc_code is not None and rpc_code not in _RPC_CAUSES)


def diagnose(phase: Phase, clue: ErrorInfo, *, tool_answered: bool = False, is_mcp: bool = True) -> Diagnosis:
    """A diagnosis from a clue. `tool_answered` means that the error came back as the tool's own result.

    Without `is_mcp` the tool may be a local function, so nothing is said about a server.
    """
    evidence = dict(clue.evidence)
    if (tool_answered or not is_mcp) and evidence.get("stage") == CONNECTION_CLOSED:
        del evidence["stage"]  # that is one of the tool's own connections
    if not is_mcp and not tool_answered and "stage" not in evidence:
        raised = str(evidence.get("exception", "")).rpartition(".")[2]
        summary = f"the tool raised {raised}" if raised else _WORDS["tool_error"][0]
        return Diagnosis(phase, "tool_error", summary, CORRECT_THE_CALL, evidence)
    cause = clue.cause
    stage = _STAGES.get(evidence.pop("stage", None))
    # What a tool says about its own upstream is not a fault of the connection to it.
    if phase == "call" and not stage and (tool_answered or _is_the_tools_error(clue)):
        cause = "tool_error"
    unknown = (
        "the sender reported no cause",
        _PROBE if phase in ("connect", "discover") else _WORDS["server_error"][1],
    )
    summary, fix = _WORDS.get(cause) or stage or unknown
    status_meaning = HTTP_STATUSES.get(int(evidence.get("http_status", 0)))
    if cause == "tool_error":
        summary, fix = _REFUSED_CALLS.get(evidence.get("rpc_code"), (summary, fix))
    elif status_meaning and status_meaning.cause == cause and evidence["http_status"] != 403:
        _, summary, fix = status_meaning
    elif cause == "unknown" and not stage and "rpc_code" in evidence:
        summary = "the request was answered with an error"
    if "http_status" in evidence and cause != "tool_error":
        summary += f" (HTTP {evidence['http_status']})"
    elif "rpc_code" in evidence:
        summary += f" (JSON-RPC {evidence['rpc_code']})"
    return Diagnosis(phase, cause, summary, fix, evidence)


def with_current_fix(diagnosis: Diagnosis) -> Diagnosis:
    fix = _RELEASED_FIXES.get(diagnosis.fix)
    return replace(diagnosis, fix=fix) if fix else diagnosis
