"""A run's steps as pages show them, and its table of phases for each server.

Where the spans name no server, the Catalog may: a call goes to the one server that is known to have its tool.
"""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from functools import cache, cached_property
from operator import attrgetter
from typing import Any, get_args

from msgspec import Struct

from crux_local.runs.approvals import ApprovalOutcome
from crux_local.runs.diagnosis import Diagnosis, Phase
from crux_local.runs.problems import is_about_listing
from crux_local.runs.spans import REPORTED, StepStatus
from crux_local.runs.steps import Step, named_servers
from crux_local.store import inference, run_queries
from crux_local.store.inference import CandidateServer
from crux_local.units import to_datetime, to_milliseconds
from crux_local.views.reader import Reader, RunLink
from crux_local.views.run_approvals import RunApprovals
from crux_local.views.run_index import RunIndex

# The phases in the order in which they happen to one call.
PHASES: tuple[Phase, ...] = ("connect", "discover", "policy", "approval", "call", "cleanup")
_STATES_WORST_FIRST = (
    "invalid",
    "error",
    "denied",
    "blocked",
    "pending",
    "waiting",
    "unknown",
    "running",
    "expired",
    "answered",
    "approved",
    "ok",
)
assert set(PHASES) == set(get_args(Phase))
assert set(_STATES_WORST_FIRST) >= set(get_args(StepStatus))
# These details only serve to assemble the run, and are not shown.
_INTERNAL_DETAILS = {
    "cause",
    "fell_back",
    "probe",
    "run_name",
    "service",
    "session",
    "stage",
    "took",
    "tool_answered",
    "tool_kind",
    "unreported",
}
_NAMES_IN_A_NOTE = 4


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
    # For a request for approval, the status of the answer that counts.
    answer: str | None = None
    # True when no span names the server, and it is the one that the Catalog knows to have the tool.
    server_inferred: bool = False
    # False for a framework's call with no sign of MCP, such as a call to a local function.
    is_mcp: bool = True
    # True when it reads as ok, but its spans would not show every failure.
    unconfirmed: bool = False

    @property
    def server_label(self) -> str | None:
        """The server as plain text, with a note if it is inferred or the call is not known to be MCP."""
        if self.server_inferred:
            return f"{self.server} (inferred)"
        return self.server if self.is_mcp else "(not known to be MCP)"


class PhaseCell(Struct):
    """The steps of one server in one phase."""

    phase: Phase
    count: int
    failures: int
    # The step that went worst.
    step: StepView | None
    # For approvals, what became of each request.
    outcomes: list[ApprovalOutcome] = []


class UnassignedTool(Struct):
    """A tool that was called, and that the Catalog gives to no single server."""

    tool: str
    # The servers that have a tool of that name: none, or several.
    servers: list[str]


class ServerRow(Struct):
    """A row of the table of phases."""

    server: str | None
    self_reported: bool
    in_catalog: bool
    phases: list[PhaseCell]
    server_inferred: bool = False
    is_mcp: bool = True
    unassigned_tools: list[UnassignedTool] = []

    @property
    def name(self) -> str:
        if self.server:
            return self.server
        return "not named" if self.is_mcp else "not known to be MCP"

    @property
    def label(self) -> str:
        """The name as plain text, with a note if it is self-reported or inferred."""
        label = self.name
        if self.self_reported:
            label += " (self-reported)"
        if self.server_inferred:
            label += " (inferred)"
        return label

    @property
    def notes(self) -> list[str]:
        """Why the row's calls have no server, and what would give them one."""
        tools_by_servers: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for each in self.unassigned_tools:
            tools_by_servers[tuple(map(_without_backticks, each.servers))].append(_without_backticks(each.tool))
        return [
            _describe_unassigned(tools, servers, is_mcp=self.is_mcp)
            for servers, tools in sorted(tools_by_servers.items())
        ]


