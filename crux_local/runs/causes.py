"""Diagnoses the failure of a span that carries no diagnosis, as those of other senders do not.

`read_error` finds the cause when the span arrives, before its error text is withheld. `diagnose` puts that cause into
words when the run is assembled.
"""

import re
from typing import Any, cast

from crux_local.runs import advice
from crux_local.runs.advice import Advice
from crux_local.runs.diagnosis import Cause, Diagnosis, Phase
from crux_local.runs.spans import ErrorInfo

# The `stage` in the evidence of a call that lost its connection.
CONNECTION_CLOSED = "connection closed"

_LONGEST_CLASS_READ = 200
_LONGEST_MESSAGE_READ = 2000

# A span has only the text of an exception, so for want of a code or a known class these phrases give its cause.
_PHRASES: dict[Cause, str] = {
    "command_not_found": r"spawn \S+ enoent|failed to connect: \[errno 2\]|command not found",
    "not_executable": r"spawn \S+ eacces|failed to connect: \[errno (?:8|13)\]",
    "connection_refused": r"econnrefused|connection refused|all connection attempts failed",
    "dns": r"enotfound|eai_again|getaddrinfo|name or service not known|name resolution|nodename nor",
    "tls": r"certificate.verify|self.signed.cert|cert_has_expired|\bssl(?:\w*error|:)|err_tls",
    "protocol_mismatch": r"unsupported protocol version|protocol version is not supported",
    "unauthorized": r"\bunauthorized|invalid_token",
    "forbidden": r"\bforbidden",
    # The word "timeout" within a sentence is not enough, since it is as often the name of an argument.
    "timeout": (
        r"timed out|deadline.?exceeded|^timeout\W*$|timeout ?(?:error|exception)|(?:read|connect|pool)timeout"
        r"|(?:request|read|connect|connection|operation) timeout\W*$|timeout (?:after|exceeded|expired|waiting|of \d)"
    ),
    "pagination_loop": r"repeated (?:\w+ )?cursor|cursor (?:\w+ )?repeat|64 pages",
    "name_collision": r"tool_source_collision|toolsourcecollision",
}
_ANY_PHRASE = re.compile("|".join(f"(?P<{cause}>{pattern})" for cause, pattern in _PHRASES.items()))
_HTTP_STATUS = re.compile(r"(?:\bhttp|\bstatus(?:.code)?|(?:client|server) error|error code)\W{1,3}([345]\d\d)\b")
_RPC_CODE = re.compile(r"(?<![\w.])-32\d\d\d\b")
_ERRNO = re.compile(r"\b(?:E(?:NOENT|ACCES|CONN[A-Z]{5,7}|NOTFOUND|TIMEDOUT|PIPE|AI_AGAIN))\b")
_CLASS_NAME = re.compile(r"(?:[a-z_][a-z0-9_]{0,30}\.){0,6}(?:[A-Z][A-Za-z]{1,60}|[a-z]+(?:_[a-z]+){0,4})")
# OpenTelemetry's Python SDK describes a failed span as "ValueError: its message".
_LEADING_CLASS = re.compile(r"(?:[a-z_][a-z0-9_]{0,30}\.){0,6}[A-Z][A-Za-z]{0,50}(?:Error|Exception)(?=:|$)")
# Every official SDK says "Connection closed", and frameworks quote it in these ways.
_SAYS_CLOSED = re.compile(
    r"(?:^|Error\('|Error: |execution failed: |-32000: |'error': ')Connection closed(?: ?$|'| Conn)"
)
_RPC_CAUSES: dict[int, Cause] = {
    -32001: "timeout",
    # Version 1 of the official Python SDK gives this code to its own timeout.
    408: "timeout",
    advice.UNSUPPORTED_PROTOCOL_VERSION: "protocol_mismatch",
}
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
    # The messages of these classes quote a bad value, so a phrase in them says nothing about the cause.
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
    kind = kind[:_LONGEST_CLASS_READ]
    text = text[:_LONGEST_MESSAGE_READ]
    if http_status is None and re.fullmatch(r"[345]\d\d", kind):
        http_status = int(kind)
    if rpc_code is None and _RPC_CODE.fullmatch(kind):
        rpc_code = int(kind)
    if http_status is not None and http_status < 300:
        http_status = None
    if http_status is None and rpc_code is None:
        http_status, rpc_code = _find_first_code(text)
    leading_class = _LEADING_CLASS.match(text)
    if not kind and leading_class:
        kind = leading_class[0]
    errno_match = _ERRNO.search(f"{kind} {text}")
    errno = errno_match[0] if errno_match else ""

    if http_status:
        cause = _cause_from_status(http_status) or _RPC_CAUSES.get(rpc_code or 0)
    elif rpc_code:
        cause = _cause_from_rpc_error(rpc_code, text)
    else:
        cause = _ERRNO_CAUSES.get(errno) or _CLASS_CAUSES.get(kind.rpartition(".")[2])
        cause = cause or _cause_from_phrase(kind) or _cause_from_phrase(text)
    evidence: dict[str, Any] = {
        "exception": kind if _CLASS_NAME.fullmatch(kind) and kind != errno else None,
        "errno": errno,
        "http_status": http_status,
        "rpc_code": rpc_code,
        "stage": CONNECTION_CLOSED if _SAYS_CLOSED.search(text.strip()) else None,
    }
    return ErrorInfo(cause or "unknown", {name: value for name, value in evidence.items() if value})


