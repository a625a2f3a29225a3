"""Takes calls through middleware, validation, policy and approval, to the server and back."""

import logging
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from crux_local import limits
from crux_local.privacy.names import safe_unlisted_name
from crux_local.runs import vocabulary
from crux_local.runs.advice import UNKNOWN_TOOL
from crux_local.runs.diagnosis import Diagnosis
from crux_local.runtime.approval import Approval, ApprovalInvalid, ApprovalRequest, ApprovalRequired
from crux_local.runtime.approval_issuer import ApprovalIssuer, ApprovalSubject
from crux_local.runtime.cancellation import await_if_needed
from crux_local.runtime.failure import Failure, unexpected
from crux_local.runtime.policy import Block, CallRule, Middleware, Policy, Rewrite
from crux_local.runtime.results import ToolResult
from crux_local.runtime.tools import OnProgress, Send, Tool, ToolCall, record_failure, start_call_step
from crux_local.runtime.tracing import StepPrivacy, TracedRun, TracedStep, as_json

# Policy decisions and approvals, as steps of a run.

_BOUNDARIES = {"request_approval": "approval.request", "patch": "tool.result"}


@dataclass(frozen=True)
class DecisionRecorder:
    """Those about one call. Text that code or a person wrote about a call may quote it, so it needs capture."""

    run: TracedRun
    attributes: dict[str, Any]
    privacy: StepPrivacy

    def policy(self, policy: Policy, diagnosis: Diagnosis | None = None) -> None:
        """`diagnosis` is for a block that Crux itself decided on, and so can give a cause and a fix for."""
        with self._decision(policy, "warn" if policy.action == "report" else policy.action) as step:
            self._authored_reason(step, policy.reason)
            step.set({vocabulary.DIAGNOSIS: diagnosis and as_json(diagnosis)})

    def hook(self, rule: CallRule, action: str, reason: str = "") -> None:
        with self._decision(rule, action) as step:
            self._captured_reason(step, reason)

    def fault(self, rule: CallRule, error: Exception, boundary: str = "tool.call") -> None:
        with self._decision(rule, "block") as step:
            failure = unexpected(rule.id, error)
            step.set({"crux.boundary": boundary})
            self._authored_reason(step, failure.summary)
            step.fail(failure)

    def requested(self, request: ApprovalRequest) -> None:
        with self._approval(request, "request") as step:
            step.set({"crux.approved": False, vocabulary.EXPIRES_AT: request.expires_at})
            self._authored_reason(step, request.reason)

    def answered(self, approval: Approval) -> None:
        with self._approval(approval.request, "approved" if approval.approved else "denied") as step:
            step.set({"crux.approved": approval.approved})
            self._captured_reason(step, approval.reason)

    def invalid(self, invalid: ApprovalInvalid) -> None:
        with self._approval(invalid.request, "token-mismatch") as step:
            step.set({vocabulary.CHANGED: invalid.changed, "crux.isError": True})
            self._authored_reason(step, invalid.why)
            fix = "The tool was not called. Call it without the approval to ask again."
            step.fail(Failure("unknown", invalid.why, fix))

    def _decision(self, rule: CallRule, action: str) -> TracedStep:
        decision = {
            "crux.policyId": rule.id,
            "crux.action": action,
            "crux.mode": "report" if action == "warn" else "enforce",
            "crux.boundary": _BOUNDARIES.get(action, "tool.call"),
        }
        return self.run.step("policy", self.attributes | decision, self.privacy)

    def _approval(self, request: ApprovalRequest, phase: str) -> TracedStep:
        asked_in = None if phase == "request" else request.run_id
        approval = {"crux.approvalId": request.id, "crux.phase": phase, vocabulary.REQUEST_RUN: asked_in}
        return self.run.step("approval", self.attributes | approval, self.privacy)

    def _authored_reason(self, step: TracedStep, reason: str) -> None:
        if reason:
            step.set({vocabulary.REASON: self.privacy.scrubbed(reason), vocabulary.REASON_IS_AUTHORED: True})

    def _captured_reason(self, step: TracedStep, reason: str) -> None:
        if reason and "payloads" in step.capture:
            step.set({vocabulary.REASON: self.privacy.scrubbed(reason)})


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


def blocked_result(reason: str) -> ToolResult:
    return ToolResult.of(f"This call was blocked by policy. {reason}".strip(), "blocked")


