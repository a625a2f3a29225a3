"""A run's steps, tied to the Catalog and to other runs."""

from datetime import datetime
from functools import cache, cached_property
from operator import attrgetter
from typing import Any, get_args

from msgspec import Struct

from crux_local.runs.approvals import ApprovalOutcome
from crux_local.runs.diagnosis import Diagnosis, Phase
from crux_local.runs.spans import REPORTED, StepStatus
from crux_local.runs.steps import Step, named_servers
from crux_local.store import inference, run_queries
from crux_local.store.inference import CandidateServer
from crux_local.units import to_datetime, to_milliseconds
from crux_local.views.reader import Reader, RunLink
from crux_local.views.run_approvals import RunApprovals
from crux_local.views.run_index import RunIndex

# The servers of a run's steps where the spans name none, as far as the Catalog can tell.

_SHOWN = 4


class UnassignedTool(Struct):
    """A tool that was called, and that the Catalog gives to no single server."""

    tool: str
    # Those that have a tool of that name: none, or several.
    servers: list[str]


def _listed(names: list[str], last_word: str) -> str:
    shown = names if len(names) <= _SHOWN + 1 else [*names[:_SHOWN], f"{len(names) - _SHOWN} more"]
    return f"{', '.join(shown[:-1])} {last_word} {shown[-1]}" if len(shown) > 1 else shown[0]


def _describe_unassigned(undecided: list[UnassignedTool], *, is_mcp: bool) -> list[str]:
    """Why these calls have no server, and what would give them one."""
    by_servers: dict[tuple[str, ...], list[str]] = {}
    for each in undecided:
        # A page shows what is between backticks as a command, which no outside name may pass for.
        tool, *names = (name.replace("`", "'") for name in (each.tool, *each.servers))
        by_servers.setdefault(tuple(names), []).append(tool)
    notes = []
    for servers, tools in sorted(by_servers.items()):
        if servers:
            finding = f"{_listed(tools, 'and')} could be on {_listed(list(servers), 'or')}."
            advice = (
                "`crux discover` would settle it if that is out of date. "
                f"Otherwise have the app prefix each server's tools, as in {servers[0]}_{tools[0]}."
            )
        else:
            finding = f"No server in the Catalog has {_listed(tools, 'or')}."
            advice = ("" if is_mcp else "If an MCP server does, ") + "`crux discover` would settle which."
        notes.append(f"{finding} {advice}")
    return notes


class InferredServers:
    def __init__(self, reader: Reader, steps: list[Step]) -> None:
        self._reader, self._steps = reader, steps
        self._candidates = cache(self._find)

    def _find(self, name: str, is_runtime: bool = False) -> list[CandidateServer]:
        return inference.candidates(self._reader.db, name, named_servers(self._steps) if is_runtime else None)

    def _only(self, name: str, is_runtime: bool = False) -> CandidateServer | None:
        found = self._candidates(name, is_runtime)
        return found[0] if len(found) == 1 else None

    def tool_of(self, step: Step) -> CandidateServer | None:
        return self._only(step.infer_by, is_runtime=not step.inferred) if step.infer_by else None

    @cached_property
    def _of_connections(self) -> dict[int | None, str | None]:
        tools = inference.first_tools(self._steps)
        return {connection: inference.server_of_tools(self._reader.db, names) for connection, names in tools.items()}

    def server_of(self, step: Step) -> str | None:
        if step.infer_by == "" and step.phase != "call":
            return self._of_connections.get(step.connection)
        tool = self.tool_of(step)
        return tool.server if tool else None

    def undecided(self, calls: list[Step]) -> list[UnassignedTool]:
        """Takes calls that have no server."""
        names = dict.fromkeys(call.infer_by for call in calls if call.inferred)
        return [
            UnassignedTool(name, [self._reader.public_id(each.server) for each in self._candidates(name, False)])
            for name in names
            if name
        ]


