"""Policy decisions and approvals, as steps of a run."""

from dataclasses import dataclass
from typing import Any

from crux_local.runs import vocabulary
from crux_local.runs.diagnosis import Diagnosis
from crux_local.runtime.approval import Approval, ApprovalInvalid, ApprovalRequest
from crux_local.runtime.failure import Failure, unexpected
from crux_local.runtime.policy import Policy, Rule
from crux_local.runtime.tracing import Privacy, Run, Step, as_json

_BOUNDARIES = {"request_approval": "approval.request", "patch": "tool.result"}


@dataclass(frozen=True)
class Decisions:
    """Those about one call. Text that code or a person wrote about a call may quote it, so it needs capture."""

    run: Run
    attributes: dict[str, Any]
    privacy: Privacy

    def policy(self, policy: Policy, diagnosis: Diagnosis | None = None) -> None:
        """`diagnosis` is for a block that Crux itself decided on, and so can give a cause and a fix for."""
        with self._decision(policy, "warn" if policy.action == "report" else policy.action) as step:
            self._authored_reason(step, policy.reason)
            step.set({vocabulary.DIAGNOSIS: diagnosis and as_json(diagnosis)})

    def hook(self, rule: Rule, action: str, reason: str = "") -> None:
        with self._decision(rule, action) as step:
            self._captured_reason(step, reason)

    def fault(self, rule: Rule, error: Exception, boundary: str = "tool.call") -> None:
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

    def _decision(self, rule: Rule, action: str) -> Step:
        decision = {
            "crux.policyId": rule.id,
            "crux.action": action,
            "crux.mode": "report" if action == "warn" else "enforce",
            "crux.boundary": _BOUNDARIES.get(action, "tool.call"),
        }
        return self.run.step("policy", self.attributes | decision, self.privacy)

    def _approval(self, request: ApprovalRequest, phase: str) -> Step:
        asked_in = None if phase == "request" else request.run_id
        approval = {"crux.approvalId": request.id, "crux.phase": phase, vocabulary.REQUEST_RUN: asked_in}
        return self.run.step("approval", self.attributes | approval, self.privacy)

    def _authored_reason(self, step: Step, reason: str) -> None:
        if reason:
            step.set({vocabulary.REASON: self.privacy.scrubbed(reason), vocabulary.REASON_IS_AUTHORED: True})

    def _captured_reason(self, step: Step, reason: str) -> None:
        if reason and "payloads" in step.capture:
            step.set({vocabulary.REASON: self.privacy.scrubbed(reason)})
