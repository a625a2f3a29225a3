"""Joins the one-request traces of a client process into runs.

They go to the agent's trace that they set up or served, if there is one. Otherwise there is a run for each connection.
"""

from bisect import bisect_right
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter
from typing import Literal
from zlib import crc32

from msgspec import Struct

from crux_local.runs.connections import OPEN_CONNECTIONS, InferredConnection, is_next_request, likeliest_connections
from crux_local.runs.layers import CLOCK_SLACK, PARALLEL_CALLS, is_name_for
from crux_local.runs.spans import Fact, Span

TRACES_IN_A_RUN = 100
_IDLE = 10 * 60 * 10**9
# Chatter completes a handshake, so it comes right after one.
_CHATTER_DELAY = 2 * 10**9
_FALLBACK_DELAY = 11 * 10**9
# More requests than this on one connection are work of their own, such as polling, and no longer an agent's setup.
_TRACES_IN_SETUP = 20
# This tracer never makes its span the current one, so each request that a tool sends begins a trace.
_LANGCHAIN = "openinference.instrumentation.langchain"
_TOOL_SPANS_IN_A_CUE = 1000

# `served` is a server's side of a handshake; `sent` is any other request, or the writing of one.
# `tool` is a framework's span of a call, whose request is in another trace.
Role = Literal["probe", "connect", "discover", "call", "sent", "served", "chatter", "tool"]


class ToolSpan(Struct, array_like=True, frozen=True, order=True):
    start: int
    end: int
    tool: str


class TraceSummary(Struct, array_like=True):
    """What one process did in one trace. Part of the database format."""

    trace_id: str
    roles: set[Role]
    start: int
    end: int
    # Whether a request is the root of the trace, with no span of the app's around it.
    bare: bool
    # Whether a handshake failed, and whether one named its server.
    failed: bool
    named: bool
    first_id: int | None
    last_id: int | None
    listed: set[str]
    tool: str | None
    # A digest of the session id.
    session: str | None = None
    # In order of start.
    tool_spans: list[ToolSpan] = []

    @property
    def is_agent(self) -> bool:
        """Whether it has a root of the app's own, such as an agent's run, around its requests."""
        return not self.bare and self.roles != {"served"}

    def merge(self, other: "TraceSummary") -> None:
        ids = [each for each in (self.first_id, self.last_id, other.first_id, other.last_id) if each is not None]
        self.first_id, self.last_id = min(ids, default=None), max(ids, default=None)
        self.start, self.end = min(self.start, other.start), max(self.end, other.end)
        self.tool = min(filter(None, (self.tool, other.tool)), default=None)
        self.session = min(filter(None, (self.session, other.session)), default=None)
        if other.tool_spans:
            self.tool_spans = sorted({*self.tool_spans, *other.tool_spans})[:_TOOL_SPANS_IN_A_CUE]
        self.roles |= other.roles
        self.listed |= other.listed
        self.bare |= other.bare
        self.failed |= other.failed
        self.named |= other.named


def _role(fact: Fact, scope: str, *, bare: bool) -> Role | None:
    if fact.layer == "chatter" and fact.request_id is None:
        return "chatter" if bare else None
    if fact.layer == "server":
        return "served" if fact.phase == "connect" else None
    if fact.layer == "framework":
        return "tool" if fact.phase == "call" and scope == _LANGCHAIN else None
    if fact.layer not in ("client", "chatter"):
        return None
    if fact.phase == "connect":
        return "probe" if fact.details and fact.details.get("probe") else "connect"
    return fact.phase if fact.phase == "discover" or fact.phase == "call" else "sent"


def summarize_span(span: Span, fact: Fact, scope: str) -> TraceSummary | None:
    bare = span.parent_id is None
    role = _role(fact, scope, bare=bare)
    if role is None:
        return None
    start = span.start or 0
    end = span.end or start
    return TraceSummary(
        trace_id=span.trace_id,
        roles={role},
        start=start,
        end=end,
        bare=bare and role not in ("served", "tool"),
        failed=role == "connect" and span.status == "error",
        named=role == "connect" and fact.server is not None,
        first_id=fact.request_id,
        last_id=fact.request_id,
        listed=set(fact.names),
        tool=fact.tool,
        session=fact.details.get("session") if fact.details else None,
        tool_spans=[ToolSpan(start, end, fact.tool or "")] if role == "tool" else [],
    )


