"""A run's steps, tied to the Catalog and to other runs."""

from datetime import datetime
from operator import attrgetter
from typing import Any, get_args

from msgspec import Struct

from crux_local.runs.approvals import Outcome
from crux_local.runs.diagnosis import Diagnosis, Phase
from crux_local.runs.spans import REPORTED, StepStatus
from crux_local.runs.steps import Step
from crux_local.store import run_queries
from crux_local.views.common import RunLink, milliseconds, moment
from crux_local.views.evidence import ServerState, state_of
from crux_local.views.reader import Reader
from crux_local.views.run_approvals import Approvals
from crux_local.views.run_index import RunIndex

# In the order in which they happen to one call.
PHASES: tuple[Phase, ...] = ("connect", "discover", "policy", "approval", "call", "cleanup")
_WORST_FIRST = (
    *("invalid", "error", "denied", "blocked", "pending", "waiting", "unknown", "running"),
    *("expired", "answered", "approved", "ok"),
)
_INTERNAL = {"stage", "cause", "tool_answered", "took", "service", "fell_back", "probe", "run_name", "session"}
assert set(PHASES) == set(get_args(Phase)) and set(_WORST_FIRST) >= set(get_args(StepStatus))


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
    # What to show in place of `status`, which stays `pending` for a request however it was answered.
    state: str
    # For an approval, the run that asked or answered. For a call, the run that discovered the tool.
    other_run: RunLink | None = None
    # For a request, the status of the answer that counts.
    answer: str | None = None


class PhaseCell(Struct):
    phase: Phase
    count: int
    failures: int
    # The step that went worst.
    step: StepView | None
    # For approvals, what became of each request.
    outcomes: list[Outcome] = []


class ServerRow(Struct):
    server: str | None
    self_reported: bool
    in_catalog: bool
    phases: list[PhaseCell]


class Steps:
    def __init__(self, reader: Reader, index: RunIndex, n: int) -> None:
        self._reader, self._index, self._n = reader, index, n
        self._servers: list[tuple[str, ServerState]] | None = None
        self.approvals = Approvals(reader, index, n)

    def server_of(self, step: Step) -> str | None:
        """Crux names no server on an approval, or on a call that never reached one. The Catalog may know."""
        if step.server or not step.tool or step.inferred:
            return step.server
        if self._servers is None:
            named = {server for _, server, _, _ in self._index.alike if server and self._reader.knows(server)}
            self._servers = [(server, state_of(self._reader, server)) for server in sorted(named, reverse=True)]
        return next((server for server, state in self._servers if state.remote_of(step.tool) is not None), None)

    def state(self, step: Step) -> str:
        outcome = self.approvals.outcome(step)
        if outcome or step.status != "pending":
            return outcome or step.status
        if step.is_framework_call:
            return "waiting"
        # A policy that asked, or a call that was put off, waits only as long as its request does.
        if self.approvals.is_waiting(step.tool, step.fact.ref if step.phase == "call" else None):
            return "waiting"
        return "ok" if step.phase == "policy" else "answered"

    def view(self, step: Step) -> StepView:
        server = self.server_of(step)
        details = step.details and {name: value for name, value in step.details.items() if name not in _INTERNAL}
        is_request = step.phase == "approval" and step.fact.status == "pending"
        view = StepView(
            phase=step.phase,
            status=step.status,
            server=server and self._reader.public_id(server),
            tool=step.tool,
            diagnosis=step.diagnosis,
            remote_name=step.remote,
            self_reported=bool(server and server.startswith(REPORTED)),
            in_catalog=bool(server and self._reader.knows(server)),
            started_at=moment(step.start),
            duration_ms=None if step.end is None else milliseconds(step.end - step.start),
            span=step.node.span.key,
            warnings=step.fact.warnings,
            details=details | {"asks": True} if is_request else details,
            state=self.state(step),
        )
        history = self.approvals.history(step)
        if history:
            other = history.answer if is_request else history.request
            view.answer = other.status if other and is_request else None
            if other and other.run != self._n:
                view.other_run = self._reader.run_links([other.run]).get(other.run)
        elif "discovery_run" in details:
            row = run_queries.find(self._reader.db, details["discovery_run"])
            view.other_run = RunLink.of(row) if row else None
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
        outcomes: list[Outcome | None] = []
        if phase == "approval":
            # A request and its answers count once.
            latest = set(map(id, self.approvals.latest_steps()))
            steps = [step for step in steps if id(step) in latest or not step.fact.ref]
            outcomes = [self.approvals.outcome(step) for step in steps]

        def worst_first(step: Step) -> tuple[int, bool, int]:
            did_nothing = phase == "policy" and step.details.get("action", "allow") == "allow"
            return _WORST_FIRST.index(self.state(step)), did_nothing, step.start

        notable = [step for step in steps if step.status != "ok"]
        if phase in ("policy", "approval"):
            worst = min(steps, key=worst_first, default=None)
        else:
            # This spares a long run from ranking thousands of calls that went well.
            worst = min(notable, key=worst_first) if notable else min(steps, key=attrgetter("start"), default=None)
        return PhaseCell(
            phase=phase,
            count=len(steps),
            failures=sum(step.failed for step in notable),
            step=self.view(worst) if worst else None,
            outcomes=[outcome for outcome in outcomes if outcome],
        )
