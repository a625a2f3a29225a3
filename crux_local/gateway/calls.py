"""Takes a client's call through the gateway's own refusals and then the runtime's governor."""

import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import anyio
import mcp_types as types

from crux_local.gateway import deferral
from crux_local.gateway.hook_middleware import fitted
from crux_local.gateway.messages import ClientChannel, ClientRequest, ask_one
from crux_local.gateway.upstream import Runs, Upstream
from crux_local.gateway.upstream_group import UpstreamGroup, with_server
from crux_local.gateway.withholding import record_withheld
from crux_local.privacy.escaping import one_line, visible
from crux_local.privacy.names import safe_unlisted_name
from crux_local.project.settings import GatewaySettings
from crux_local.runs import vocabulary
from crux_local.runs.diagnosis import Diagnosis
from crux_local.runtime.approval import Approval, ApprovalInvalid, ApprovalRequest, ApprovalRequired
from crux_local.runtime.approval_issuer import ApprovalIssuer
from crux_local.runtime.failure import Failure
from crux_local.runtime.governor import DecisionRecorder, Governor, blocked_result
from crux_local.runtime.ledger import MemoryLedger
from crux_local.runtime.policy import Policy, approval_policies
from crux_local.runtime.protocol import ClientIdentity, Json, RpcError
from crux_local.runtime.results import ToolResult
from crux_local.runtime.tools import Tool, ToolCall, new_call_id, record_failure, start_call_step
from crux_local.runtime.tracing import StepPrivacy, TracedRun, as_json

# Asks the person at the client whether a call may go ahead, in either protocol era.

CANNOT_ASK = (
    "It needs a person's approval, and this client cannot ask for one: it does not support MCP elicitation. "
    "Use a client that does, or take the tool out of require_approval."
)
_KEY = "approval"
# With no fields, the form is a plain yes or no.
_FORM = {"type": "object", "properties": {}}
_NOT_APPROVED = {
    "decline": "A person denied it.",
    "cancel": "The question was dismissed without an answer.",
}


def can_ask(client: ClientIdentity) -> bool:
    modes = client.capabilities.get("elicitation")
    # Naming no mode means forms.
    return isinstance(modes, dict) and ("form" in modes or "url" not in modes)


async def ask(channel: ClientChannel, request: ApprovalRequest, *, seconds: float) -> Approval:
    form = {"mode": "form", "message": _question(request), "requestedSchema": _FORM}
    with anyio.move_on_after(seconds):
        try:
            action = (await ask_one(channel, "elicitation/create", form, key=_KEY)).get("action")
        except RpcError:
            action = None
        if action == "accept":
            return request.approve()
        return request.deny(_NOT_APPROVED.get(str(action), "The client gave no answer."))
    return request.deny(f"Nobody answered within {seconds:g} s.")


def _question(request: ApprovalRequest) -> str:
    arguments = visible(json.dumps(request.arguments, indent=2, ensure_ascii=False))
    tool, server = one_line(request.tool), one_line(request.server)
    return f"Allow {tool}, of the server {server}, to run with these arguments?\n\n{arguments}"


# Calls that the gateway answers before any hook sees them. What a model is told never quotes a server.

PLAN_MODE = "The gateway is in plan mode, so no server's tools can be used."
_PLAN = Policy("plan mode", "*", "block", PLAN_MODE)
_PROBLEMS = {
    "name_collision": "More than one tool has this name.",
    "invalid_name": "Model APIs refuse this tool's name.",
    "invalid_schema": "This tool's definition is invalid.",
}


def refuse(run: TracedRun, offer: UpstreamGroup, call: ToolCall) -> ToolResult:
    """For a name that is not offered."""
    identity = {"crux.tool.name": safe_unlisted_name(call.name)}
    if offer.plan:
        owner = next((each.tools[call.name] for each in offer.upstreams.values() if call.name in each.tools), None)
        DecisionRecorder(run, owner.identity if owner else identity, StepPrivacy()).policy(_PLAN)
        return blocked_result(PLAN_MODE)
    if withheld := offer.withheld(call.name):
        record_withheld(run, *withheld)
        problem = withheld[1].problem
        return replace(blocked_result(_why_withheld(problem)), diagnosis=problem)
    with start_call_step(run, call, identity, StepPrivacy()) as step:
        return record_failure(step, _unknown(offer, call.name))


def _unknown(offer: UpstreamGroup, name: str) -> Failure:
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


def refuse_for_outage(run: TracedRun, upstream: Upstream, tool: Tool, call: ToolCall) -> ToolResult:
    with tool.step(run, call) as step:
        return record_failure(step, outage(upstream), f"The tool was not called. {next_attempt(upstream)}")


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


Ask = Callable[[ApprovalRequest], Awaitable[Approval]]


@dataclass(frozen=True)
class Caller:
    request: ClientRequest
    # None if no person can be asked. A call that needs approval is then refused, with `cannot_ask` as the reason.
    ask: Ask | None
    cannot_ask: str = CANNOT_ASK

    @property
    def used_bridge(self) -> bool:
        """Whether the call came inside `invoke_tool`, so that the client has not seen which tool it is for."""
        return self.request.params.get("name") == deferral.INVOKE


