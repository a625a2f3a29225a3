"""What came of a call that a person has just made. The result is whole here, however little of it was stored."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct

from crux_local.gateway.call_request import CallAnswer, CallRequest
from crux_local.privacy.secrets import find_issued, mask_values
from crux_local.runs.call_values import CallResult, is_content
from crux_local.runs.diagnosis import Diagnosis
from crux_local.store import run_queries
from crux_local.views.call_comparison import CallComparison, compare_with_original
from crux_local.views.call_detail import RunCalls
from crux_local.views.reader import Reader


def _without_tokens(raw: Mapping[str, Any]) -> Mapping[str, Any]:
    """A server can quote the OAuth token that it was sent, which is never shown."""
    text = msgspec.json.encode(raw).decode()
    if not find_issued(text):
        return raw
    return msgspec.json.decode(mask_values(text, ()), type=dict[str, Any])


class CallOutcome(Struct):
    server: str
    tool: str
    # `ok`, `error`, `blocked`, `denied` or `cancelled`.
    status: str
    # An MCP `CallToolResult`. A refusal has this form too. None if the server was not reached, or after a cancellation.
    result: Mapping[str, Any] | None
    diagnosis: Diagnosis | None
    # What a server that could not be reached said, and the end of its stderr.
    detail: str = ""
    stderr: str = ""
    # These are known once the run is stored.
    run_id: str | None = None
    span_id: str | None = None
    duration_ms: float | None = None
    warnings: list[Diagnosis] = []
    comparison: CallComparison | None = None
    # Why the run was not stored, if it was not.
    not_recorded: str | None = None

    @classmethod
    def from_answer(cls, request: CallRequest, answer: CallAnswer) -> "CallOutcome":
        outcome = cls(server=request.server, tool=request.tool, status="cancelled", result=None, diagnosis=None)
        if answer.error:
            error = answer.error
            outcome.status = "error"
            outcome.diagnosis = error.diagnosis
            outcome.detail = error.detail
            outcome.stderr = error.stderr
        elif answer.result:
            result = answer.result
            outcome.status = "error" if result.outcome == "ok" and result.is_error else result.outcome
            outcome.result = _without_tokens(result.raw)
            outcome.diagnosis = result.diagnosis
        return outcome

    @property
    def readable_result(self) -> CallResult | None:
        if self.result is None:
            return None
        content = self.result.get("content") or []
        # A result that breaks the protocol is passed on, and is then shown as the JSON that it is.
        if is_content(content):
            return CallResult(content, self.result.get("structuredContent"))
        return CallResult([], dict(self.result))

    def add_stored_facts(self, reader: Reader, run_id: str) -> None:
        """Fills in the fields that are known only from the stored run."""
        row = run_queries.find(reader.db, run_id)
        if row is None:
            return
        calls = RunCalls(reader, row)
        self.run_id = run_id
        self.comparison = compare_with_original(reader, calls)
        steps = calls.index.run.steps
        self.warnings = [warning for step in steps for warning in step.fact.warnings if warning.phase == "call"]
        call = calls.view_only_call()
        if call:
            self.span_id = call.span_id
            self.duration_ms = call.duration_ms
            if self.status != "cancelled":
                self.diagnosis = self.diagnosis or call.diagnosis
