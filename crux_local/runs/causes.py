"""Reads a cause out of someone else's error text, and puts a cause into words."""

import re
from typing import Any

from crux_local.runs.diagnosis import Cause, Diagnosis, Phase
from crux_local.runs.spans import Clue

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
    ("timeout", r"timed out|timeout|deadline exceeded"),
    ("pagination_loop", r"repeated (?:\w+ )?cursor|cursor (?:\w+ )?repeat|64 pages"),
    ("name_collision", r"tool_source_collision|toolsourcecollision"),
]
_SIGN = re.compile("|".join(f"(?P<{cause}>{pattern})" for cause, pattern in _SIGNS))
_HTTP_STATUS = re.compile(r"(?:\bhttp|\bstatus(?:.code)?|(?:client|server) error)\W{1,3}([345]\d\d)\b")
_RPC_CODE = re.compile(r"(?<![\w.])-32\d\d\d\b")
_ERRNO = re.compile(r"\b(?:E(?:NOENT|ACCES|CONN[A-Z]{5,7}|NOTFOUND|TIMEDOUT|PIPE|AI_AGAIN))\b")
_CLASS_NAME = re.compile(r"(?:[a-z_][a-z0-9_]{0,30}\.){0,6}(?:[A-Z][A-Za-z]{1,60}|[a-z]+(?:_[a-z]+){0,4})")
_HTTP_CAUSES: dict[int, Cause] = {401: "unauthorized", 403: "forbidden", 404: "not_found"}
_RPC_CAUSES: dict[int, Cause] = {-32001: "timeout", -32022: "protocol_mismatch"}


def read_clue(kind: str, text: str, http_status: int | None = None, rpc_code: int | None = None) -> Clue:
    """The cause and the safe facts in an error of class `kind` with this message."""
    text = f"{kind[:200]} {text[:_READ_CHARACTERS]}"
    lower = text.lower()
    if http_status is None and (found := re.fullmatch(r"([345]\d\d)", kind) or _HTTP_STATUS.search(lower)):
        http_status = int(found[1])
    if rpc_code is None and (found := _RPC_CODE.search(text)):
        rpc_code = int(found[0])
    errno = _ERRNO.search(text)
    evidence: dict[str, Any] = {
        "exception": kind if _CLASS_NAME.fullmatch(kind) and not (errno and errno[0] == kind) else None,
        "errno": errno and errno[0],
        "http_status": http_status if http_status and http_status >= 300 else None,
        "rpc_code": rpc_code,
    }
    sign = _SIGN.search(lower)
    cause: Any = _http_cause(http_status or 0) or _RPC_CAUSES.get(rpc_code or 0) or (sign and sign.lastgroup)
    return Clue(cause or "unknown", {name: value for name, value in evidence.items() if value})


def _http_cause(status: int) -> Cause | None:
    return "server_error" if status >= 500 else "redirect" if 300 <= status < 400 else _HTTP_CAUSES.get(status)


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
    "tool_error": (
        "the tool reported an error",
        "Read the server's log, or record with `--capture errors,payloads` to keep the message.",
    ),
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
    "cancelled": ("it was cancelled", "Look at what aborted the run, such as a timeout or a closed request."),
}
_CALL_CAUSES = {"timeout", "connection_refused", "dns", "tls"}


def explain(phase: Phase, clue: Clue, *, tool_answered: bool = False) -> Diagnosis:
    """A diagnosis from a clue. `tool_answered` means that the error came back as the tool's own result."""
    evidence = dict(clue.evidence)
    cause = clue.cause
    stage = _STAGES.get(evidence.pop("stage", None))
    # What a tool says about its own upstream is not a fault of the connection to it.
    if (
        phase == "call"
        and not stage
        and (tool_answered or (cause not in _CALL_CAUSES and not evidence.get("http_status")))
    ):
        cause = "tool_error"
    unknown = (
        "the sender reported no cause",
        _PROBE if phase in ("connect", "discover") else _WORDS["server_error"][1],
    )
    summary, fix = _WORDS.get(cause) or stage or unknown
    if cause == "unknown" and not stage and "rpc_code" in evidence:
        summary = "the request was answered with an error"
    if "http_status" in evidence and cause != "tool_error":
        summary += f" (HTTP {evidence['http_status']})"
    elif "rpc_code" in evidence:
        summary += f" (JSON-RPC {evidence['rpc_code']})"
    return Diagnosis(phase, cause, summary, fix, evidence)
