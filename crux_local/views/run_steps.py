"""A run's steps, tied to the Catalog and to other runs."""

from datetime import datetime
from typing import Any, get_args

from msgspec import Struct

from crux_local.runs.diagnosis import Diagnosis, Phase
from crux_local.runs.run import Run
from crux_local.runs.spans import REPORTED, StepStatus
from crux_local.runs.steps import Step
from crux_local.store import run_queries
from crux_local.views.common import RunLink, milliseconds, moment
from crux_local.views.evidence import state_of
from crux_local.views.reader import Reader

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
    def __init__(self, reader: Reader, run: Run, n: int) -> None:
        self._reader, self._run, self._n = reader, run, n
        self._owners: dict[str, str] | None = None

    def server_of(self, step: Step) -> str | None:
        """Crux names no server on an approval, or on a call that never reached one. The Catalog may know."""
        if step.server or not step.tool or step.inferred:
            return step.server
        if self._owners is None:
            servers = {each.server for each in self._run.steps if each.server and self._reader.knows(each.server)}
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
        for step in self._run.steps:
            grouped.setdefault(self.server_of(step), {}).setdefault(step.phase, []).append(step)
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
        status = min({step.status for step in steps}, key=_WORST_FIRST.index, default=None)
        alike = [step for step in steps if step.status == status]
        # Of approvals that went well the answer says more than the request; of policies, one that did something.
        telling = next((s for s in reversed(alike) if s.details.get("action", "allow") != "allow"), None)
        chosen = telling or (alike[-1 if phase == "approval" else 0] if alike else None)
        return PhaseCell(phase, len(steps), sum(step.failed for step in steps), self.view(chosen) if chosen else None)
