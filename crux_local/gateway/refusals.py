"""Calls that the gateway answers before any hook sees them. What a model is told never quotes a server."""

from datetime import UTC, datetime

from crux_local.gateway.findings import record_withheld
from crux_local.gateway.offer import Offer
from crux_local.gateway.upstream import Upstream
from crux_local.runs.diagnosis import Diagnosis
from crux_local.runtime.decisions import Decisions
from crux_local.runtime.failure import Failure
from crux_local.runtime.governor import refusal
from crux_local.runtime.policy import Policy
from crux_local.runtime.results import ToolResult
from crux_local.runtime.tools import Tool, ToolCall, call_step, failed, unlisted_name
from crux_local.runtime.tracing import Privacy, Run

PLAN_MODE = "The gateway is in plan mode, so no server's tools can be used."
_PLAN = Policy("plan mode", "*", "block", PLAN_MODE)
_PROBLEMS = {
    "name_collision": "More than one tool has this name.",
    "invalid_name": "Model APIs refuse this tool's name.",
    "invalid_schema": "This tool's definition is invalid.",
}


def refuse(run: Run, offer: Offer, call: ToolCall) -> ToolResult:
    """For a name that is not offered."""
    identity = {"crux.tool.name": unlisted_name(call.name)}
    if offer.plan:
        owner = next((each.tools[call.name] for each in offer.upstreams.values() if call.name in each.tools), None)
        Decisions(run, owner.identity if owner else identity, Privacy()).policy(_PLAN)
        return refusal(PLAN_MODE)
    if withheld := offer.withheld(call.name):
        record_withheld(run, *withheld)
        return refusal(_why_withheld(withheld[1].problem))
    absent = [
        each.id
        for each in offer.upstreams.values()
        if each.state != "connected" and call.name.startswith(each.server.source.selection.prefix)
    ]
    summary = "no tool of this name is available" + (f" (not connected: {', '.join(absent)})" if absent else "")
    with call_step(run, call, identity, Privacy()) as step:
        return failed(step, Failure("tool_error", summary, "No server was called. `crux status` shows each one."))


def _why_withheld(problem: Diagnosis | None) -> str:
    if problem is None:
        return "No tool of this name is available."
    # The fix is left out: an agent with a shell would accept the change itself.
    return f"{problem.summary}. A person has to review it." if problem.cause == "drift" else _PROBLEMS[problem.cause]


def refuse_for_outage(run: Run, upstream: Upstream, tool: Tool, call: ToolCall) -> ToolResult:
    why = upstream.diagnosis
    assert why is not None  # it has tools, so it has been connected and has since failed
    retry = "The gateway is reconnecting now."
    if upstream.next_retry_at:
        seconds = (upstream.next_retry_at - datetime.now(UTC)).total_seconds()
        retry = f"The gateway will try to connect again in {max(seconds, 1):.0f} s."
    with tool.step(run, call) as step:
        failure = Failure(why.cause, f"{upstream.id} is not connected: {why.summary}", why.fix)
        return failed(step, failure, f"The tool was not called. {retry}")