def _find_first_code(text: str) -> tuple[int | None, int | None]:
    """An HTTP status or a JSON-RPC code. If a message has both, the second is part of what the first is quoting."""
    http = _HTTP_STATUS.search(text.lower())
    rpc = _RPC_CODE.search(text)
    if rpc and (http is None or rpc.start() < http.start()):
        return None, int(rpc[0])
    return int(http[1]) if http else None, None


def _cause_from_phrase(text: str) -> Cause | None:
    found = _ANY_PHRASE.search(text.lower())
    return cast(Cause, found.lastgroup) if found else None


def _cause_from_rpc_error(code: int, text: str) -> Cause | None:
    if code in _RPC_CAUSES:
        return _RPC_CAUSES[code]
    # Before 2026-07-28 a refused version had no code of its own, and the specification's example uses -32602.
    return "protocol_mismatch" if _cause_from_phrase(text) == "protocol_mismatch" else None


def _cause_from_status(status: int) -> Cause | None:
    # With a 400 or an unusual 4xx, the JSON-RPC error that comes with it says more.
    if status == 400 or (400 < status < 500 and status not in advice.HTTP_STATUSES):
        return None
    return advice.for_http_status(status).cause


# Crux for TypeScript names the stage that failed where it gives no cause.
_STAGES: dict[object, Advice] = {
    "transport-configuration": Advice(
        "unknown",
        "its transport could not be built",
        "Check the transport's resolver, and the variables that it reads.",
    ),
    "tool_not_found": advice.UNKNOWN_TOOL.with_summary("the model asked for a tool that was not offered"),
    "tool_input_validation": Advice("unknown", "the arguments did not fit the tool's schema", advice.CHECK_THE_CALL),
    "tool_input_decode": Advice("unknown", "the arguments were not valid JSON", "Let the model try the call again."),
    "request changed": Advice(
        "unknown",
        "the request changed between asking and resuming",
        "Review what changed, then ask for approval again.",
    ),
    "invalid token": Advice(
        "unknown",
        "its token does not match any request",
        "Resume with the token and the messages of the run that asked.",
    ),
    CONNECTION_CLOSED: advice.CONNECTION_CLOSED,
    "cancelled": advice.CANCELLED,
}
# A call that fails with any other cause reached its server, so the error is the tool's own.
_CAUSES_OF_UNANSWERED_CALLS = {"timeout", "connection_refused", "dns", "tls"}
# The codes by which a server refuses a call without running the tool.
_REFUSED_CALLS: dict[object, Advice] = {
    advice.INVALID_REQUEST: Advice(
        "tool_error", "the server refused the request as invalid", advice.RPC_CODES[advice.INVALID_REQUEST].fix
    ),
    advice.METHOD_NOT_FOUND: Advice(
        "tool_error", "the server does not know that tool or method", advice.RPC_CODES[advice.METHOD_NOT_FOUND].fix
    ),
    advice.INVALID_PARAMS: Advice(
        "tool_error", "the server refused the tool's name or arguments", advice.CHECK_THE_CALL
    ),
}


