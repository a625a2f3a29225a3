"""A run's steps, tied to the Catalog and to other runs."""

from collections import Counter
from datetime import datetime
from operator import attrgetter
from typing import Any, get_args

from msgspec import Struct

from crux_local.runs.diagnosis import Diagnosis, Phase
from crux_local.runs.spans import REPORTED, StepStatus
from crux_local.runs.steps import Step
from crux_local.store import run_queries
from crux_local.views.common import RunLink, milliseconds, moment
from crux_local.views.evidence import state_of
from crux_local.views.reader import Reader
from crux_local.views.run_index import RunIndex

# In the order in which they happen to one call.
PHASES: tuple[Phase, ...] = ("connect", "discover", "policy", "approval", "call", "cleanup")
_WORST_FIRST = ("invalid", "error", "denied", "blocked", "pending", "unknown", "running", "ok")
_INTERNAL = {"stage", "cause", "tool_answered", "took", "service", "fell_back", "probe"}
assert set(PHASES) == set(get_args(Phase)) and set(_WORST_FIRST) == set(get_args(StepStatus))


class StepView(Struct, gc=False):
    phase: Phase
    status: StepStatus
    server: str | None
    tool: str | None
    diagnosis: Diagnosis | None
    remote_name: str | None
    # True when the server's id is only what it calls itself.
    self_reported: bool
    in_catalog: bool
    started_at: datetime
    duration_ms: float | None
    # The key of its span.
    span: str
    warnings: tuple[Diagnosis, ...]
    details: dict[str, Any]
    # For an approval, the run that asked or answered. For a call, the run that discovered the tool.
    other_run: RunLink | None = None
    # For a request, how that other run answered it.
    answer: str | None = None


class PhaseCell(Struct):
    phase: Phase
    count: int
    failures: int
    # The step that went worst.
    step: StepView | None


class ServerRow(Struct):
    server: str | None
    self_reported: bool
    in_catalog: bool
    phases: list[PhaseCell]


class Steps:
    def __init__(self, reader: Reader, index: RunIndex, n: int) -> None:
        self._reader, self._index, self._n = reader, index, n
        self._owners: dict[str, str] | None = None

    def server_of(self, step: Step) -> str | None:
        """Crux names no server on an approval, or on a call that never reached one. The Catalog may know."""
        if step.server or not step.tool or step.inferred:
            return step.server
        if self._owners is None:
            servers = {server for _, server, _, _ in self._index.alike if server and self._reader.knows(server)}
            self._owners = {t.name: s for s in sorted(servers) for t in state_of(self._reader, s).tools.values()}
        return self._owners.get(step.tool)

    def partner(self, step: Step) -> tuple[int, int, str] | None:
        if step.phase != "approval" or not step.fact.ref:
            return None
        asks = step.fact.status == "pending"
        return run_queries.approval_partner(self._reader.db, step.fact.ref, step.tool, step.start, asks)

    def view(self, step: Step) -> StepView:
        server = self.server_of(step)
        details = step.details and {name: value for name, value in step.details.items() if name not in _INTERNAL}
        if step.phase == "approval" and step.fact.status == "pending":
            details = details | {"asks": True}
        view = StepView(
            step.phase, step.status, server and self._reader.public_id(server), step.tool, step.diagnosis, step.remote,
            bool(server and server.startswith(REPORTED)), bool(server and self._reader.knows(server)),
            moment(step.start),
            None if step.end is None else milliseconds(step.end - step.start),
            step.node.span.key, step.fact.warnings, details,
        )  # fmt: skip
        if (partner := self.partner(step)) and partner[0] != self._n:
            view.other_run = self._reader.run_links([partner[0]]).get(partner[0])
            view.answer = partner[2] if step.fact.status == "pending" else None
        elif "discovery_run" in details and (row := run_queries.find(self._reader.db, details["discovery_run"])):
            view.other_run = RunLink.of(row)
        return view

    def by_server(self) -> list[ServerRow]:
        grouped: dict[str | None, dict[Phase, list[Step]]] = {}
        for steps in self._index.alike.values():
            grouped.setdefault(self.server_of(steps[0]), {}).setdefault(steps[0].phase, []).extend(steps)
        return [
            ServerRow(
                server and self._reader.public_id(server),
                bool(server and server.startswith(REPORTED)),
                bool(server and self._reader.knows(server)),
                [self._cell(phase, phases.get(phase, [])) for phase in PHASES],
            )
            for server, phases in sorted(grouped.items(), key=lambda pair: pair[0] is None)
        ]

    def _cell(self, phase: Phase, steps: list[Step]) -> PhaseCell:
        counts = Counter(map(attrgetter("status"), steps))
        status = min(counts, key=_WORST_FIRST.index, default=None)
        worst = sorted((step for step in steps if step.status == status), key=attrgetter("start"))
        # Of approvals the answer says more than the request; of policies, one that did something.
        if phase == "policy":
            worst.sort(key=lambda step: step.details.get("action", "allow") == "allow")
        chosen = self.view(worst[-1 if phase == "approval" else 0]) if worst else None
        return PhaseCell(phase, len(steps), counts["error"] + counts["invalid"], chosen)
