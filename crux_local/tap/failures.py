"""What went wrong, as far as someone who only listens to a connection can tell."""

from typing import Any

from crux_local.privacy.escaping import one_line
from crux_local.runs.causes import CORRECT_THE_CALL
from crux_local.runtime.client.launch import exit_failure
from crux_local.runtime.failure import Failure
from crux_local.tap.messages import LONGEST_READ

METHOD_NOT_FOUND = -32601
UNSUPPORTED_PROTOCOL_VERSION = -32022
_INVALID_PARAMS = -32602


def answered_with_error(method: str, error: Any) -> Failure:
    error = error if isinstance(error, dict) else {}
    code, message, data = error.get("code"), str(error.get("message", "")), error.get("data")
    if type(code) is not int or abs(code) >= 2**31:
        fix = "Look at the server's logs. JSON-RPC requires an error to have a whole number as its code."
        return Failure("server_error", f"the server answered {method} with an error", fix, detail=message)

    supported = data.get("supported") if isinstance(data, dict) else None
    if code == UNSUPPORTED_PROTOCOL_VERSION or (method == "initialize" and isinstance(supported, list)):
        versions = [one_line(str(each))[:16] for each in supported[:8]] if isinstance(supported, list) else []
        summary = "the server does not speak the client's version of the protocol"
        summary += f", only {', '.join(versions)}" if versions else ""
        return Failure("protocol_mismatch", summary, "Update whichever side is older.", detail=message, rpc_code=code)
    if code == METHOD_NOT_FOUND and method == "initialize":
        fix = "Check that the command or URL is an MCP server, not another JSON-RPC service."
        return Failure("not_mcp", "the server does not know the MCP handshake", fix, rpc_code=code)

    fix = "Look at the server's logs, or capture errors to keep its message."
    if code == _INVALID_PARAMS and method == "tools/call":
        fix = "Compare the arguments with the tool's schema. The tool may have changed since the client listed it."
    summary = f"the server answered {method} with JSON-RPC error {code}"
    return Failure("server_error", summary, fix, detail=message, rpc_code=code)


def tool_reported_error(result: dict[str, Any]) -> Failure:
    content = result.get("content")
    parts = [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []
    text = "\n".join(part["text"] for part in parts if isinstance(part.get("text"), str))
    return Failure("tool_error", "the tool reported an error", CORRECT_THE_CALL, detail=text)


def cancelled(reason: Any, seconds: float) -> Failure:
    reason = reason if isinstance(reason, str) else ""
    if "timeout" in reason.lower() or "timed out" in reason.lower():
        fix = "If the server is only slow, raise the timeout in the client. The request may or may not have run."
        return Failure("timeout", f"the client stopped waiting after {seconds:.1f} s", fix, detail=reason)
    fix = "A person or the client gave up on it. It may or may not have run."
    return Failure("unknown", f"it was cancelled after {seconds:.1f} s", fix, detail=reason)


def left_unanswered(method: str, seconds: float) -> Failure:
    summary = f"the client closed the connection after waiting {seconds:.1f} s for the answer to {method}"
    fix = (
        "If the server is only slow, as on a first download, raise the timeout in the client. "
        "Otherwise check that it speaks MCP on this transport and is not waiting for input."
    )
    return Failure("timeout", summary, fix)


def not_started(why: Failure) -> Failure:
    """The usual advice is to correct `command`, which in a tapped entry would take out the tap's own program."""
    if "in command" in why.fix:
        why.fix += " With a tap, the server's command is the item that follows `--` in args."
    return why


def exited(status: int) -> Failure:
    failure = exit_failure(status)
    if status != 0:
        # The usual advice is `crux discover`, but a tap does not know which config has its server.
        failure.fix = (
            "Its stderr usually says why: the client has it as the server's log, and capturing errors keeps it."
        )
    return failure


def connection_lost(why: Failure) -> Failure:
    return Failure(why.cause, f"the connection was lost: {why.summary}", why.fix, detail=why.detail, **why.evidence)


def too_large_to_read() -> Failure:
    summary = f"a message was over {LONGEST_READ // 2**20} MiB, or too intricate, for the tap to read"
    return Failure("message_too_large", summary, "It was passed on whole. Only its record is incomplete.")


def fell_behind() -> Failure:
    summary = "the recording fell behind, and some messages were not recorded"
    return Failure("unknown", summary, "They were passed on whole. A locked database or a flood of output does this.")