# In the order in which they happen to one call.
PHASES: tuple[Phase, ...] = ("connect", "discover", "policy", "approval", "call", "cleanup")
_WORST_FIRST = (
    *("invalid", "error", "denied", "blocked", "pending", "waiting", "unknown", "running"),
    *("expired", "answered", "approved", "ok"),
)
_INTERNAL = {
    *("stage", "cause", "tool_answered", "took", "service", "fell_back", "probe", "run_name"),
    *("session", "tool_kind", "unreported"),
}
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
    # True when no span names the server, and it is the one that the Catalog knows to have the tool.
    server_inferred: bool = False
    # False for a framework's call with no sign of MCP, such as one to a local function.
    is_mcp: bool = True
    # True when it reads as ok, but its spans would not show every failure.
    unconfirmed: bool = False

    @property
    def server_label(self) -> str | None:
        """For plain text."""
        if self.server_inferred:
            return f"{self.server} (inferred)"
        return self.server if self.is_mcp else "(not known to be MCP)"


class PhaseCell(Struct):
    phase: Phase
    count: int
    failures: int
    # The step that went worst.
    step: StepView | None
    # For approvals, what became of each request.
    outcomes: list[ApprovalOutcome] = []


class ServerRow(Struct):
    server: str | None
    self_reported: bool
    in_catalog: bool
    phases: list[PhaseCell]
    server_inferred: bool = False
    is_mcp: bool = True
    undecided: list[UnassignedTool] = []

    @property
    def name(self) -> str:
        return self.server or ("not named" if self.is_mcp else "not known to be MCP")

    @property
    def label(self) -> str:
        """For plain text."""
        return self.name + " (self-reported)" * self.self_reported + " (inferred)" * self.server_inferred

    @property
    def notes(self) -> list[str]:
        return _describe_unassigned(self.undecided, is_mcp=self.is_mcp)


class RunSteps:
    def __init__(self, reader: Reader, index: RunIndex, n: int) -> None:
        self._reader, self._index, self._n = reader, index, n
        self._inferred = InferredServers(reader, index.run.steps)
        self.approvals = RunApprovals(reader, index, n)

    def server_of(self, step: Step) -> str | None:
        return step.server or self._inferred.server_of(step)

    def remote_of(self, step: Step) -> str | None:
        tool = self._inferred.tool_of(step)
        return tool.remote_name if tool else step.remote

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
            remote_name=self.remote_of(step),
            self_reported=bool(server and server.startswith(REPORTED)),
            in_catalog=bool(server and self._reader.knows(server)),
            started_at=to_datetime(step.start),
            duration_ms=None if step.end is None else to_milliseconds(step.end - step.start),
            span=step.node.span.key,
            warnings=step.fact.warnings,
            details=details | {"asks": True} if is_request else details,
            state=self.state(step),
            server_inferred=server is not None and step.server is None,
            is_mcp=server is not None or step.tool_kind == "mcp",
            unconfirmed=step.is_unconfirmed,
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
        grouped: dict[tuple[str | None, bool], list[list[Step]]] = {}
        for alike in self._index.alike.values():
            server = self.server_of(alike[0])
            grouped.setdefault((server, server is not None or alike[0].tool_kind == "mcp"), []).append(alike)
        rows = [self._row(server, is_mcp, groups) for (server, is_mcp), groups in grouped.items()]
        return sorted(rows, key=lambda row: (row.server is None, not row.is_mcp))

    def _row(self, server: str | None, is_mcp: bool, groups: list[list[Step]]) -> ServerRow:
        phases: dict[Phase, list[Step]] = {phase: [] for phase in PHASES}
        for alike in groups:
            phases[alike[0].phase] += alike
        firsts = [alike[0] for alike in groups]
        return ServerRow(
            server=server and self._reader.public_id(server),
            self_reported=bool(server and server.startswith(REPORTED)),
            in_catalog=bool(server and self._reader.knows(server)),
            phases=[self._cell(phase, steps) for phase, steps in phases.items()],
            server_inferred=server is not None and any(step.inferred and not step.server for step in firsts),
            is_mcp=is_mcp,
            undecided=[] if server else self._inferred.undecided(firsts),
        )

    def _cell(self, phase: Phase, steps: list[Step]) -> PhaseCell:
        outcomes: list[ApprovalOutcome | None] = []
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
