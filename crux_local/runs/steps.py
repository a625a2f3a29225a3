"""A step: one connect, discovery, call, policy decision, approval or cleanup."""

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from crux_local.runs.advice import REWORDED_FIXES
from crux_local.runs.diagnosis import Diagnosis, Phase
from crux_local.runs.spans import Fact, Layer, ListingRef, SpanStatus, StepStatus
from crux_local.runs.tree import Node

# What a framework's call went to. It is `unknown` where the spans would look the same either way.
ToolKind = Literal["mcp", "local", "unknown"]
# The values of a call's `unreported` detail, which names the kind of failure that its spans would not show.
LOST_CONNECTION = "lost_connection"
TOOL_ERROR = "tool_error"

_STEP_STATUS_FOR_SPAN: dict[SpanStatus, StepStatus] = {
    "unset": "ok",
    "ok": "ok",
    "error": "error",
    "blocked": "blocked",
    "suspended": "pending",
    "running": "running",
    "expired": "unknown",
}


class Step(Struct, eq=False, gc=False):
    """Steps compare by identity, so they can be the keys of a dict."""

    phase: Phase
    status: StepStatus
    server: str | None
    # The tool's name as the model was offered it, and as its server lists it.
    tool: str | None
    remote: str | None
    start: int
    end: int | None
    # The outermost span that traced the step, and what that span said.
    node: Node
    fact: Fact
    details: dict[str, Any]
    # False only for the span of a Crux runtime, which describes itself. Any other step is pieced together from the
    # whole run, so spans that have yet to arrive could change which server it belongs to.
    inferred: bool
    is_framework_call: bool
    request_id: int | None
    diagnosis: Diagnosis | None = None
    listing: ListingRef | None = None
    # The listed names, where they are needed to tell which server a later call went to.
    names: tuple[str, ...] = ()
    # The spans of other layers that traced the same step.
    inner: tuple[Node, ...] = ()
    # Equal for the steps of a run that seem to have used one connection, where no span says which.
    connection: int | None = None

    @property
    def failed(self) -> bool:
        return self.status == "error" or self.status == "invalid"

    @property
    def was_stopped(self) -> bool:
        """Whether a policy or a person stopped it."""
        return self.status == "blocked" or self.status == "denied"

    @property
    def layers(self) -> set[Layer]:
        """The layers that traced the step."""
        return {self.fact.layer, *(fact.layer for node in self.inner for fact in node.span.facts or ())}

    @property
    def has_request(self) -> bool:
        """Whether any layer but a framework traced the step."""
        return self.fact.layer != "framework" or (bool(self.inner) and self.layers != {"framework"})

    @property
    def tool_kind(self) -> ToolKind:
        if not self.is_framework_call:
            return "mcp"
        stated = self.details.get("tool_kind")
        if stated == "mcp":
            return "mcp"
        return "local" if stated == "local" else "unknown"

    @property
    def infer_by(self) -> str | None:
        """The tool name by which the Catalog may know the step's server.

        It is None where there is nothing to infer, and empty for a step without a tool, such as a connect.
        """
        if self.server or (self.is_framework_call and self.tool_kind == "local"):
            return None
        if self.inferred:
            return self.remote or self.tool or ""
        return self.tool

    @property
    def is_unconfirmed(self) -> bool:
        """Whether it reads as ok only because no failure was reported, by a sender that does not report them all."""
        return self.status == "ok" and "unreported" in self.details

    @property
    def may_have_lost_connection(self) -> bool:
        """Whether it reads as ok, and would do so too if its server had died."""
        return self.status == "ok" and self.details.get("unreported") == LOST_CONNECTION


def build_step(node: Node, fact: Fact, phase: Phase) -> Step:
    span = node.span
    status = fact.status
    details = fact.details or {}
    end: int | None
    if fact.at is None:
        start = node.start
        end = span.end
        if status is None or (span.status == "error" and status != "invalid"):
            status = _STEP_STATUS_FOR_SPAN[span.status]
    else:
        start = fact.at - details.get("took", 0)
        end = fact.at
    step = Step(
        phase=phase,
        status=status or "unknown",
        server=fact.server,
        tool=fact.tool,
        remote=fact.remote,
        start=start,
        end=end,
        node=node,
        fact=fact,
        details=details,
        inferred=fact.layer != "runtime",
        is_framework_call=fact.layer == "framework" and phase == "call",
        request_id=fact.request_id,
    )
    if fact.listing or fact.names:
        step.listing = fact.listing
        step.names = fact.names
    if fact.diagnosis:
        step.diagnosis = _with_current_fix(fact.diagnosis)
    return step


def _with_current_fix(diagnosis: Diagnosis) -> Diagnosis:
    fix = REWORDED_FIXES.get(diagnosis.fix)
    return replace(diagnosis, fix=fix) if fix else diagnosis


def named_servers(steps: list[Step]) -> list[str]:
    """Every server that the steps name. A Crux runtime names none on an approval, which is for one of these."""
    return sorted({step.server for step in steps if step.server})
