"""Takes a client's tool call through the gateway's own refusals, the runtime's governor, and a person's approval."""

import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

import anyio

from crux_local.gateway import deferral
from crux_local.gateway.hook_runner import fit_to_output_schema
from crux_local.gateway.messages import ClientChannel, ClientRequest, ask_one
from crux_local.gateway.upstream import RunProvider, Upstream
from crux_local.gateway.upstream_group import UpstreamGroup, qualify_name
from crux_local.gateway.withholding import record_withheld
from crux_local.privacy.escaping import one_line, visible
from crux_local.privacy.names import safe_unlisted_name
from crux_local.runs import advice, vocabulary
from crux_local.runs.diagnosis import Diagnosis
from crux_local.runtime.approval import (
    Approval,
    ApprovalInvalid,
    ApprovalIssuer,
    ApprovalRequest,
    ApprovalRequired,
    MemoryLedger,
)
from crux_local.runtime.failure import Failure
from crux_local.runtime.governor import DecisionRecorder, Governor, blocked_result
from crux_local.runtime.policy import Policy, approval_policies
from crux_local.runtime.protocol import INVALID_PARAMS, ClientIdentity, Json, RpcError
from crux_local.runtime.results import ToolResult
from crux_local.runtime.tools import Tool, ToolCall, new_call_id, record_failure, start_call_step
from crux_local.runtime.tracing import StepPrivacy, TracedRun, as_json

AskForApproval = Callable[[ApprovalRequest], Awaitable[Approval]]

PLAN_MODE = "The gateway is in plan mode, so no server's tools can be used."
_CLIENT_CANNOT_ASK = (
    "It needs a person's approval, and this client cannot ask for one: it does not support MCP elicitation. "
    "Use a client that does, or take the tool out of require_approval."
)
_WITHHELD_REASONS = {
    "name_collision": "More than one tool has this name.",
    "invalid_name": "Model APIs refuse this tool's name.",
    "invalid_schema": "This tool's definition is invalid.",
}
_DENIAL_REASONS = {
    "decline": "A person denied it.",
    "cancel": "The question was dismissed without an answer.",
}


@dataclass(frozen=True)
class CallOrigin:
    """The request that a call came in, and the way to ask the person behind it."""

    request: ClientRequest
    # This is None if no person can be asked. A call that needs approval is then refused, with `cannot_ask`.
    ask: AskForApproval | None
    cannot_ask: str = _CLIENT_CANNOT_ASK

    @property
    def used_invoke_tool(self) -> bool:
        """Whether the call came inside `invoke_tool`, so that the client has not seen which tool it is for."""
        return self.request.params.get("name") == deferral.INVOKE


