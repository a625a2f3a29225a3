"""Takes a client's call through the gateway's own refusals and then the runtime's governor."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from crux_local.gateway import bridge
from crux_local.gateway.approvals import CANNOT_ASK
from crux_local.gateway.hook_rules import fitted
from crux_local.gateway.messages import Request
from crux_local.gateway.offer import Offer
from crux_local.gateway.refusals import refuse, refuse_for_outage
from crux_local.gateway.upstream import Runs
from crux_local.privacy.names import unlisted_name
from crux_local.project.config.native import GatewaySettings
from crux_local.runs import vocabulary
from crux_local.runtime.approval import Approval, ApprovalInvalid, ApprovalRequest, ApprovalRequired
from crux_local.runtime.binding import Approvals
from crux_local.runtime.decisions import Decisions
from crux_local.runtime.failure import Failure
from crux_local.runtime.governor import Governor
from crux_local.runtime.ledger import MemoryLedger
from crux_local.runtime.policy import approval_policies
from crux_local.runtime.relay import Json
from crux_local.runtime.results import ToolResult
from crux_local.runtime.tools import Tool, ToolCall, call_step, failed, new_call_id
from crux_local.runtime.tracing import Privacy, Run, as_json

Ask = Callable[[ApprovalRequest], Awaitable[Approval]]


@dataclass(frozen=True)
class Caller:
    request: Request
    # None if no person can be asked. A call that needs approval is then refused, with `cannot_ask` as the reason.
    ask: Ask | None
    cannot_ask: str = CANNOT_ASK

    @property
    def used_bridge(self) -> bool:
        """Whether the call came inside `invoke_tool`, so that the client has not seen which tool it is for."""
        return self.request.params.get("name") == bridge.INVOKE


class Calls:
    def __init__(self, offer: Offer, runs: Runs, settings: GatewaySettings):
        self._offer, self._runs = offer, runs
        self._is_strict = settings.strict_schemas
        self._policies = approval_policies(upstream.server.source for upstream in offer.upstreams.values())
        # Another process's hooks may differ, so an approval from there is no good here.
        self._approvals = Approvals(MemoryLedger(), settings.approval_timeout_secs)

    async def use_bridge(self, name: str, arguments: Json) -> ToolResult:
        """Answer a search or a schema request; or say what is wrong with the arguments of any bridge tool."""
        call = ToolCall(name, arguments, new_call_id())
        with self._runs.use(is_call=True) as run, call_step(run, call, {"crux.tool.name": name}, Privacy()) as step:
            try:
                given = bridge.checked(name, arguments)
                await self._offer.settle(lambda: self._offer.plan)
                if name == bridge.DISCOVER:
                    found = bridge.search(self._offer.deferred or self._offer.tools, **given)
                else:
                    found = bridge.describe(self._offer.tools, **given)
            except Failure as failure:
                return failed(step, failure)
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

    async def _attempt(self, run: Run, call: ToolCall, caller: Caller, answer: Approval | None) -> ToolResult:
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
        run: Run,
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
        if caller.used_bridge and not bridge.can_be_deferred(tool):
            with tool.step(run, call) as step:
                return failed(step, bridge.not_deferred(call.name))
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

    async def _void(self, run: Run, call: ToolCall, answer: Approval, refused: ToolResult) -> ToolResult:
        """The tool was withdrawn while the person was deciding."""
        await self._approvals.spend(answer.request)
        invalid = ApprovalInvalid(answer.request, ["availability"])
        identity = {"crux.serverId": answer.request.server, "crux.tool.name": unlisted_name(call.name)}
        Decisions(run, identity, Privacy()).invalid(invalid)
        return _invalid(f"the tool was withdrawn. {refused.text.rstrip('.')}")


def _invalid(why: str) -> ToolResult:
    return ToolResult.of(f"The approval is invalid, so the tool was not called: {why}.", "denied")
