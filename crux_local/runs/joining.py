"""Joins the one-request traces of a client process into runs.

An MCP SDK with no span of the app's around it begins a new trace for each request. Such a trace goes to the agent's
trace that it set up or served, if there is one. Otherwise there is a run for each connection. The trace that gives a
run its id is the *leader* of the others.
"""

from bisect import bisect_right
from collections import deque
from itertools import islice
from operator import attrgetter
from typing import Literal
from zlib import crc32

from msgspec import Struct, field

from crux_local.runs.connections import OPEN_CONNECTIONS, InferredConnection, is_next_request, likeliest_connections
from crux_local.runs.layers import CLOCK_SLACK_NS, PARALLEL_CALLS, is_name_for
from crux_local.runs.spans import Fact, Span

TRACES_IN_A_RUN = 100
# A connection that has been idle for this long takes no more requests.
_IDLE_NS = 10 * 60 * 10**9
# The notification that completes a handshake comes within this time of it.
_NOTIFICATION_DELAY_NS = 2 * 10**9
# A client whose probe gets no answer tries the other protocol era's handshake within this time.
_FALLBACK_DELAY_NS = 11 * 10**9
# More requests than this on one connection are work of their own, such as polling, and no longer an agent's setup.
_TRACES_IN_SETUP = 20
_TOOL_SPANS_IN_A_SUMMARY = 1000
# This instrumentation never makes its span the current one, so each request that a tool sends begins a trace.
_LANGCHAIN = "openinference.instrumentation.langchain"

# What a span did. These values are stored.
#   `probe`, `connect`  the handshake of the newer and of the older protocol era
#   `discover`, `call`  a request to list tools, and to call one
#   `sent`              any other request, or the writing of one
#   `served`            a server's side of a handshake
#   `chatter`           a notification
#   `tool`              a framework's span of a call, whose request is in another trace
Role = Literal["probe", "connect", "discover", "call", "sent", "served", "chatter", "tool"]
_HANDSHAKES = frozenset({"probe", "connect"})
_HANDSHAKES_OF_EITHER_SIDE = _HANDSHAKES | {"served"}
_ONLY_SERVED = frozenset({"served"})
_ONLY_NOTIFICATIONS = frozenset({"chatter"})


class ToolSpan(Struct, array_like=True, frozen=True, order=True, gc=False):
    start: int
    end: int
    tool: str


class TraceSummary(Struct, array_like=True, gc=False):
    """What one process did in one trace. The order of its fields is part of the database format."""

    trace_id: str
    roles: set[Role]
    start: int
    end: int
    # Whether a request is the root of the trace, with no span of the app's around it.
    is_bare: bool
    handshake_failed: bool
    names_its_server: bool
    first_request_id: int | None
    last_request_id: int | None
    listed_tools: set[str]
    called_tool: str | None
    # A digest of the session id.
    session: str | None = None
    # In order of start.
    tool_spans: list[ToolSpan] = []

    def merge(self, other: "TraceSummary") -> None:
        """Adds another part of the same trace. The result does not depend on which part came first."""
        ids = (self.first_request_id, self.last_request_id, other.first_request_id, other.last_request_id)
        known_ids = [each for each in ids if each is not None]
        self.first_request_id = min(known_ids, default=None)
        self.last_request_id = max(known_ids, default=None)
        self.start = min(self.start, other.start)
        self.end = max(self.end, other.end)
        self.called_tool = min(filter(None, (self.called_tool, other.called_tool)), default=None)
        self.session = min(filter(None, (self.session, other.session)), default=None)
        if other.tool_spans:
            self.tool_spans = sorted({*self.tool_spans, *other.tool_spans})[:_TOOL_SPANS_IN_A_SUMMARY]
        self.roles |= other.roles
        self.listed_tools |= other.listed_tools
        self.is_bare |= other.is_bare
        self.handshake_failed |= other.handshake_failed
        self.names_its_server |= other.names_its_server