class Calls:
    def __init__(self, offer: UpstreamGroup, runs: Runs, settings: GatewaySettings):
        self._offer, self._runs = offer, runs
        self._is_strict = settings.strict_schemas
        self._policies = approval_policies(upstream.server.source for upstream in offer.upstreams.values())
        # Another process's hooks may differ, so an approval from there is no good here.
        self._approvals = ApprovalIssuer(MemoryLedger(), settings.approval_timeout_secs)

    async def use_bridge(self, name: str, arguments: Json) -> ToolResult:
        """Answer a search or a schema request; or say what is wrong with the arguments of any bridge tool."""
        call = ToolCall(name, arguments, new_call_id())
        with (
            self._runs.use(is_call=True) as run,
            start_call_step(run, call, {"crux.tool.name": name}, StepPrivacy()) as step,
        ):
            try:
                given = deferral.checked(name, arguments)
                await self._offer.settle(lambda: self._offer.plan)
                if name == deferral.DISCOVER:
                    found = deferral.search(self._offer.deferred or self._offer.tools, **given)
                else:
                    found = deferral.describe(self._offer.tools, **given)
            except Failure as failure:
                return record_failure(step, failure)
            step.payload(vocabulary.RESULT, vocabulary.RESULT_SHAPE, found)
            return ToolResult.of(as_json(found))

    async def call(self, name: str, arguments: Json, caller: Caller) -> ToolResult:
        call = ToolCall(name, arguments, new_call_id(), session_id=self._runs.id)
        with self._runs.use(is_call=True) as run:
            try:
                return await self._attempt(run, call, caller, answer=None)
            except ApprovalRequired as required:
                request = required.request
            assert caller.ask is not None  # Otherwise the policy would have blocked the call.
            answer = await caller.ask(request)
            return await self._attempt(run, replace(call, arguments=request.arguments), caller, answer)

    async def _attempt(self, run: TracedRun, call: ToolCall, caller: Caller, answer: Approval | None) -> ToolResult:
        tool = await self._find(call.name, answer)
        if tool is None or not self._offer.upstreams[tool.server].needs_turns:
            return await self._govern(run, tool, call, caller, answer)
        async with self._offer.upstreams[tool.server].turn(caller.request):
            # The server may have been started again, with this client's roots.
            return await self._govern(run, await self._offer.find(call.name), call, caller, answer)

    async def _find(self, name: str, answer: Approval | None) -> Tool | None:
        # A person takes a while, and a server need not announce a change.
        if answer and answer.approved and (tool := self._offer.tools.get(name)):
            self._offer.upstreams[tool.server].doubt()
        return await self._offer.find(name)

    async def _govern(
        self,
        run: TracedRun,
        tool: Tool | None,
        call: ToolCall,
        caller: Caller,
        answer: Approval | None,
        *,
        may_repeat: bool = True,
    ) -> ToolResult:
        if answer and not answer.approved:
            await self._governor(caller, answer).call_all(run, {call.name: tool} if tool else {}, [(call, answer)])
            return ToolResult.of(f"This call was not approved, and was not made. {answer.reason}", "denied")
        if tool is None:
            result = refuse(run, self._offer, call)
            return await self._void(run, call, answer, result) if answer else result
        upstream = self._offer.upstreams[tool.server]
        if upstream.state != "connected":
            return refuse_for_outage(run, upstream, tool, call)
        if caller.used_bridge and not deferral.can_be_deferred(tool):
            with tool.step(run, call) as step:
                return record_failure(step, deferral.not_deferred(call.name))
        governor = self._governor(caller, answer)
        sent_back: Json | None = None
        met_forgotten_session = False

        async def send(tool: Tool, arguments: Json, trace: Json) -> Json:
            nonlocal sent_back, met_forgotten_session
            try:
                sent_back = await upstream.relay.call_tool(caller.request, tool, arguments, trace)
            except Failure as failure:
                met_forgotten_session = failure.did_not_run and tool.connection.session.is_forgotten
                raise
            return sent_back

        try:
            with upstream.in_use():
                (result,) = await governor.call_all(run, {call.name: tool}, [(call, answer)], send=send)
        except ApprovalInvalid as invalid:
            return _invalid(invalid.why)
        if result.diagnosis and result.diagnosis.cause != "tool_error":
            upstream.check_soon()  # the server may be down, or the tool may have changed
        # The call did not run, so it goes through the rules again in the next session. An approval is spent by now.
        if met_forgotten_session and may_repeat and answer is None:
            return await self._govern(run, await self._offer.find(call.name), call, caller, None, may_repeat=False)
        if result.raw is sent_back:
            return result
        # A hook is not to blame for a mismatch that was already in the server's result.
        was_mismatched = sent_back and tool.output_check.result_flaw(sent_back.get("structuredContent"))
        return result if was_mismatched and "structuredContent" in result.raw else fitted(tool, result)

    def _governor(self, caller: Caller, answer: Approval | None) -> Governor:
        hooks, policies = self._offer.hooks.middleware, self._policies
        if answer:  # The hooks have seen the call already, and the person has approved what they made of it.
            hooks = [replace(hook, before=None) for hook in hooks]
        elif caller.ask is None:
            policies = [replace(policy, action="block", reason=caller.cannot_ask) for policy in policies]
        return Governor((*hooks, *policies), self._approvals, strict=self._is_strict)

    async def _void(self, run: TracedRun, call: ToolCall, answer: Approval, refused: ToolResult) -> ToolResult:
        """The tool was withdrawn while the person was deciding."""
        await self._approvals.spend(answer.request)
        invalid = ApprovalInvalid(answer.request, ["availability"])
        identity = {"crux.serverId": answer.request.server, "crux.tool.name": safe_unlisted_name(call.name)}
        DecisionRecorder(run, identity, StepPrivacy()).invalid(invalid)
        return _invalid(f"the tool was withdrawn. {refused.text.rstrip('.')}")


def _invalid(why: str) -> ToolResult:
    return ToolResult.of(f"The approval is invalid, so the tool was not called: {why}.", "denied")
