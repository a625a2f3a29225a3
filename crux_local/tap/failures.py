"""The failures that a tap can see, as a bystander to the connection. The advice is that of `runs.advice`."""

from typing import Any

from crux_local.runs import advice
from crux_local.runtime.client.launch import exit_failure
from crux_local.runtime.failure import Failure
from crux_local.runtime.protocol import as_object
from crux_local.tap.messages import LONGEST_READ


def answered_with_error(method: str, error: Any) -> Failure:
    error = as_object(error)
    code = error.get("code")
    message = str(error.get("message", ""))
    if type(code) is not int or abs(code) >= 2**31:
        fix = f"{advice.READ_THE_LOG} JSON-RPC requires an error to have a whole number as its code."
        return Failure("server_error", f"the server answered {method} with an error", fix, detail=message)
    return Failure.from_advice(advice.for_rpc_error(method, code, error.get("data")), detail=message, rpc_code=code)


def tool_reported_error(result: dict[str, Any]) -> Failure:
    content = result.get("content")
    parts = [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []
    text = "\n".join(part["text"] for part in parts if isinstance(part.get("text"), str))
    return Failure.from_advice(advice.TOOL_ERROR, detail=text)


def cancelled(reason: Any, seconds: float) -> Failure:
    reason = reason if isinstance(reason, str) else ""
    # MCP's cancellation has only a reason in words, and the official SDKs give their timeout's message there.
    if "timeout" in reason.lower() or "timed out" in reason.lower():
        timed_out = advice.timed_out(f"the client stopped waiting after {seconds:.1f} s")
        return Failure("timeout", timed_out.summary, f"{timed_out.fix} {advice.MAY_HAVE_RUN}", detail=reason)
    return Failure.from_advice(advice.CANCELLED.with_summary(f"it was cancelled after {seconds:.1f} s"), detail=reason)


def left_unanswered(method: str, seconds: float) -> Failure:
    summary = f"the client closed the connection after waiting {seconds:.1f} s for the answer to {method}"
    return Failure.from_advice(advice.timed_out(summary))


def not_started(failure: Failure) -> Failure:
    """The usual advice is to correct `command`, which in a tapped entry would take out the tap's own program."""
    if failure.cause in ("command_not_found", "not_executable"):
        failure.fix += " With a tap, the server's command is the item that follows `--` in args."
    return failure


def exited(status: int) -> Failure:
    # The usual advice is `crux discover`, but a tap does not know which config has its server.
    return exit_failure(status, stderr_shown_by="the client has it as the server's log")


def too_large_to_read() -> Failure:
    summary = f"a message was over {LONGEST_READ // 2**20} MiB, or too intricate, for the tap to read"
    return Failure("message_too_large", summary, "It was passed on whole. Only its record is incomplete.")


def fell_behind() -> Failure:
    summary = "the recording fell behind, and some messages were not recorded"
    return Failure("unknown", summary, "They were passed on whole. A locked database or a flood of output does this.")