def summarize_span(span: Span, fact: Fact, scope: str) -> TraceSummary | None:
    """The summary of a trace that has only this span, or None if the span has no bearing on joining."""
    has_no_parent = span.parent_id is None
    role = _find_role(fact, scope, has_no_parent=has_no_parent)
    if role is None:
        return None
    start = span.start or 0
    end = span.end or start
    return TraceSummary(
        trace_id=span.trace_id,
        roles={role},
        start=start,
        end=end,
        is_bare=has_no_parent and role != "served" and role != "tool",
        handshake_failed=role == "connect" and span.status == "error",
        names_its_server=role == "connect" and fact.server is not None,
        first_request_id=fact.request_id,
        last_request_id=fact.request_id,
        listed_tools=set(fact.names),
        called_tool=fact.tool,
        session=fact.details.get("session") if fact.details else None,
        tool_spans=[ToolSpan(start, end, fact.tool or "")] if role == "tool" else [],
    )


def _find_role(fact: Fact, scope: str, *, has_no_parent: bool) -> Role | None:
    layer = fact.layer
    phase = fact.phase
    if layer == "chatter" and fact.request_id is None:
        return "chatter" if has_no_parent else None
    if layer == "client" or layer == "chatter":
        if phase == "call" or phase == "discover":
            return phase
        if phase != "connect":
            return "sent"
        return "probe" if fact.details and fact.details.get("probe") else "connect"
    if layer == "server" and phase == "connect":
        return "served"
    if layer == "framework" and phase == "call" and scope == _LANGCHAIN:
        return "tool"
    return None


def choose_leaders(
    traces: list[tuple[TraceSummary, str | None]],
    since: int,
    earlier_sizes: dict[str, int],
    earlier_leaders: list[TraceSummary],
) -> dict[str, str]:
    """Takes one process's traces in order, each with its present leader. Returns the leaders that change.

    Traces that start before `since` stay where they are, unless a later agent takes them as its setup.
    `earlier_leaders` came before the first of these traces, and `earlier_sizes` has the number of traces that each of
    them had gathered by then.
    """
    grouper = _TraceGrouper(earlier_sizes, earlier_leaders)
    to_place = {trace.trace_id for trace, _ in traces if trace.start >= since}
    present_leaders = {}
    for trace, leader in traces:
        trace_id = trace.trace_id
        if trace.roles == _ONLY_SERVED:
            # The client's process decides where a server's span belongs.
            grouper.put(trace, trace_id)
            continue
        present_leaders[trace_id] = leader or trace_id
        if trace_id not in to_place and leader not in to_place:
            grouper.put(trace, leader or trace_id)
        elif trace.is_bare:
            grouper.place_request(trace)
        else:
            grouper.place_agent(trace)
    chosen = grouper.leaders
    return {trace_id: chosen[trace_id] for trace_id, leader in present_leaders.items() if chosen[trace_id] != leader}


