"""Joins the one-request traces of a client process into runs, one for each connection."""

from dataclasses import dataclass, field
from itertools import islice
from typing import Literal
from zlib import crc32

from msgspec import Struct

from crux_local.runs.connections import OPEN_CONNECTIONS, Connection, candidates, follows
from crux_local.runs.spans import Fact, Span

TRACES_IN_A_RUN = 100
_IDLE = 10 * 60 * 10**9
# Chatter completes a handshake, so it comes right after one.
_CHATTER_DELAY = 2 * 10**9
_FALLBACK_DELAY = 11 * 10**9

# `served` is a server's side of a handshake; `sent` is any other request, or the writing of one.
Role = Literal["probe", "connect", "discover", "call", "sent", "served", "chatter"]


class Cue(Struct, array_like=True):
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

    def merge(self, other: "Cue") -> None:
        ids = [each for each in (self.first_id, self.last_id, other.first_id, other.last_id) if each is not None]
        self.first_id, self.last_id = min(ids, default=None), max(ids, default=None)
        self.start, self.end = min(self.start, other.start), max(self.end, other.end)
        self.tool = min(filter(None, (self.tool, other.tool)), default=None)
        self.roles |= other.roles
        self.listed |= other.listed
        self.bare |= other.bare
        self.failed |= other.failed
        self.named |= other.named


def cue_of(span: Span, fact: Fact) -> Cue | None:
    bare = span.parent_id is None
    role: Role
    if fact.layer == "chatter" and fact.request_id is None:
        if not bare:
            return None
        role = "chatter"
    elif fact.layer == "server" and fact.phase == "connect":
        role = "served"
    elif fact.layer not in ("client", "chatter"):
        return None
    elif fact.phase == "connect":
        role = "probe" if fact.details and fact.details.get("probe") else "connect"
    else:
        role = fact.phase if fact.phase == "discover" or fact.phase == "call" else "sent"
    start = span.start or 0
    return Cue(
        span.trace_id, {role}, start, span.end or start, bare and role != "served",
        role == "connect" and span.status == "error", role == "connect" and fact.server is not None,
        fact.request_id, fact.request_id, set(fact.names), fact.tool,
    )  # fmt: skip


@dataclass
class _Group(Connection):
    leader: str = ""
    size: int = 0
    end: int = 0
    handshake_end: int | None = None
    roles: set[Role] = field(default_factory=set)
    enclosed: bool = False
    named: bool = False
    usable: bool = True

    @property
    def is_unused(self) -> bool:
        return self.roles.isdisjoint(("discover", "call"))

    def has_room_for(self, cue: Cue) -> bool:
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

    def add(self, cue: Cue) -> None:
        self.saw(cue.last_id, "discover" in cue.roles, cue.listed)
        if "connect" in cue.roles or "served" in cue.roles:
            self.handshake_end = cue.end if cue.bare or "served" in cue.roles else cue.start
        if cue.roles & {"probe", "connect", "served"}:
            self.usable = not cue.failed and cue.roles != {"served"}
        self.size += 1
        self.end = max(self.end, cue.end)
        self.roles |= cue.roles
        self.enclosed |= not cue.bare
        self.named |= cue.named


def _choose(groups: list[_Group], cue: Cue) -> _Group | None:
    """The group that a trace belongs to, or None if it starts one."""
    if cue.roles == {"chatter"}:
        shaken = [g for g in groups if g.handshake_end and abs(cue.start - g.handshake_end) < _CHATTER_DELAY]
        return shaken[-1] if shaken else None
    if cue.roles & {"probe", "connect"}:
        last = groups[-1] if groups and cue.bare else None
        other_era = "connect" if "probe" in cue.roles else "probe"
        if last and last.roles - {"served"} == {other_era} and not last.enclosed and not last.named:
            in_time = cue.start - last.end < _FALLBACK_DELAY
            return last if in_time and follows(cue.first_id, last.last_request_id) else None
        return None
    if "served" in cue.roles:
        return None
    # A trace with a root of its own is a run of its own; only the first takes the handshake along.
    usable = [
        group
        for group in groups
        if group.usable and cue.start - group.end < _IDLE and group.roles != {"chatter"}
        if cue.bare or not (group.enclosed or "call" in group.roles)
    ]
    is_listing = "discover" in cue.roles
    possible = candidates(usable, cue.first_id, is_listing, cue.listed or [cue.tool])
    # What could be either of two servers' is given to neither. One that was used and left is no rival for a call.
    rivals = [g for g in possible if g.named and (g.names.isdisjoint(cue.listed) if is_listing else g.is_unused)]
    if len(rivals) > 1:
        possible = [group for group in possible if not group.named]
    return possible[-1] if possible else None


def join(cues: list[tuple[Cue, str | None]], since: int, earlier: dict[str, int]) -> dict[str, str]:
    """Takes one process's traces in order, each with its present leader. Returns the leaders that change.

    A run takes its id from its leader. Traces that start before `since` stay where they are.
    `earlier` has the number of traces that a leader gathered before the first of these.
    """
    groups: dict[str, _Group] = {}
    changed = {}
    for cue, present in cues:
        leader = present = present or cue.trace_id
        # Where a server's span belongs is for its client's process to say.
        if cue.start >= since and cue.roles != {"served"}:
            chosen = _choose(list(islice(reversed(groups.values()), OPEN_CONNECTIONS))[::-1], cue)
            leader = chosen.leader if chosen and chosen.has_room_for(cue) else cue.trace_id
            if chosen and leader == cue.trace_id:
                chosen.usable = False
                groups[leader] = _Group(chosen.last_request_id, chosen.listed, chosen.names, leader)
            if leader != present:
                changed[cue.trace_id] = leader
        elif cue.roles == {"served"}:
            leader = cue.trace_id
        if leader not in groups:
            groups[leader] = _Group(leader=leader, size=earlier.get(leader, 0))
        groups[leader].add(cue)
    return changed