class CallHandler:
    """Handles the tool calls of one client."""

    def __init__(self, group: UpstreamGroup, runs: RunProvider):
        self._group = group
        self._runs = runs
        self._settings = group.config.settings
        self._policies = approval_policies(upstream.server.source for upstream in group.upstreams.values())
        # The ledger is in memory, because another process may have other hooks and its approvals must not count here.
        self._approvals = ApprovalIssuer(MemoryLedger(), self._settings.approval_timeout_secs)

    async def call(self, name: str, arguments: Json, origin: CallOrigin) -> ToolResult:
        call = ToolCall(name, arguments, new_call_id(), session_id=self._runs.id)
        with self._runs.use(is_call=True) as run:
            try:
                return await self._attempt(run, call, origin, approval=None)
            except ApprovalRequired as required:
                request = required.request
            assert origin.ask is not None  # Otherwise the policy would have blocked the call.
            approval = await origin.ask(request)
            return await self._attempt(run, replace(call, arguments=request.arguments), origin, approval)

    async def call_deferral_tool(self, name: str, arguments: Json) -> ToolResult:
        """Answers `discover_tools` or `get_tool_schema`. An `invoke_tool` comes here only if its arguments are bad."""
        group = self._group
        call = ToolCall(name, arguments, new_call_id())
        with (
            self._runs.use(is_call=True) as run,
            start_call_step(run, call, {"crux.tool.name": name}, StepPrivacy()) as step,
        ):
            try:
                given = deferral.check_arguments(name, arguments)
                await group.wait_for_listings(or_until=lambda: group.config.plan)
                if name == deferral.DISCOVER:
                    found = deferral.search_tools(group.deferred or group.tools, **given)
                else:
                    found = deferral.describe_tool(group.tools, **given)
            except Failure as failure:
                return record_failure(step, failure)
            step.payload(vocabulary.RESULT, vocabulary.RESULT_SHAPE, found)
            return ToolResult.of(as_json(found))

    async def _attempt(
        self, run: TracedRun, call: ToolCall, origin: CallOrigin, approval: Approval | None
    ) -> ToolResult:
        group = self._group
        if approval and approval.approved and call.name in group.tools:
            # A person takes a while to answer, and a server need not announce that the tool has changed meanwhile.
            group.upstreams[group.tools[call.name].server].request_listing()
        tool = await group.find_tool(call.name)
        if tool is None or not group.upstreams[tool.server].needs_turns:
            return await self._govern(run, tool, call, origin, approval=approval)
        async with group.upstreams[tool.server].take_turn(origin.request):
            # The server may have been started again, with this client's roots.
            return await self._govern(run, await group.find_tool(call.name), call, origin, approval=approval)

    async def _govern(
        self,
        run: TracedRun,
        tool: Tool | None,
        call: ToolCall,
        origin: CallOrigin,
        *,
        approval: Approval | None,
        may_repeat: bool = True,
    ) -> ToolResult:
        governor = self._build_governor(origin, approval)
        if approval and not approval.approved:
            await governor.call_all(run, {call.name: tool} if tool else {}, [(call, approval)])
            return ToolResult.of(f"This call was not approved, and was not made. {approval.reason}", "denied")
        if tool is None:
            refusal = _refuse_unavailable(run, self._group, call)
            return await self._invalidate_approval(run, call, approval, refusal) if approval else refusal
        upstream = self._group.upstreams[tool.server]
        if upstream.state != "connected":
            with tool.step(run, call) as step:
                for_model = f"The tool was not called. {upstream.describe_next_attempt()}"
                return record_failure(step, upstream.outage(), for_model)
        if origin.used_invoke_tool and not deferral.can_be_deferred(tool):
            with tool.step(run, call) as step:
                return record_failure(step, deferral.not_deferred(call.name))

        server_result: Json | None = None
        met_forgotten_session = False

        async def send(tool: Tool, arguments: Json, trace: Json) -> Json:
            nonlocal server_result, met_forgotten_session
            try:
                server_result = await upstream.relay.call_tool(origin.request, tool, arguments, trace)
            except Failure as failure:
                met_forgotten_session = failure.did_not_run and tool.connection.session.is_forgotten
                raise
            return server_result

        try:
            with upstream.in_use():
                (result,) = await governor.call_all(run, {call.name: tool}, [(call, approval)], send=send)
        except ApprovalInvalid as invalid:
            return _invalid_approval_result(invalid.why)
        if result.diagnosis and result.diagnosis.cause != "tool_error":
            upstream.check_soon()  # The server may be down, or the tool may have changed.
        # The call did not run, so it goes through the rules again in the next session. An approval is spent by now.
        if met_forgotten_session and may_repeat and approval is None:
            tool = await self._group.find_tool(call.name)
            return await self._govern(run, tool, call, origin, approval=None, may_repeat=False)
        if result.raw is server_result:
            return result
        # A hook is not to blame for a mismatch that was already in the server's result.
        was_mismatched = server_result and tool.output_checker.check_result(server_result.get("structuredContent"))
        if was_mismatched and "structuredContent" in result.raw:
            return result
        return fit_to_output_schema(tool, result)

    def _build_governor(self, origin: CallOrigin, approval: Approval | None) -> Governor:
        hooks = self._group.hooks.middleware
        policies = self._policies
        if approval:  # The hooks have seen the call already, and the person has approved what they made of it.
            hooks = [replace(hook, before=None) for hook in hooks]
        elif origin.ask is None:
            policies = [replace(policy, action="block", reason=origin.cannot_ask) for policy in policies]
        return Governor((*hooks, *policies), self._approvals, strict=self._settings.strict_schemas)

    async def _invalidate_approval(
        self, run: TracedRun, call: ToolCall, approval: Approval, refusal: ToolResult
    ) -> ToolResult:
        """Records that the tool was withdrawn while the person was deciding."""
        await self._approvals.spend(approval.request)
        identity = {"crux.serverId": approval.request.server, "crux.tool.name": safe_unlisted_name(call.name)}
        DecisionRecorder(run, identity, StepPrivacy()).invalid_approval(
            ApprovalInvalid(approval.request, ["availability"])
        )
        return _invalid_approval_result(f"the tool was withdrawn. {refusal.text.rstrip('.')}")


