"""Takes calls through middleware, validation, policy and approval to the server, and records each decision."""

import logging
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import msgspec

from crux_local import limits
from crux_local.privacy.names import safe_unlisted_name
from crux_local.runs import vocabulary
from crux_local.runs.advice import UNKNOWN_TOOL
from crux_local.runs.diagnosis import Diagnosis
from crux_local.runtime.approval import (
    Approval,
    ApprovalInvalid,
    ApprovalIssuer,
    ApprovalRequest,
    ApprovalRequired,
    ApprovalSubject,
)
from crux_local.runtime.cancellation import await_if_needed
from crux_local.runtime.failure import Failure, unexpected
from crux_local.runtime.policy import Block, CallRule, Middleware, Policy, Rewrite
from crux_local.runtime.protocol import OnProgress
from crux_local.runtime.results import ToolResult
from crux_local.runtime.tools import Send, Tool, ToolCall, record_failure, start_call_step
from crux_local.runtime.tracing import StepPrivacy, TracedRun, TracedStep, as_json

logger = logging.getLogger(__name__)

_MODEL_CAN_RETRY = "The server was not called. The model was told, and can try again."
_DO_NOT_FIT = "the arguments do not fit the input schema"
_BOUNDARIES = {"request_approval": "approval.request", "patch": "tool.result"}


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
        """Every call is checked before any is sent, so resuming a turn that waited for approval repeats nothing.

        Raises `ApprovalRequired` or `ApprovalInvalid`, and then no tool was called.
        """
        turn = [_PendingCall(run, tools.get(call.name), call, approval) for call, approval in calls]
        for pending in turn:
            await self._check(pending, scope)
        requests = []
        for pending in turn:
            if pending.approval_policies and not pending.result and not pending.approval:
                request = await self.approvals.issue(pending.approval_subject(scope), run.id)
                pending.decisions.approval_request(request)
                requests.append(request)
        if requests:
            raise ApprovalRequired(requests)
        for pending in turn:
            await self._spend_approval(pending)
        return [await self._send(pending, on_progress, send) for pending in turn]

    async def _check(self, pending: "_PendingCall", scope: str | None) -> None:
        """Does all that comes before the server: hooks, validation, policies and the check of an approval."""
        tool = pending.tool
        approval = pending.approval
        if approval and not approval.approved:
            pending.result = ToolResult.of(f"A person denied this call. {approval.reason}".strip(), "denied")
            return
        unusable_arguments = pending.adopt_arguments()
        if tool is None:
            if approval:
                pending.refuse_approval(ApprovalInvalid(approval.request, ["name"]))
            pending.fail(Failure.from_advice(UNKNOWN_TOOL))
            return
        if unusable_arguments:
            pending.fail(unusable_arguments)
            return
        await self._run_before_hooks(pending)
        if pending.result:
            return
        violation = tool.input_checker.check_arguments(pending.call.arguments)
        # A server may be known to take a client's arguments as they are. That says nothing of what a hook wrote.
        if violation and not self.strict and not pending.was_rewritten:
            fix = "They were sent as they are, since a server may take more than its schema says."
            pending.warning = Diagnosis("call", "schema_mismatch", f"{_DO_NOT_FIT}: {violation.rule}", fix)
            violation = None
        if approval or not violation:
            await self._apply_policies(pending, tool)
        # The approval is checked first, since approved arguments that no longer fit mean that the schema has changed.
        if approval:
            try:
                await self.approvals.verify(approval.request, pending.approval_subject(scope))
            except ApprovalInvalid as error:
                pending.refuse_approval(error)
        if violation and not pending.result:
            mismatch = Failure("tool_error", f"{_DO_NOT_FIT}: {violation.rule}", _MODEL_CAN_RETRY)
            mismatch.detail = violation.message
            pending.fail(mismatch, for_model=violation.message)

    async def _run_before_hooks(self, pending: "_PendingCall") -> None:
        for rule in self.rules:
            if not (isinstance(rule, Middleware) and rule.before and rule.matches(pending.call.name)):
                continue
            try:
                match await await_if_needed(rule.before(pending.copy_of_call())):
                    case None:
                        pass
                    case Rewrite(arguments):
                        rewritten = _copy_arguments(arguments)
                        pending.was_rewritten |= rewritten != pending.call.arguments
                        pending.call = replace(pending.call, arguments=rewritten)
                        pending.decisions.hook(rule, "rewrite")
                    case Block(reason):
                        pending.result = blocked_result(reason)
                        pending.decisions.hook(rule, "block", reason)
                    case ToolResult() as result:
                        pending.result = result
                        pending.was_answered_by_hook = True
                        pending.decisions.hook(rule, "handle")
                    case _:  # `return False` must not let a call through.
                        raise TypeError("a before hook returns None, Rewrite, Block or ToolResult")
            except Exception as error:
                pending.block_for_exception(rule, error)
            if pending.result:
                return

    async def _apply_policies(self, pending: "_PendingCall", tool: Tool) -> None:
        applying = []
        for rule in self.rules:
            if not (isinstance(rule, Policy) and rule.covers(tool)):
                continue
            try:
                if rule.when is None or await await_if_needed(rule.when(pending.copy_of_call())):
                    applying.append(rule)
            except Exception as error:
                pending.block_for_exception(rule, error)
        pending.approval_policies = [policy for policy in applying if policy.action == "request_approval"]
        blocking = [policy for policy in applying if policy.action == "block"]
        if blocking:
            pending.result = blocked_result(blocking[0].reason)
        for policy in applying:
            # If no request is going to be made, a record of one would read as an approval that is still awaited.
            if policy.action == "request_approval" and (pending.result or pending.approval):
                continue
            pending.decisions.policy(policy)

    async def _spend_approval(self, pending: "_PendingCall") -> None:
        approval = pending.approval
        if approval is None:
            return
        if approval.approved and pending.result:
            return  # A policy or a hook has answered in the server's place, so the approval was not used.
        # A denial spends the request too, so that it cannot be approved afterwards.
        was_open = await self.approvals.spend(approval.request)
        if approval.approved and not was_open:
            pending.refuse_approval(ApprovalInvalid(approval.request, ["nonce"]))
        pending.decisions.approval_answer(approval)

    async def _send(self, pending: "_PendingCall", on_progress: OnProgress | None, send: Send | None) -> ToolResult:
        result = pending.result
        if result is None:
            assert pending.tool is not None
            result = await pending.tool.call(
                pending.run,
                pending.call,
                on_progress=on_progress,
                send=send,
                strict=self.strict,
                warning=pending.warning,
            )
        elif not pending.was_answered_by_hook:
            return result
        return await self._run_after_hooks(pending, result)

    async def _run_after_hooks(self, pending: "_PendingCall", result: ToolResult) -> ToolResult:
        for rule in self.rules:
            if not (isinstance(rule, Middleware) and rule.after and rule.matches(pending.call.name)):
                continue
            try:
                patched = await await_if_needed(rule.after(pending.copy_of_call(), deepcopy(result)))
                if not isinstance(patched, ToolResult | None):
                    raise TypeError("an after hook returns None or ToolResult")
            except Exception as error:
                # The hook may have been there to redact the result.
                logger.warning("%s raised %s, so the result was withheld", rule.id, type(error).__name__)
                pending.decisions.exception(rule, error, "tool.result")
                return ToolResult.of("The tool ran, but its result was withheld: a check failed to run.", "blocked")
            if patched is not None and patched != result:
                result = replace(patched, duration_ms=result.duration_ms)
                pending.decisions.hook(rule, "patch")
        return result


