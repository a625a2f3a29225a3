"""Calls that the gateway answers before any hook sees them. What a model is told never quotes a server."""

from dataclasses import replace
from datetime import UTC, datetime

import mcp_types as types

from crux_local.gateway.findings import record_withheld
from crux_local.gateway.offer import Offer, with_server
from crux_local.gateway.upstream import Upstream
from crux_local.privacy.inert import one_line
from crux_local.privacy.names import unlisted_name
from crux_local.runs.diagnosis import Diagnosis
from crux_local.runtime.decisions import Decisions
from crux_local.runtime.failure import Failure
from crux_local.runtime.governor import refusal
from crux_local.runtime.policy import Policy
from crux_local.runtime.relay import RpcError
from crux_local.runtime.results import ToolResult
from crux_local.runtime.tools import Tool, ToolCall, call_step, failed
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
        problem = withheld[1].problem
        return replace(refusal(_why_withheld(problem)), diagnosis=problem)
    with call_step(run, call, identity, Privacy()) as step:
        return failed(step, _unknown(offer, call.name))


def _unknown(offer: Offer, name: str) -> Failure:
    summary, fix = "no tool of this name is available", "No server was called. `crux status` shows each one."
    last_server = offer.last_server_of.get(name)
    if last_server:
        suspects = [offer.upstreams[last_server]]
    else:
        # Only a prefix ties a name to a server whose tools are not known, unless it can be no other's.
        suspects = [each for each in offer.upstreams.values() if _has_prefix_of(each, name)]
        if not suspects and not any(each.tools for each in offer.upstreams.values()):
            suspects = list(offer.upstreams.values())
    absent = [each.id for each in suspects if each.state != "connected"]
    if absent:
        return Failure("tool_error", f"{summary} (not connected: {', '.join(absent)})", fix)
    if last_server:
        is_renamed = with_server(last_server, name) in offer.tools
        summary += (
            ": another server has one too, so each now starts with its server's name"
            if is_renamed
            else f": {last_server} no longer lists it"
        )
    failure = Failure("tool_error", summary, fix)
    failure.reply = RpcError(types.INVALID_PARAMS, f"Unknown tool {one_line(name[:128])}: {summary}.")
    return failure


def _has_prefix_of(upstream: Upstream, name: str) -> bool:
    prefix = upstream.server.source.selection.prefix
    return bool(prefix) and name.startswith(prefix)


def _why_withheld(problem: Diagnosis | None) -> str:
    if problem is None:
        return "No tool of this name is available."
    # The fix is left out: an agent with a shell would accept the change itself.
    return f"{problem.summary}. A person has to review it." if problem.cause == "drift" else _PROBLEMS[problem.cause]


def refuse_for_outage(run: Run, upstream: Upstream, tool: Tool, call: ToolCall) -> ToolResult:
    with tool.step(run, call) as step:
        return failed(step, outage(upstream), f"The tool was not called. {next_attempt(upstream)}")


def outage(upstream: Upstream) -> Failure:
    why = upstream.diagnosis
    if why is None:
        return Failure("timeout", f"{upstream.id} is still starting", "Try again, or raise startup_wait_secs.")
    return Failure(why.cause, f"{upstream.id} is not connected: {why.summary}", why.fix)


def next_attempt(upstream: Upstream) -> str:
    if upstream.next_retry_at:
        seconds = (upstream.next_retry_at - datetime.now(UTC)).total_seconds()
        return f"The gateway will try to connect again in {max(seconds, 1):.0f} s."
    return "The gateway is reconnecting now." if upstream.state == "pending" else "It has auto_reconnect turned off."