class RunSteps:
    """Makes the views of one run's steps."""

    def __init__(self, reader: Reader, index: RunIndex, run_number: int) -> None:
        self._reader = reader
        self._index = index
        self._run_number = run_number
        self._inferred = _InferredServers(reader, index.run.steps)
        self.approvals = RunApprovals(reader, index, run_number)

    def find_server(self, step: Step) -> str | None:
        return step.server or self._inferred.find_server(step)

    def find_remote_name(self, step: Step) -> str | None:
        candidate = self._inferred.find_only_candidate(step)
        return candidate.remote_name if candidate else step.remote

    def state(self, step: Step) -> str:
        """The step's status or, if it asked for approval or waited for it, what has come of that since."""
        outcome = self.approvals.outcome(step)
        if outcome:
            return outcome
        if step.status != "pending":
            return step.status
        if step.is_framework_call:
            return "waiting"
        # A policy that asked, or a call that was put off, waits only as long as its request does.
        if self.approvals.is_waiting(step.tool, step.fact.ref if step.phase == "call" else None):
            return "waiting"
        return "ok" if step.phase == "policy" else "answered"

    def view(self, step: Step) -> StepView:
        server = self.find_server(step)
        details = {name: value for name, value in step.details.items() if name not in _INTERNAL_DETAILS}
        is_request = step.phase == "approval" and step.fact.status == "pending"
        if is_request:
            details["asks"] = True
        view = StepView(
            phase=step.phase,
            status=step.status,
            server=server and self._reader.public_id(server),
            tool=step.tool,
            diagnosis=step.diagnosis,
            remote_name=self.find_remote_name(step),
            self_reported=bool(server and server.startswith(REPORTED)),
            in_catalog=bool(server and self._reader.knows(server)),
            started_at=to_datetime(step.start),
            duration_ms=None if step.end is None else to_milliseconds(step.end - step.start),
            span=step.node.span.key,
            warnings=step.fact.warnings,
            details=details,
            state=self.state(step),
            server_inferred=server is not None and step.server is None,
            is_mcp=server is not None or step.tool_kind == "mcp",
            unconfirmed=step.is_unconfirmed,
        )
        history = self.approvals.history(step)
        if history:
            other = history.answer if is_request else history.request
            if other and is_request:
                view.answer = other.status
            if other and other.run != self._run_number:
                view.other_run = self._reader.run_links([other.run]).get(other.run)
        elif "discovery_run" in details:
            row = run_queries.find(self._reader.db, details["discovery_run"])
            view.other_run = RunLink.from_row(row) if row else None
        return view

    def server_rows(self) -> list[ServerRow]:
        """A row for each server, then one for MCP steps without a server, then one for calls that may be local."""
        groups_by_row: dict[tuple[str | None, bool], list[list[Step]]] = defaultdict(list)
        for group in self._index.step_groups:
            server = self.find_server(group[0])
            is_mcp = server is not None or group[0].tool_kind == "mcp"
            groups_by_row[server, is_mcp].append(group)
        rows = [self._row(server, groups, is_mcp=is_mcp) for (server, is_mcp), groups in groups_by_row.items()]
        return sorted(rows, key=lambda row: (row.server is None, not row.is_mcp))

    def _row(self, server: str | None, groups: list[list[Step]], *, is_mcp: bool) -> ServerRow:
        steps_by_phase: dict[Phase, list[Step]] = {phase: [] for phase in PHASES}
        for group in groups:
            steps_by_phase[group[0].phase] += group
        examples = [group[0] for group in groups]
        return ServerRow(
            server=server and self._reader.public_id(server),
            self_reported=bool(server and server.startswith(REPORTED)),
            in_catalog=bool(server and self._reader.knows(server)),
            phases=[self._cell(phase, steps) for phase, steps in steps_by_phase.items()],
            server_inferred=server is not None and any(step.inferred and not step.server for step in examples),
            is_mcp=is_mcp,
            unassigned_tools=[] if server else self._inferred.unassigned_tools(examples),
        )

    def _cell(self, phase: Phase, steps: list[Step]) -> PhaseCell:
        outcomes: list[ApprovalOutcome] = []
        if phase == "approval":
            # A request and its answers count once.
            latest = set(self.approvals.latest_steps)
            steps = [step for step in steps if step in latest or not step.fact.ref]
            outcomes = list(filter(None, map(self.approvals.outcome, steps)))

        not_ok = [step for step in steps if step.status != "ok"]
        if phase in ("policy", "approval"):
            worst = min(steps, key=self._worst_first, default=None)
        elif not_ok:
            worst = min(not_ok, key=self._worst_first)
        else:
            # This spares a long run from ranking thousands of calls that went well.
            worst = min(steps, key=attrgetter("start"), default=None)
        return PhaseCell(
            phase=phase,
            count=len(steps),
            failures=sum(step.failed for step in not_ok),
            step=self.view(worst) if worst else None,
            outcomes=outcomes,
        )

    def _worst_first(self, step: Step) -> tuple[int, ...]:
        """A sort key. Of policies that ended alike, one that did something comes before one that only allowed."""
        only_allowed = step.phase == "policy" and step.details.get("action", "allow") == "allow"
        return _STATES_WORST_FIRST.index(self.state(step)), only_allowed, is_about_listing(step), step.start