class _PendingCall:
    """One call on its way. It has a `result` once something has answered in the server's place."""

    def __init__(self, run: TracedRun, tool: Tool | None, call: ToolCall, answer: Approval | None):
        self.run, self.tool, self.answer = run, tool, answer
        self.call = call if call.session_id else replace(call, session_id=run.id)
        self.result: ToolResult | None = None
        self.handled = False
        self.was_rewritten = False
        self.warning: Diagnosis | None = None
        self.asking: list[Policy] = []
        identity = tool.identity if tool else {"crux.tool.name": safe_unlisted_name(call.name)}
        if not tool and answer:
            identity["crux.serverId"] = answer.request.server
        privacy = tool.connection.privacy if tool else StepPrivacy()
        self.decisions = DecisionRecorder(run, identity | {"crux.tool.call_id": call.id}, privacy)

    def shown(self) -> ToolCall:
        return replace(self.call, arguments=_own_copy(self.call.arguments))

    def reject(self, failure: Failure, told: str = "") -> None:
        run, call, decisions = self.run, self.call, self.decisions
        step = (
            self.tool.step(run, call) if self.tool else start_call_step(run, call, decisions.attributes, StepPrivacy())
        )
        with step:
            self.result = record_failure(step, failure, told)

    def invalid(self, error: ApprovalInvalid) -> ApprovalInvalid:
        self.decisions.invalid(error)
        return error


@dataclass(frozen=True)
class Governor:
    rules: Sequence[Policy | Middleware] = ()
    approvals: ApprovalIssuer = field(default_factory=ApprovalIssuer)
    # Whether a mismatch with the tool's schemas fails the call. Otherwise it is a warning.
    strict: bool = True

    async def call_all(
        self,
        run: TracedRun,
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
        passages = [_PendingCall(run, tools.get(call.name), call, answer) for call, answer in calls]
        for passage in passages:
            await self._judge(passage, scope)
        requests = []
        for passage in passages:
            if passage.tool and passage.asking and not passage.result and not passage.answer:
                subject = ApprovalSubject(passage.tool, passage.call, passage.asking, scope)
                requests.append(await self.approvals.issue(subject, run.id))
                passage.decisions.requested(requests[-1])
        if requests:
            raise ApprovalRequired(requests)
        for passage in passages:
            await self._take_answer(passage)
        return [await self._finish(passage, on_progress, send) for passage in passages]

    async def _judge(self, passage: _PendingCall, scope: str | None) -> None:
        tool, answer = passage.tool, passage.answer
        if answer and not answer.approved:
            passage.result = ToolResult.of(f"A person denied this call. {answer.reason}".strip(), "denied")
            return
        if tool is None:
            if answer:
                raise passage.invalid(ApprovalInvalid(answer.request, ["name"]))
            passage.reject(Failure.from_advice(UNKNOWN_TOOL))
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
                await self.approvals.verify(answer.request, ApprovalSubject(tool, passage.call, passage.asking, scope))
            except ApprovalInvalid as error:
                raise passage.invalid(error) from None
        if flaw and not passage.result:
            summary = f"{_DO_NOT_FIT}: {flaw.rule}"
            passage.reject(Failure("tool_error", summary, _ASK_THE_MODEL, detail=flaw.message), told=flaw.message)

    async def _before(self, passage: _PendingCall) -> None:
        for rule in self.rules:
            if not (isinstance(rule, Middleware) and rule.before and rule.matches(passage.call.name)):
                continue
            try:
                match await await_if_needed(rule.before(passage.shown())):
                    case None:
                        pass
                    case Rewrite(arguments):
                        rewritten = _own_copy(arguments)
                        passage.was_rewritten |= rewritten != passage.call.arguments
                        passage.call = replace(passage.call, arguments=rewritten)
                        passage.decisions.hook(rule, "rewrite")
                    case Block(reason):
                        passage.result = blocked_result(reason)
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

    async def _apply_policies(self, passage: _PendingCall, tool: Tool) -> None:
        applying = []
        for rule in self.rules:
            if not (isinstance(rule, Policy) and rule.covers(tool)):
                continue
            try:
                if rule.when is None or await await_if_needed(rule.when(passage.shown())):
                    applying.append(rule)
            except Exception as error:
                self._deny_for_fault(passage, rule, error)
        passage.asking = [policy for policy in applying if policy.action == "request_approval"]
        if block := next((policy for policy in applying if policy.action == "block"), None):
            passage.result = blocked_result(block.reason)
        for policy in applying:
            # Recording a request that is not going to be made would read as one still waiting.
            if policy.action != "request_approval" or not (passage.result or passage.answer):
                passage.decisions.policy(policy)

    def _deny_for_fault(self, passage: _PendingCall, rule: Policy | Middleware, error: Exception) -> None:
        logger.warning("%s raised %s, so the call was blocked", rule.id, type(error).__name__)
        passage.decisions.fault(rule, error)
        passage.result = blocked_result("A check failed to run.")

    async def _take_answer(self, passage: _PendingCall) -> None:
        answer = passage.answer
        if answer is None or (answer.approved and passage.result):
            return
        # A denial spends the request too, so that it cannot be approved afterwards.
        if not await self.approvals.spend(answer.request) and answer.approved:
            raise passage.invalid(ApprovalInvalid(answer.request, ["nonce"]))
        passage.decisions.answered(answer)

    async def _finish(self, passage: _PendingCall, on_progress: OnProgress | None, send: Send | None) -> ToolResult:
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
                patched = await await_if_needed(rule.after(passage.shown(), deepcopy(result)))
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
