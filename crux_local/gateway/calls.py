"""Takes a client's call through the gateway's own refusals and then the runtime's governor, as one run."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

from opentelemetry.context import Context

from crux_local.gateway import bridge
from crux_local.gateway.approvals import CANNOT_ASK
from crux_local.gateway.hook_rules import fitted
from crux_local.gateway.offer import Offer
from crux_local.gateway.refusals import refuse, refuse_for_outage
from crux_local.gateway.runs import Runs
from crux_local.runs import vocabulary
from crux_local.runtime.approval import Approval, ApprovalInvalid, ApprovalRequest, ApprovalRequired
from crux_local.runtime.binding import Approvals
from crux_local.runtime.decisions import Decisions
from crux_local.runtime.failure import Failure
from crux_local.runtime.governor import Governor
from crux_local.runtime.ledger import MemoryLedger
from crux_local.runtime.policy import approval_policies
from crux_local.runtime.results import ToolResult
from crux_local.runtime.tools import OnProgress, Tool, ToolCall, call_step, failed, new_call_id, unlisted_name
from crux_local.runtime.tracing import Privacy, Run, as_json


@dataclass(frozen=True)
class Caller:
    name: str | None
    # Its span, if it sent one.
    trace: Context | None
    on_progress: OnProgress | None
    can_ask: bool
    # None in the newer era, where the question goes back in place of a result.
    ask: Callable[[ApprovalRequest], Awaitable[Approval]] | None
    # Whether the call came inside `invoke_tool`, so that the client has not seen which tool it is for.
    used_bridge: bool = False


class Calls:
    def __init__(self, offer: Offer, runs: Runs, approval_secs: float):
        self._offer, self._runs = offer, runs
        self._policies = approval_policies(upstream.server.source for upstream in offer.upstreams.values())
        # Another process's hooks may differ, so an approval from there is no good here.
        self._approvals = Approvals(MemoryLedger(), approval_secs)

    async def use_bridge(self, name: str, arguments: dict[str, Any], caller: Caller) -> ToolResult:
        """Answer a search or a schema request; or say what is wrong with the arguments of any bridge tool."""
        run = self._runs.start(f"call {name}", None, caller.name, caller.trace)
        try:
            with call_step(run, ToolCall(name, arguments, new_call_id()), {"crux.tool.name": name}, Privacy()) as step:
                try:
                    given = bridge.checked(name, arguments)
                    await self._offer.settle()
                    if name == bridge.DISCOVER:
                        found = bridge.search(self._offer.deferred or self._offer.tools, **given)
                    else:
                        found = bridge.describe(self._offer.tools, **given)
                except Failure as failure:
                    return failed(step, failure)
                step.payload(vocabulary.RESULT, vocabulary.RESULT_SHAPE, found)
                return ToolResult.of(as_json(found))
        finally:
            run.end()

    async def call(
        self, name: str, arguments: dict[str, Any], caller: Caller, answer: Approval | None = None
    ) -> ToolResult:
        """Raises `ApprovalRequired` if the caller has to come back with an answer."""
        started = time.time_ns()
        call = ToolCall(name, arguments, answer.request.call_id if answer else new_call_id())
        tool = await self._find(name, answer)
        shown = name if tool else unlisted_name(name)
        run = self._runs.start(f"call {shown}", started, caller.name, caller.trace)
        try:
            try:
                return await self._govern(run, tool, call, caller, answer)
            except ApprovalRequired as required:
                request = required.request
                try:
                    if caller.ask is None:
                        raise
                    answer = await caller.ask(request)
                except BaseException:
                    run.suspend()
                    raise
            call = replace(call, arguments=request.arguments)
            return await self._govern(run, await self._find(name, answer), call, caller, answer)
        finally:
            run.end()

    async def _find(self, name: str, answer: Approval | None) -> Tool | None:
        # A person takes a while, and a server need not announce a change.
        if answer and answer.approved and (tool := self._offer.tools.get(name)):
            self._offer.upstreams[tool.server].doubt()
        return await self._offer.find(name)

    async def _govern(
        self, run: Run, tool: Tool | None, call: ToolCall, caller: Caller, answer: Approval | None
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
        try:
            with upstream.in_use():
                (result,) = await governor.call_all(
                    run, {call.name: tool}, [(call, answer)], on_progress=caller.on_progress
                )
        except ApprovalInvalid as invalid:
            return _invalid(invalid.why)
        if result.diagnosis and result.diagnosis.cause != "tool_error":
            upstream.check_soon()  # the server may be down, or the tool may have changed
        return fitted(tool, result) if self._offer.hooks.middleware else result

    def _governor(self, caller: Caller, answer: Approval | None) -> Governor:
        hooks, policies = self._offer.hooks.middleware, self._policies
        if answer:  # The hooks have seen the call already, and the person has approved what they made of it.
            hooks = [replace(hook, before=None) for hook in hooks]
        elif not caller.can_ask:
            policies = [replace(policy, action="block", reason=CANNOT_ASK) for policy in policies]
        return Governor((*hooks, *policies), self._approvals)

    async def _void(self, run: Run, call: ToolCall, answer: Approval, refused: ToolResult) -> ToolResult:
        """The tool was withdrawn while the person was deciding."""
        await self._approvals.spend(answer.request)
        invalid = ApprovalInvalid(answer.request, ["availability"])
        identity = {"crux.serverId": answer.request.server, "crux.tool.name": unlisted_name(call.name)}
        Decisions(run, identity, Privacy()).invalid(invalid)
        return _invalid(f"the tool was withdrawn. {refused.text.rstrip('.')}")


def _invalid(why: str) -> ToolResult:
    return ToolResult.of(f"The approval is invalid, so the tool was not called: {why}.", "denied")
