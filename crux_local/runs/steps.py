"""A step: one connect, discovery, call, policy decision, approval or cleanup."""

from typing import Any

from msgspec import Struct

from crux_local.runs.diagnosis import Diagnosis, Phase
from crux_local.runs.spans import Fact, ListingRef, StepStatus
from crux_local.runs.tree import Node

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

    @property
    def failed(self) -> bool:
        return self.status == "error" or self.status == "invalid"

    @property
    def inferred(self) -> bool:
        """Whether spans that have yet to arrive could change which server it belongs to."""
        return self.fact.layer != "runtime"


def step_of(node: Node, fact: Fact, phase: Phase) -> Step:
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
        fact.diagnosis, fact.listing, fact.names, fact.request_id,
    )  # fmt: skip