# Refusals. They come before any hook, and what they tell the model never quotes a server.


def _refuse_unavailable(run: TracedRun, group: UpstreamGroup, call: ToolCall) -> ToolResult:
    """Refuses a call to a name that the client is not offered."""
    identity = {"crux.tool.name": safe_unlisted_name(call.name)}
    if group.config.plan:
        tool = next((each.tools[call.name] for each in group.upstreams.values() if call.name in each.tools), None)
        decisions = DecisionRecorder(run, tool.identity if tool else identity, StepPrivacy())
        decisions.policy(Policy("plan mode", "*", "block", PLAN_MODE))
        return blocked_result(PLAN_MODE)
    withheld = group.find_withheld(call.name)
    if withheld:
        discovery, listed = withheld
        record_withheld(run, discovery, listed)
        return replace(blocked_result(_describe_withholding(listed.problem)), diagnosis=listed.problem)
    with start_call_step(run, call, identity, StepPrivacy()) as step:
        return record_failure(step, _diagnose_unknown_tool(group, call.name))


def _describe_withholding(problem: Diagnosis | None) -> str:
    if problem is None:
        return "No tool of this name is available."
    if problem.cause == "drift":
        # The fix is left out, because an agent with a shell would accept the change itself.
        return f"{problem.summary}. A person has to review it."
    return _WITHHELD_REASONS[problem.cause]


def _diagnose_unknown_tool(group: UpstreamGroup, name: str) -> Failure:
    summary = advice.UNKNOWN_TOOL.summary
    disconnected = [each.id for each in _find_possible_owners(group, name) if each.state != "connected"]
    if disconnected:
        fix = "No server was called. `crux status` says why a server is not connected."
        return Failure("unknown_tool", f"{summary} (not connected: {', '.join(disconnected)})", fix)
    last_server = group.last_server_of.get(name)
    if last_server and qualify_name(last_server, name) in group.tools:
        summary += ": another server has one too, so each now starts with its server's name"
    elif last_server:
        summary += f": {last_server} no longer lists it"
    failure = Failure.from_advice(advice.UNKNOWN_TOOL.with_summary(summary))
    failure.reply = RpcError(INVALID_PARAMS, f"Unknown tool {one_line(name[:128])}: {summary}.")
    return failure


def _find_possible_owners(group: UpstreamGroup, name: str) -> list[Upstream]:
    """Returns the servers that a tool may belong to, although none of them offers it now."""
    if name in group.last_server_of:
        return [group.upstreams[group.last_server_of[name]]]
    upstreams = list(group.upstreams.values())
    by_prefix = [each for each in upstreams if each.prefix and name.startswith(each.prefix)]
    if by_prefix or any(each.tools for each in upstreams):
        return by_prefix
    return upstreams


def _invalid_approval_result(reason: str) -> ToolResult:
    return ToolResult.of(f"The approval is invalid, so the tool was not called: {reason}.", "denied")


# Approval through the client's elicitation


def can_elicit(client: ClientIdentity) -> bool:
    modes = client.capabilities.get("elicitation")
    # A client that names no mode supports forms.
    return isinstance(modes, dict) and ("form" in modes or "url" not in modes)


async def elicit_approval(channel: ClientChannel, request: ApprovalRequest, *, seconds: float) -> Approval:
    """Asks the person at the client whether a call may go ahead."""
    arguments = visible(json.dumps(request.arguments, indent=2, ensure_ascii=False))
    subject = f"{one_line(request.tool)}, of the server {one_line(request.server)}"
    form = {
        "mode": "form",
        "message": f"Allow {subject}, to run with these arguments?\n\n{arguments}",
        # A form with no fields is a plain yes or no.
        "requestedSchema": {"type": "object", "properties": {}},
    }
    with anyio.move_on_after(seconds):
        try:
            answer = await ask_one(channel, "elicitation/create", form, key="approval")
        except RpcError:
            answer = {}
        if answer.get("action") == "accept":
            return request.approve()
        return request.deny(_DENIAL_REASONS.get(str(answer.get("action")), "The client gave no answer."))
    return request.deny(f"Nobody answered within {seconds:g} s.")
