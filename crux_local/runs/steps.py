"""A step: one connect, discovery, call, policy decision, approval or cleanup."""

from typing import Any, Literal

from msgspec import Struct

from crux_local.runs.causes import with_current_fix
from crux_local.runs.diagnosis import Diagnosis, Phase
from crux_local.runs.spans import Fact, Layer, ListingRef, StepStatus
from crux_local.runs.tree import Node

# What a framework's call went to. It is `unknown` where the spans would look the same either way.
ToolKind = Literal["mcp", "local", "unknown"]
# The values of a call's `unreported` detail: the kind of failure that its spans would not show.
LOST_CONNECTION, TOOL_ERROR = "lost_connection", "tool_error"

_FROM_SPAN: dict[str, StepStatus] = {
    "unset": "ok",
    "ok": "ok",
    "error": "error",
    "blocked": "blocked",
    "suspended": "pending",
    "running": "running",
    "expired": "unknown",
}


class Step(Struct, gc=False):
    phase: Phase
    status: StepStatus
    server: str | None
    tool: str | None
    remote: str | None
    start: int
    end: int | None
    # The outermost span that traced it, and what that span said.
    node: Node
    fact: Fact
    details: dict[str, Any]
    diagnosis: Diagnosis | None = None
    listing: ListingRef | None = None
    names: tuple[str, ...] = ()
    request_id: int | None = None
    # The spans of other layers that traced the same step.
    inner: tuple[Node, ...] = ()
    # Equal for the steps of a run that seem to have used one connection, where no span says which.
    connection: int | None = None

    @property
    def failed(self) -> bool:
        return self.status == "error" or self.status == "invalid"

    @property
    def inferred(self) -> bool:
        """Whether spans that have yet to arrive could change which server it belongs to."""
        return self.fact.layer != "runtime"

    @property
    def layers(self) -> set[Layer]:
        """Who traced it."""
        return {self.fact.layer, *(fact.layer for node in self.inner for fact in node.span.facts or ())}

    @property
    def has_request(self) -> bool:
        """Whether anything but a framework traced it."""
        return self.fact.layer != "framework" or (bool(self.inner) and self.layers != {"framework"})

    @property
    def is_framework_call(self) -> bool:
        return self.fact.layer == "framework" and self.phase == "call"

    @property
    def tool_kind(self) -> ToolKind:
        if not self.is_framework_call:
            return "mcp"
        stated = self.details.get("tool_kind")
        return "mcp" if stated == "mcp" else "local" if stated == "local" else "unknown"

    @property
    def infer_by(self) -> str | None:
        """The name by which the Catalog may know its server. None if that is settled, and empty if it has no tool."""
        if self.server or self.tool_kind == "local":
            return None
        return (self.remote or self.tool or "") if self.inferred else self.tool

    @property
    def is_unconfirmed(self) -> bool:
        """Whether it reads as ok only because no failure was reported, by a sender that does not report them all."""
        return self.status == "ok" and "unreported" in self.details


def named_servers(steps: list[Step]) -> list[str]:
    """A Crux runtime names no server on an approval or a call that reached none, but its run names them all."""
    return sorted({step.server for step in steps if step.server})


def build_step(node: Node, fact: Fact, phase: Phase) -> Step:
    span = node.span
    status, details = fact.status, fact.details or {}
    end: int | None
    if fact.at is not None:
        start, end = fact.at - details.get("took", 0), fact.at
    else:
        start, end = node.start, span.end
        if status is None or (span.status == "error" and status != "invalid"):
            status = _FROM_SPAN[span.status]
    return Step(
        phase, status or "unknown", fact.server, fact.tool, fact.remote, start, end, node, fact, details,
        fact.diagnosis and with_current_fix(fact.diagnosis), fact.listing, fact.names, fact.request_id,
    )  # fmt: skip