class _PendingCall:
    """A call that has not been sent yet. It has a `result` once something has answered in the server's place."""

    def __init__(self, run: TracedRun, tool: Tool | None, call: ToolCall, approval: Approval | None):
        self.run = run
        self.tool = tool
        self.call = call if call.session_id else replace(call, session_id=run.id)
        self.approval = approval
        self.result: ToolResult | None = None
        self.was_answered_by_hook = False
        self.was_rewritten = False
        self.warning: Diagnosis | None = None
        # The policies that ask for a person's approval of this call.
        self.approval_policies: list[Policy] = []
        identity = tool.identity if tool else {"crux.tool.name": safe_unlisted_name(call.name)}
        if not tool and approval:
            identity["crux.serverId"] = approval.request.server
        privacy = tool.connection.privacy if tool else StepPrivacy()
        self.decisions = DecisionRecorder(run, identity | {"crux.tool.call_id": call.id}, privacy)

    def adopt_arguments(self) -> Failure | None:
        """Replaces the caller's arguments with a copy. If they are not JSON, drops them and returns the failure."""
        try:
            self.call = self.copy_of_call()
        except Failure as failure:
            self.call = replace(self.call, arguments={})
            return failure
        return None

    def copy_of_call(self) -> ToolCall:
        """Each hook gets a copy, so that only what it returns can change the call."""
        return replace(self.call, arguments=_copy_arguments(self.call.arguments))

    def approval_subject(self, scope: str | None) -> ApprovalSubject:
        assert self.tool is not None
        return ApprovalSubject(self.tool, self.call, self.approval_policies, scope)

    def fail(self, failure: Failure, for_model: str = "") -> None:
        """Records a call that fails without reaching the server."""
        if self.tool:
            step = self.tool.step(self.run, self.call)
        else:
            step = start_call_step(self.run, self.call, self.decisions.attributes, StepPrivacy())
        with step:
            self.result = record_failure(step, failure, for_model)

    def block_for_exception(self, rule: CallRule, error: Exception) -> None:
        logger.warning("%s raised %s, so the call was blocked", rule.id, type(error).__name__)
        self.decisions.exception(rule, error)
        self.result = blocked_result("A check failed to run.")

    def refuse_approval(self, error: ApprovalInvalid) -> NoReturn:
        self.decisions.invalid_approval(error)
        raise error from None


