"""Why a step failed and what to do about it, in words that are safe to keep."""

from typing import Literal

from msgspec import Struct

Phase = Literal["connect", "discover", "call", "policy", "approval", "cleanup"]
Cause = Literal[
    "missing_variable", "command_not_found", "cwd_not_found", "not_executable", "process_exited",
    "stdout_noise", "timeout", "connection_refused", "dns", "tls", "unauthorized", "forbidden", "not_found",
    "redirect", "legacy_sse", "not_mcp", "protocol_mismatch", "server_error", "message_too_large",
    "pagination_loop", "invalid_schema", "invalid_name", "name_collision", "tool_error", "drift", "unknown",
    "rule_unmatched", "not_portable", "schema_mismatch", "bad_request", "needs_tasks",
]  # fmt: skip
# Warnings that make a server `degraded`.
TOOL_PROBLEMS: frozenset[Cause] = frozenset({"invalid_schema", "invalid_name", "name_collision", "needs_tasks"})


class Diagnosis(Struct, frozen=True, omit_defaults=True):
    phase: Phase
    cause: Cause
    # A lower-case clause that reads on from "crm could not connect: ". Never raw error text.
    summary: str
    # One or more whole sentences.
    fix: str
    # Any of: exception, errno, http_status, rpc_code, exit_code, signal.
    evidence: dict[str, str | int] = {}
