"""A diagnosis: why a step failed and what to do about it, in words that are safe to keep."""

from typing import Literal

from msgspec import Struct

Phase = Literal["connect", "discover", "call", "policy", "approval", "cleanup"]
Cause = Literal[
    # Starting a process.
    "missing_variable",
    "command_not_found",
    "cwd_not_found",
    "not_executable",
    "process_exited",
    # Reaching a URL.
    "dns",
    "connection_refused",
    "tls",
    "unauthorized",
    "forbidden",
    "not_found",
    "bad_request",
    "redirect",
    "legacy_sse",
    # Talking MCP.
    "timeout",
    "not_mcp",
    "protocol_mismatch",
    "server_error",
    "message_too_large",
    "pagination_loop",
    "tool_error",
    "unknown_tool",
    "unknown",
    # Warnings.
    "stdout_noise",
    "rule_unmatched",
    "not_portable",
    "schema_mismatch",
    "invalid_schema",
    "needs_tasks",
    "invalid_name",
    "name_collision",
    "drift",
]
# A warning with one of these causes withholds a tool, and so makes its server `degraded`.
TOOL_PROBLEMS: frozenset[Cause] = frozenset({"invalid_schema", "invalid_name", "name_collision", "needs_tasks"})
# What follows the server's name when a step of one of these phases fails. The summary comes next, after a colon.
COULD_NOT: dict[Phase, str] = {
    "connect": "could not connect",
    "discover": "could not list its tools",
    "cleanup": "did not close cleanly",
}


class Diagnosis(Struct, frozen=True, omit_defaults=True):
    phase: Phase
    cause: Cause
    # A lower-case clause that reads on from "crm could not connect: ". It never holds raw error text.
    summary: str
    # One or more whole sentences.
    fix: str
    # Any of: exception, errno, http_status, rpc_code, exit_code, signal.
    evidence: dict[str, str | int] = {}