def diagnose(phase: Phase, error: ErrorInfo, *, tool_answered: bool = False, is_mcp: bool = True) -> Diagnosis:
    """`tool_answered` means that the error came back as the tool's own result.

    Without `is_mcp` the tool may be a local function, so nothing is said about a server.
    """
    evidence = dict(error.evidence)
    if (tool_answered or not is_mcp) and evidence.get("stage") == CONNECTION_CLOSED:
        # The connection that closed is one that the tool itself had opened.
        del evidence["stage"]
    if not is_mcp and not tool_answered and "stage" not in evidence:
        raised = exception_class(evidence)
        summary = f"the tool raised {raised}" if raised else advice.TOOL_ERROR.summary
        return Diagnosis(phase, "tool_error", summary, advice.TOOL_ERROR.fix, evidence)

    cause = error.cause
    stage_advice = _STAGES.get(evidence.pop("stage", None))
    # A tool's error may quote a failure behind the server, which is no failure of the connection to the server.
    if phase == "call" and not stage_advice and (tool_answered or _is_the_tools_error(error)):
        cause = "tool_error"
    if stage_advice and stage_advice.cause == "unknown_tool":
        return Diagnosis(phase, stage_advice.cause, stage_advice.summary, stage_advice.fix, evidence)
    found = _advice_for_cause(cause, evidence) or stage_advice or _advice_without_cause(phase, cause, evidence)
    summary = found.summary
    if "http_status" in evidence and cause != "tool_error":
        summary += f" (HTTP {evidence['http_status']})"
    elif "rpc_code" in evidence:
        summary += f" (JSON-RPC {evidence['rpc_code']})"
    return Diagnosis(phase, cause, summary, found.fix, evidence)


def exception_class(evidence: dict[str, str | int]) -> str | None:
    """The name of the exception's class, without its module."""
    return str(evidence.get("exception", "")).rpartition(".")[2] or None


def _is_the_tools_error(error: ErrorInfo) -> bool:
    if "http_status" in error.evidence:
        return False
    if error.cause not in _CAUSES_OF_UNANSWERED_CALLS:
        return True
    # A server that answered with a code of its own was reached, and in time, whatever its message says.
    rpc_code = error.evidence.get("rpc_code")
    return rpc_code is not None and rpc_code not in _RPC_CAUSES


def _advice_for_cause(cause: Cause, evidence: dict[str, str | int]) -> Advice | None:
    if cause == "tool_error":
        return _REFUSED_CALLS.get(evidence.get("rpc_code"), advice.TOOL_ERROR)
    status_advice = advice.HTTP_STATUSES.get(int(evidence.get("http_status", 0)))
    if status_advice and status_advice.cause == cause:
        return status_advice
    return advice.BY_CAUSE.get(cause)


def _advice_without_cause(phase: Phase, cause: Cause, evidence: dict[str, str | int]) -> Advice:
    fix = advice.RUN_DISCOVER if phase in ("connect", "discover") else advice.READ_THE_LOG
    if cause == "unknown" and "rpc_code" in evidence:
        return Advice(cause, "the request was answered with an error", fix)
    return Advice(cause, "the sender reported no cause", fix)