@dataclass
class _TraceGroup(InferredConnection):
    leader: str = ""
    size: int = 0
    end: int = 0
    handshake_end: int | None = None
    roles: set[Role] = field(default_factory=set)
    enclosed: bool = False
    named: bool = False
    usable: bool = True
    cues: list[TraceSummary] = field(default_factory=list)

    def is_setup_for(self, agent: TraceSummary) -> bool:
        """Whether it only connected and listed, shortly before. The first agent that follows takes it along."""
        is_idle = self.usable and not self.enclosed and "call" not in self.roles and self.roles != {"chatter"}
        return is_idle and self.size <= _TRACES_IN_SETUP and agent.start - self.cues[-1].start < _IDLE

    @property
    def is_unused(self) -> bool:
        return self.roles.isdisjoint(("discover", "call"))

    def has_room_for(self, cue: TraceSummary) -> bool:
        """Cuts go by the traces' own ids where they can, so that a late trace does not move every later cut."""
        last, new = (((each or 1) - 1) // TRACES_IN_A_RUN for each in (self.last_request_id, cue.first_id))
        if new == last + 1 and self.roles.isdisjoint(("probe", "connect")):
            return False
        if self.last_request_id is not None and cue.first_id == self.last_request_id + 1:
            return self.size < TRACES_IN_A_RUN
        # Without request ids to count by, one trace id in fifty may begin a run. Runs then have about a hundred.
        half = TRACES_IN_A_RUN // 2
        may_begin_a_run = self.size >= half and crc32(cue.trace_id.encode()) % half == 0
        return self.size < 3 * TRACES_IN_A_RUN and not may_begin_a_run

    def add(self, cue: TraceSummary) -> None:
        self.saw(cue.last_id, "discover" in cue.roles, cue.listed, cue.session)
        self.cues.append(cue)
        if "connect" in cue.roles or "served" in cue.roles:
            self.handshake_end = cue.end if cue.bare or "served" in cue.roles else cue.start
        if cue.roles & {"probe", "connect", "served"}:
            self.usable = not cue.failed and cue.roles != {"served"}
        self.size += 1
        self.end = max(self.end, cue.end)
        self.roles |= cue.roles
        self.enclosed |= not cue.bare
        self.named |= cue.named


def _choose(groups: list[_TraceGroup], cue: TraceSummary) -> _TraceGroup | None:
    """The group that a bare request belongs to, or None if it starts one."""
    if cue.roles == {"chatter"}:
        shaken = [g for g in groups if g.handshake_end and abs(cue.start - g.handshake_end) < _CHATTER_DELAY]
        return shaken[-1] if shaken else None
    if cue.roles & {"probe", "connect"}:
        last = groups[-1] if groups else None
        other_era = "connect" if "probe" in cue.roles else "probe"
        if last and last.roles - {"served"} == {other_era} and not last.enclosed and not last.named:
            in_time = cue.start - last.end < _FALLBACK_DELAY
            return last if in_time and is_next_request(cue.first_id, last.last_request_id) else None
        return None
    if "served" in cue.roles:
        return None
    usable = [
        group for group in groups if group.usable and cue.start - group.end < _IDLE and group.roles != {"chatter"}
    ]
    is_listing = "discover" in cue.roles
    possible = likeliest_connections(usable, cue.first_id, is_listing, cue.listed or [cue.tool], cue.session)
    # What could be either of two servers' is given to neither. One that was used and left is no rival for a call.
    rivals = [g for g in possible if g.named and (g.names.isdisjoint(cue.listed) if is_listing else g.is_unused)]
    if len(rivals) > 1:
        possible = [group for group in possible if not group.named]
    return possible[-1] if possible else None


def _agent_served(agents: list[TraceSummary], request: TraceSummary) -> TraceSummary | None:
    """The agent that was in a call to the tool while this request was sent. Of several, the one that ended soonest."""
    found: list[tuple[int, str, TraceSummary]] = []
    for agent in agents:
        started = bisect_right(agent.tool_spans, request.start + CLOCK_SLACK, key=attrgetter("start"))
        for call in agent.tool_spans[max(0, started - PARALLEL_CALLS) : started]:
            if request.end <= call.end + CLOCK_SLACK and (not request.tool or is_name_for(call.tool, request.tool)):
                found.append((call.end, agent.trace_id, agent))
    return min(found, key=lambda each: each[:2])[2] if found else None


class _TraceGrouper:
    def __init__(self, earlier_sizes: dict[str, int], agents: list[TraceSummary]) -> None:
        self._earlier_sizes = earlier_sizes
        self._groups: dict[str, _TraceGroup] = {}
        # Those whose requests are in other traces.
        self._agents = [agent for agent in agents if agent.tool_spans]
        self.leaders: dict[str, str] = {}

    def _latest_groups(self) -> list[_TraceGroup]:
        return list(islice(reversed(self._groups.values()), OPEN_CONNECTIONS))[::-1]

    def put(self, cue: TraceSummary, leader: str) -> None:
        if leader not in self._groups:
            self._groups[leader] = _TraceGroup(leader=leader, size=self._earlier_sizes.get(leader, 0))
        self._groups[leader].add(cue)
        self.leaders[cue.trace_id] = leader
        if cue.tool_spans:
            self._agents = [*(agent for agent in self._agents if agent.end >= cue.start), cue]

    def place_agent(self, agent: TraceSummary) -> None:
        setup = [group for group in self._latest_groups() if group.cues and group.is_setup_for(agent)]
        for group in setup:
            del self._groups[group.leader]
        for cue in sorted((cue for group in setup for cue in group.cues), key=attrgetter("start", "trace_id")):
            self.put(cue, agent.trace_id)
        self.put(agent, agent.trace_id)

    def place_request(self, cue: TraceSummary) -> None:
        agent = _agent_served(self._agents, cue) if self._agents else None
        if agent:
            self.put(cue, agent.trace_id)
            return
        chosen = _choose(self._latest_groups(), cue)
        if chosen and chosen.has_room_for(cue):
            self.put(cue, chosen.leader)
            return
        if chosen:
            # The connection goes on in a new run.
            chosen.usable = False
            self._groups[cue.trace_id] = _TraceGroup(
                last_request_id=chosen.last_request_id,
                listed=chosen.listed,
                names=chosen.names,
                session=chosen.session,
                leader=cue.trace_id,
            )
        self.put(cue, cue.trace_id)


def choose_leaders(
    cues: list[tuple[TraceSummary, str | None]],
    since: int,
    earlier_sizes: dict[str, int],
    earlier_leaders: list[TraceSummary],
) -> dict[str, str]:
    """Takes one process's traces in order, each with its present leader. Returns the leaders that change.

    A run takes its id from its leader. Traces that start before `since` stay where they are, unless a later agent
    takes them as its setup. `earlier_leaders` came before the first of these, and `earlier_sizes` has the number of
    traces that each had gathered by then.
    """
    joining = _TraceGrouper(earlier_sizes, earlier_leaders)
    to_place = {cue.trace_id for cue, _ in cues if cue.start >= since}
    present = {}
    for cue, leader in cues:
        # Where a server's span belongs is for its client's process to say.
        if cue.roles == {"served"}:
            joining.put(cue, cue.trace_id)
            continue
        present[cue.trace_id] = leader or cue.trace_id
        if cue.trace_id not in to_place and leader not in to_place:
            joining.put(cue, present[cue.trace_id])
        elif cue.is_agent:
            joining.place_agent(cue)
        else:
            joining.place_request(cue)
    return {trace: joining.leaders[trace] for trace, leader in present.items() if joining.leaders[trace] != leader}