class _TraceGroup(InferredConnection):
    """The traces that have one leader."""

    leader: str = ""
    traces: list[TraceSummary] = field(default_factory=list)
    # This also counts the traces that came before those in `traces`.
    size: int = 0
    end: int = 0
    handshake_end: int | None = None
    roles: set[Role] = field(default_factory=set)
    # Whether any of its requests has a span of the app's around it.
    has_agent: bool = False
    names_its_server: bool = False
    # False after a failed handshake, and once the connection has gone on in a new run.
    is_open: bool = True

    def add(self, trace: TraceSummary) -> None:
        roles = trace.roles
        self.traces.append(trace)
        self.size += 1
        self.roles |= roles
        if trace.end > self.end:
            self.end = trace.end
        if not trace.is_bare:
            self.has_agent = True
        self.add_request(trace.last_request_id, trace.session)
        if "discover" in roles:
            self.add_listing(trace.listed_tools)
        if not roles.isdisjoint(_HANDSHAKES_OF_EITHER_SIDE):
            self._add_handshake(trace)

    def _add_handshake(self, trace: TraceSummary) -> None:
        self.is_open = not trace.handshake_failed and trace.roles != _ONLY_SERVED
        self.names_its_server |= trace.names_its_server
        if "served" in trace.roles:
            self.handshake_end = trace.end
        elif "connect" in trace.roles:
            # An agent's trace ends long after its handshake, which is usually the first thing in it.
            self.handshake_end = trace.end if trace.is_bare else trace.start

    def can_carry(self, request: TraceSummary) -> bool:
        return self.is_open and request.start - self.end < _IDLE_NS and self.roles != _ONLY_NOTIFICATIONS

    def has_room_for(self, request: TraceSummary) -> bool:
        """Runs are cut by the traces' own ids where they can be, so that a late trace does not move every later cut."""
        last_id = self.last_request_id
        new_id = request.first_request_id
        # Requests 1 to 100 are the first hundred, and 101 begins the next.
        begins_next_hundred = ((new_id or 1) - 1) // TRACES_IN_A_RUN == ((last_id or 1) - 1) // TRACES_IN_A_RUN + 1
        if begins_next_hundred and self.roles.isdisjoint(_HANDSHAKES):
            return False
        if last_id is not None and new_id == last_id + 1:
            return self.size < TRACES_IN_A_RUN
        # Without request ids to count by, one trace id in fifty may begin a run. Runs then have about a hundred.
        half = TRACES_IN_A_RUN // 2
        may_begin_a_run = self.size >= half and crc32(request.trace_id.encode()) % half == 0
        return self.size < 3 * TRACES_IN_A_RUN and not may_begin_a_run

    def is_setup_for(self, agent: TraceSummary) -> bool:
        """Whether it only connected and listed, shortly before the agent began."""
        if not self.is_open or self.has_agent or "call" in self.roles or self.roles == _ONLY_NOTIFICATIONS:
            return False
        return self.size <= _TRACES_IN_SETUP and agent.start - self.traces[-1].start < _IDLE_NS

    def awaits_fallback(self, handshake: TraceSummary) -> bool:
        """Whether all it has is the other protocol era's handshake, which this one follows."""
        other_era = "connect" if "probe" in handshake.roles else "probe"
        if self.roles - _ONLY_SERVED != {other_era} or self.has_agent or self.names_its_server:
            return False
        is_in_time = handshake.start - self.end < _FALLBACK_DELAY_NS
        return is_in_time and is_next_request(handshake.first_request_id, self.last_request_id)

    def could_be_meant_by(self, request: TraceSummary) -> bool:
        """Whether it is a named server's connection that could as well have carried the request as any other."""
        if not self.names_its_server:
            return False
        if "discover" in request.roles:
            return self.tool_names.isdisjoint(request.listed_tools)
        # An app that has already used a connection and then opened another is taken to have left the first.
        return "discover" not in self.roles and "call" not in self.roles


