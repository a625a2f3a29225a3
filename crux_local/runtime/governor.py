"""Takes calls through middleware, validation, policy and approval, to the server and back."""

import logging
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from crux_local import limits
from crux_local.privacy.names import unlisted_name
from crux_local.runs.diagnosis import Diagnosis
from crux_local.runtime.approval import Approval, ApprovalInvalid, ApprovalRequired
from crux_local.runtime.binding import Approvals, Subject
from crux_local.runtime.decisions import Decisions
from crux_local.runtime.failure import Failure
from crux_local.runtime.policy import Block, Middleware, Policy, Rewrite
from crux_local.runtime.results import ToolResult
from crux_local.runtime.tasks import settled
from crux_local.runtime.tools import OnProgress, Send, Tool, ToolCall, call_step, failed
from crux_local.runtime.tracing import Privacy, Run

logger = logging.getLogger(__name__)

_ASK_THE_MODEL = "The server was not called. The model was told, and can try again."
_DO_NOT_FIT = "the arguments do not fit the input schema"


def _own_copy(arguments: Any) -> dict[str, Any]:
    """As JSON values that nobody else holds, so that what is judged is what is sent."""
    try:
        limits.check_nesting(arguments)
        return msgspec.json.decode(msgspec.json.encode(arguments), type=dict[str, Any])
    except (TypeError, ValueError, RecursionError, msgspec.MsgspecError, limits.TooDeep) as error:
        flaw = error if isinstance(error, limits.TooDeep) else "not a JSON object"
        raise Failure("tool_error", f"the arguments are {flaw}", _ASK_THE_MODEL) from None


def refusal(reason: str) -> ToolResult:
    return ToolResult.of(f"This call was blocked by policy. {reason}".strip(), "blocked")


class _Passage:
    """One call on its way. It has a `result` once something has answered in the server's place."""

    def __init__(self, run: Run, tool: Tool | None, call: ToolCall, answer: Approval | None):
        self.run, self.tool, self.answer = run, tool, answer
        self.call = call if call.session_id else replace(call, session_id=run.id)
        self.result: ToolResult | None = None
        self.handled = False
        self.was_rewritten = False
        self.warning: Diagnosis | None = None
        self.asking: list[Policy] = []
        identity = tool.identity if tool else {"crux.tool.name": unlisted_name(call.name)}
        if not tool and answer:
            identity["crux.serverId"] = answer.request.server
        privacy = tool.connection.privacy if tool else Privacy()
        self.decisions = Decisions(run, identity | {"crux.tool.call_id": call.id}, privacy)

    def shown(self) -> ToolCall:
        return replace(self.call, arguments=_own_copy(self.call.arguments))

    def reject(self, failure: Failure, told: str = "") -> None:
        run, call, decisions = self.run, self.call, self.decisions
        step = self.tool.step(run, call) if self.tool else call_step(run, call, decisions.attributes, Privacy())
        with step:
            self.result = failed(step, failure, told)

    def invalid(self, error: ApprovalInvalid) -> ApprovalInvalid:
        self.decisions.invalid(error)
        return error