class _InferredServers:
    """Asks the Catalog for the servers of the steps whose spans name none."""

    def __init__(self, reader: Reader, steps: list[Step]) -> None:
        self._reader = reader
        self._steps = steps
        self._candidates = cache(self._find_candidates)

    def _find_candidates(self, tool: str, *, within_run: bool) -> list[CandidateServer]:
        return inference.candidates(self._reader.db, tool, named_servers(self._steps) if within_run else None)

    def find_only_candidate(self, step: Step) -> CandidateServer | None:
        tool = step.infer_by
        if not tool:
            return None
        # A Crux runtime names every server that it uses somewhere in the run.
        found = self._candidates(tool, within_run=not step.inferred)
        return found[0] if len(found) == 1 else None

    def find_server(self, step: Step) -> str | None:
        if step.infer_by == "" and step.phase != "call":
            return self._server_by_connection.get(step.connection)
        candidate = self.find_only_candidate(step)
        return candidate.server if candidate else None

    @cached_property
    def _server_by_connection(self) -> dict[int | None, str | None]:
        tools = inference.first_tools(self._steps)
        return {connection: inference.server_of_tools(self._reader.db, names) for connection, names in tools.items()}

    def unassigned_tools(self, steps_without_server: list[Step]) -> list[UnassignedTool]:
        tools = dict.fromkeys(step.infer_by for step in steps_without_server if step.inferred)
        unassigned = []
        for tool in filter(None, tools):
            candidates = self._candidates(tool, within_run=False)
            unassigned.append(UnassignedTool(tool, [self._reader.public_id(each.server) for each in candidates]))
        return unassigned


def _describe_unassigned(tools: Sequence[str], servers: Sequence[str], *, is_mcp: bool) -> str:
    if servers:
        return (
            f"{_join_names(tools, 'and')} could be on {_join_names(servers, 'or')}. "
            "`crux discover` would settle it if that is out of date. "
            f"Otherwise have the app prefix each server's tools, as in {servers[0]}_{tools[0]}."
        )
    condition = "" if is_mcp else "If an MCP server does, "
    return f"No server in the Catalog has {_join_names(tools, 'or')}. {condition}`crux discover` would settle which."


def _without_backticks(name: str) -> str:
    """A page shows what is between backticks as a command, which no outside name may pass for."""
    return name.replace("`", "'")


def _join_names(names: Sequence[str], conjunction: str) -> str:
    if len(names) > _NAMES_IN_A_NOTE + 1:
        names = [*names[:_NAMES_IN_A_NOTE], f"{len(names) - _NAMES_IN_A_NOTE} more"]
    return f"{', '.join(names[:-1])} {conjunction} {names[-1]}" if len(names) > 1 else names[0]