class _TraceGrouper:
    """Gives each trace a leader. It must be given the traces in order of start."""

    def __init__(self, earlier_sizes: dict[str, int], earlier_leaders: list[TraceSummary]) -> None:
        self.leaders: dict[str, str] = {}
        self._earlier_sizes = earlier_sizes
        self._groups: dict[str, _TraceGroup] = {}
        # The last of `_groups`, oldest first. Only these can gain a request.
        self._recent: deque[_TraceGroup] = deque(maxlen=OPEN_CONNECTIONS)
        # The agents whose tools send their requests in other traces.
        self._agents = [agent for agent in earlier_leaders if agent.tool_spans]

    def put(self, trace: TraceSummary, leader: str) -> None:
        group = self._groups.get(leader)
        if group is None:
            group = _TraceGroup(leader=leader, size=self._earlier_sizes.get(leader, 0))
            self._groups[leader] = group
            self._recent.append(group)
        group.add(trace)
        self.leaders[trace.trace_id] = leader
        if trace.tool_spans:
            self._agents = [agent for agent in self._agents if agent.end >= trace.start]
            self._agents.append(trace)

    def place_agent(self, agent: TraceSummary) -> None:
        """An agent leads its own run, and takes along the connections that were set up before it."""
        setup = [group for group in self._recent if group.is_setup_for(agent)]
        if setup:
            for group in setup:
                del self._groups[group.leader]
            self._refresh_recent()
            setup_traces = [trace for group in setup for trace in group.traces]
            for trace in sorted(setup_traces, key=attrgetter("start", "trace_id")):
                self.put(trace, agent.trace_id)
        self.put(agent, agent.trace_id)

    def place_request(self, request: TraceSummary) -> None:
        agent = _find_calling_agent(self._agents, request) if self._agents else None
        if agent:
            self.put(request, agent.trace_id)
            return
        group = self._find_group(request)
        if group and group.has_room_for(request):
            self.put(request, group.leader)
            return
        if group:
            self._continue_in_new_run(group, leader=request.trace_id)
        self.put(request, request.trace_id)

    def _continue_in_new_run(self, full: _TraceGroup, leader: str) -> None:
        full.is_open = False
        self._groups[leader] = _TraceGroup(
            last_request_id=full.last_request_id,
            has_listed=full.has_listed,
            tool_names=full.tool_names,
            session=full.session,
            leader=leader,
        )
        self._refresh_recent()

    def _refresh_recent(self) -> None:
        self._recent.clear()
        self._recent.extendleft(islice(reversed(self._groups.values()), OPEN_CONNECTIONS))

    def _find_group(self, request: TraceSummary) -> _TraceGroup | None:
        """The group that a bare request belongs to, or None if it starts one."""
        roles = request.roles
        if not roles.isdisjoint(_HANDSHAKES):
            is_fallback = self._recent and self._recent[-1].awaits_fallback(request)
            return self._recent[-1] if is_fallback else None
        if roles == _ONLY_NOTIFICATIONS:
            for group in reversed(self._recent):
                if group.handshake_end and abs(request.start - group.handshake_end) < _NOTIFICATION_DELAY_NS:
                    return group
            return None
        if "served" in roles:
            return None

        if request.first_request_id is not None and not request.session:
            # Usually just one connection is due this request id, which spares the comparison below.
            previous_id = request.first_request_id - 1
            due = [group for group in self._recent if group.last_request_id == previous_id]
            if len(due) == 1 and due[0].can_carry(request):
                return due[0]
        possible = likeliest_connections(
            [group for group in self._recent if group.can_carry(request)],
            request_id=request.first_request_id,
            is_listing="discover" in roles,
            tools=request.listed_tools or [request.called_tool],
            session=request.session,
        )
        # A request that could have gone to either of two named servers is given to neither.
        if len(possible) > 1 and sum(group.could_be_meant_by(request) for group in possible) > 1:
            possible = [group for group in possible if not group.names_its_server]
        return possible[-1] if possible else None


def _find_calling_agent(agents: list[TraceSummary], request: TraceSummary) -> TraceSummary | None:
    """The agent that was calling the tool while this request was sent. Of several, the one whose call ended first."""
    call_ends: list[tuple[int, TraceSummary]] = []
    for agent in agents:
        started = bisect_right(agent.tool_spans, request.start + CLOCK_SLACK_NS, key=attrgetter("start"))
        for call in agent.tool_spans[max(0, started - PARALLEL_CALLS) : started]:
            ended_in_time = request.end <= call.end + CLOCK_SLACK_NS
            if ended_in_time and (not request.called_tool or is_name_for(call.tool, request.called_tool)):
                call_ends.append((call.end, agent))
    if not call_ends:
        return None
    _, agent = min(call_ends, key=lambda pair: (pair[0], pair[1].trace_id))
    return agent