@dataclass(frozen=True)
class Governor:
    rules: Sequence[Policy | Middleware] = ()
    approvals: Approvals = field(default_factory=Approvals)
    # Whether a mismatch with the tool's schemas fails the call. Otherwise it is a warning.
    strict: bool = True

    async def call_all(
        self,
        run: Run,
        tools: Mapping[str, Tool],
        calls: Sequence[tuple[ToolCall, Approval | None]],
        *,
        scope: str | None = None,
        on_progress: OnProgress | None = None,
        send: Send | None = None,
    ) -> list[ToolResult]:
        """Every call is judged before any is sent, so resuming a suspended turn repeats nothing.

        Raises `ApprovalRequired` or `ApprovalInvalid`; then no tool was called.
        """
        passages = [_Passage(run, tools.get(call.name), call, answer) for call, answer in calls]
        for passage in passages:
            await self._judge(passage, scope)
        requests = []
        for passage in passages:
            if passage.tool and passage.asking and not passage.result and not passage.answer:
                subject = Subject(passage.tool, passage.call, passage.asking, scope)
                requests.append(await self.approvals.issue(subject, run.id))
                passage.decisions.requested(requests[-1])
        if requests:
            raise ApprovalRequired(requests)
        for passage in passages:
            await self._take_answer(passage)
        return [await self._finish(passage, on_progress, send) for passage in passages]

    async def _judge(self, passage: _Passage, scope: str | None) -> None:
        tool, answer = passage.tool, passage.answer
        if answer and not answer.approved:
            passage.result = ToolResult.of(f"A person denied this call. {answer.reason}".strip(), "denied")
            return
        if tool is None:
            if answer:
                raise passage.invalid(ApprovalInvalid(answer.request, ["name"]))
            passage.reject(Failure("tool_error", "no tool of this name is available", _ASK_THE_MODEL))
            return
        try:
            passage.call = passage.shown()
        except Failure as failure:
            passage.call = replace(passage.call, arguments={})
            passage.reject(failure)
            return
        await self._before(passage)
        if passage.result:
            return
        flaw = tool.input_check.argument_flaw(passage.call.arguments)
        # What a hook wrote is the author's own, and no client has been seen to get away with it.
        if flaw and not self.strict and not passage.was_rewritten:
            fix = "They were sent as they are, since a server may take more than its schema says."
            passage.warning = Diagnosis("call", "schema_mismatch", f"{_DO_NOT_FIT}: {flaw.rule}", fix)
            flaw = None
        if answer or not flaw:
            await self._apply_policies(passage, tool)
        if answer:  # first, since arguments that no longer fit mean that the schema has changed
            try:
                await self.approvals.verify(answer.request, Subject(tool, passage.call, passage.asking, scope))
            except ApprovalInvalid as error:
                raise passage.invalid(error) from None
        if flaw and not passage.result:
            summary = f"{_DO_NOT_FIT}: {flaw.rule}"
            passage.reject(Failure("tool_error", summary, _ASK_THE_MODEL, detail=flaw.message), told=flaw.message)

    async def _before(self, passage: _Passage) -> None:
        for rule in self.rules:
            if not (isinstance(rule, Middleware) and rule.before and rule.matches(passage.call.name)):
                continue
            try:
                match await settled(rule.before(passage.shown())):
                    case None:
                        pass
                    case Rewrite(arguments):
                        rewritten = _own_copy(arguments)
                        passage.was_rewritten |= rewritten != passage.call.arguments
                        passage.call = replace(passage.call, arguments=rewritten)
                        passage.decisions.hook(rule, "rewrite")
                    case Block(reason):
                        passage.result = refusal(reason)
                        passage.decisions.hook(rule, "block", reason)
                    case ToolResult() as result:
                        passage.result, passage.handled = result, True
                        passage.decisions.hook(rule, "handle")
                    case _:  # `return False` must not let a call through
                        raise TypeError("a before hook returns None, Rewrite, Block or ToolResult")
            except Exception as error:
                self._deny_for_fault(passage, rule, error)
            if passage.result:
                return

    async def _apply_policies(self, passage: _Passage, tool: Tool) -> None:
        applying = []
        for rule in self.rules:
            if not (isinstance(rule, Policy) and rule.covers(tool)):
                continue
            try:
                if rule.when is None or await settled(rule.when(passage.shown())):
                    applying.append(rule)
            except Exception as error:
                self._deny_for_fault(passage, rule, error)
        passage.asking = [policy for policy in applying if policy.action == "request_approval"]
        if block := next((policy for policy in applying if policy.action == "block"), None):
            passage.result = refusal(block.reason)
        for policy in applying:
            # Recording a request that is not going to be made would read as one still waiting.
            if policy.action != "request_approval" or not (passage.result or passage.answer):
                passage.decisions.policy(policy)

    def _deny_for_fault(self, passage: _Passage, rule: Policy | Middleware, error: Exception) -> None:
        logger.warning("%s raised %s, so the call was blocked", rule.id, type(error).__name__)
        passage.decisions.fault(rule, error)
        passage.result = refusal("A check failed to run.")

    async def _take_answer(self, passage: _Passage) -> None:
        answer = passage.answer
        if answer is None or (answer.approved and passage.result):
            return
        # A denial spends the request too, so that it cannot be approved afterwards.
        if not await self.approvals.spend(answer.request) and answer.approved:
            raise passage.invalid(ApprovalInvalid(answer.request, ["nonce"]))
        passage.decisions.answered(answer)

    async def _finish(self, passage: _Passage, on_progress: OnProgress | None, send: Send | None) -> ToolResult:
        if passage.result and not passage.handled:
            return passage.result
        assert passage.tool is not None
        result = passage.result or await passage.tool.call(
            passage.run, passage.call, on_progress=on_progress, send=send, strict=self.strict, warning=passage.warning
        )
        for rule in self.rules:
            if not (isinstance(rule, Middleware) and rule.after and rule.matches(passage.call.name)):
                continue
            try:
                patched = await settled(rule.after(passage.shown(), deepcopy(result)))
                if not isinstance(patched, ToolResult | None):
                    raise TypeError("an after hook returns None or ToolResult")
            except Exception as error:  # it may have been there to redact
                logger.warning("%s raised %s, so the result was withheld", rule.id, type(error).__name__)
                passage.decisions.fault(rule, error, "tool.result")
                return ToolResult.of("The tool ran, but its result was withheld: a check failed to run.", "blocked")
            if patched is not None and patched != result:
                result = replace(patched, duration_ms=result.duration_ms)
                passage.decisions.hook(rule, "patch")
        return result