@dataclass(frozen=True)
class DecisionRecorder:
    """Records the policy decisions and approvals of one call, as steps of its run."""

    run: TracedRun
    attributes: dict[str, Any]
    privacy: StepPrivacy

    def policy(self, policy: Policy, diagnosis: Diagnosis | None = None, boundary: str | None = None) -> None:
        """`diagnosis` is for a block that Crux itself decided on, and so can give a cause and a fix for."""
        with self._start_policy_step(policy, "warn" if policy.action == "report" else policy.action) as step:
            step.set({"crux.boundary": boundary})
            self._set_authored_reason(step, policy.reason)
            if diagnosis:
                step.set({vocabulary.DIAGNOSIS: as_json(diagnosis)})

    def hook(self, rule: CallRule, action: str, reason: str = "") -> None:
        with self._start_policy_step(rule, action) as step:
            self._set_captured_reason(step, reason)

    def exception(self, rule: CallRule, error: Exception, boundary: str = "tool.call") -> None:
        with self._start_policy_step(rule, "block") as step:
            failure = unexpected(rule.id, error)
            step.set({"crux.boundary": boundary})
            self._set_authored_reason(step, failure.summary)
            step.fail(failure)

    def approval_request(self, request: ApprovalRequest) -> None:
        with self._start_approval_step(request, "request") as step:
            step.set({"crux.approved": False, vocabulary.EXPIRES_AT: request.expires_at})
            self._set_authored_reason(step, request.reason)

    def approval_answer(self, approval: Approval) -> None:
        with self._start_approval_step(approval.request, "approved" if approval.approved else "denied") as step:
            step.set({"crux.approved": approval.approved})
            self._set_captured_reason(step, approval.reason)

    def invalid_approval(self, invalid: ApprovalInvalid) -> None:
        with self._start_approval_step(invalid.request, "token-mismatch") as step:
            step.set({vocabulary.CHANGED: invalid.changed, "crux.isError": True})
            self._set_authored_reason(step, invalid.why)
            fix = "The tool was not called. Call it without the approval to ask again."
            step.fail(Failure("unknown", invalid.why, fix))

    def _start_policy_step(self, rule: CallRule, action: str) -> TracedStep:
        decision = {
            "crux.policyId": rule.id,
            "crux.action": action,
            "crux.mode": "report" if action == "warn" else "enforce",
            "crux.boundary": _BOUNDARIES.get(action, "tool.call"),
        }
        return self.run.step("policy", self.attributes | decision, self.privacy)

    def _start_approval_step(self, request: ApprovalRequest, phase: str) -> TracedStep:
        asked_in = None if phase == "request" else request.run_id
        approval = {"crux.approvalId": request.id, "crux.phase": phase, vocabulary.REQUEST_RUN: asked_in}
        return self.run.step("approval", self.attributes | approval, self.privacy)

    def _set_authored_reason(self, step: TracedStep, reason: str) -> None:
        if reason:
            step.set({vocabulary.REASON: self.privacy.scrubbed(reason), vocabulary.REASON_IS_AUTHORED: True})

    def _set_captured_reason(self, step: TracedStep, reason: str) -> None:
        """What a hook or a person wrote about this very call may quote its arguments, so it needs capture."""
        if reason and "payloads" in step.capture:
            step.set({vocabulary.REASON: self.privacy.scrubbed(reason)})


def blocked_result(reason: str) -> ToolResult:
    return ToolResult.of(f"This call was blocked by policy. {reason}".strip(), "blocked")


def _copy_arguments(arguments: Any) -> dict[str, Any]:
    """The copy is of JSON values that nobody else holds, so that what is checked is what is sent."""
    try:
        limits.check_nesting(arguments)
        return msgspec.json.decode(msgspec.json.encode(arguments), type=dict[str, Any])
    except limits.TooDeep as error:
        raise Failure("tool_error", f"the arguments are {error}", _MODEL_CAN_RETRY) from None
    except (TypeError, ValueError, RecursionError, msgspec.MsgspecError):
        raise Failure("tool_error", "the arguments are not a JSON object", _MODEL_CAN_RETRY) from None
