"""Tells which connection a request used, when its span does not say.

A session id settles it. Otherwise the signs are that request ids count up within a connection, and that a call or a
later list names listed tools.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from crux_local.runs.layers import absorb
from crux_local.runs.spans import REPORTED, Fact
from crux_local.runs.steps import LOST_CONNECTION, Step

# A client rarely holds more at once, and looking further back would make long runs quadratic.
OPEN_CONNECTIONS = 32


@dataclass
class InferredConnection:
    last_request_id: int | None = None
    listed: bool = False
    names: set[str] = field(default_factory=set)
    # A digest of its session id.
    session: str | None = field(default=None, kw_only=True)

    def saw(self, request_id: int | None, is_listing: bool, names: Iterable[str], session: str | None = None) -> None:
        if request_id is not None:
            self.last_request_id = max(request_id, self.last_request_id or 0)
        if is_listing:
            self.listed = True
            self.names.update(names)
        self.session = self.session or session


C = TypeVar("C", bound=InferredConnection)


def likeliest_connections(
    connections: list[C],
    request_id: int | None,
    is_listing: bool,
    tools: Collection[str | None],
    session: str | None = None,
) -> list[C]:
    """The connections that could have carried a request that listed or called these tools, oldest first."""
    signs: list[Callable[[C], int]] = [
        lambda c: is_listing and not c.listed,
        lambda c: len(c.names.intersection(tools)),
    ]
    if request_id is not None:
        signs.insert(0, lambda c: c.last_request_id == request_id - 1)
    left = connections[-OPEN_CONNECTIONS:]
    if session:
        # The server gives the id in its answer to the handshake, so the span of that may have none.
        left = [each for each in left if each.session == session] or [each for each in left if each.session is None]
    for sign in signs:
        if len(left) > 1:
            scores = [sign(each) for each in left]
            best = max(scores)
            left = [each for each, score in zip(left, scores, strict=True) if score == best]
    return left


def is_next_request(request_id: int | None, last_request_id: int | None) -> bool:
    return request_id is None or last_request_id is None or request_id == last_request_id + 1


@dataclass
class _ConnectionSteps(InferredConnection):
    steps: list[Step] = field(default_factory=list)
    # Who answered, where the server traced its side.
    peer: str | None = None

    def add(self, step: Step) -> None:
        self.saw(step.request_id, step.phase == "discover", step.names, step.details.get("session"))
        self.steps.append(step)
        self.peer = self.peer or _peer(step)


def _peer(step: Step) -> str | None:
    return REPORTED + step.details["service"] if "service" in step.details else step.server


def _is_fallback(first: Step, second: Step) -> bool:
    """Whether `second` is the other protocol era's handshake, tried after `first` on one connection."""
    return (
        first.phase == "connect"
        and first.status != "ok"
        and not first.details.get("fell_back")
        and first.details.get("probe") != second.details.get("probe")
        and is_next_request(second.request_id, first.request_id)
    )


def _possible(connections: list[_ConnectionSteps], step: Step) -> list[_ConnectionSteps]:
    possible, peer = connections[-OPEN_CONNECTIONS:], _peer(step)
    if peer:
        possible = [c for c in possible if c.peer == peer] or [c for c in possible if c.peer is None]
    if step.is_framework_call:
        # Some frameworks open a connection for each call, within the span of that call.
        possible = [c for c in possible if c.steps[0].node.parent is step.node] or possible
    return likeliest_connections(
        possible,
        request_id=step.request_id,
        is_listing=step.phase == "discover",
        tools=step.names or [step.remote or step.tool],
        session=step.details.get("session"),
    )


def _first_lists_to_come(steps: list[Step], place: int) -> int:
    """How many lists with the same request id come straight after this one. Each is another connection's."""
    step, count = steps[place], 0
    for later in steps[place + 1 : place + OPEN_CONNECTIONS]:
        if not (step.phase == later.phase == "discover" and step.request_id and later.request_id == step.request_id):
            break
        count += 1
    return count


def _group(steps: list[Step]) -> tuple[list[_ConnectionSteps], list[Step]]:
    connections: list[_ConnectionSteps] = []
    open_connections: list[_ConnectionSteps] = []
    replaced = []
    for place, step in enumerate(steps):
        if step.phase == "connect":
            last = connections[-1] if connections else None
            if last and len(last.steps) == 1 and _is_fallback(last.steps[0], step):
                first = last.steps[0]
                first.status = "unknown"  # a refused probe says nothing about the connection
                absorb(step, first)
                step.start, step.details = first.start, step.details | {"fell_back": True}
                replaced.append(first)
                connections.pop()
                open_connections = [each for each in open_connections if each is not last]
            connections.append(_ConnectionSteps())
            connections[-1].add(step)
            if not step.failed:
                open_connections = [*open_connections[-OPEN_CONNECTIONS:], connections[-1]]
            continue
        possible = _possible(open_connections, step)
        if not possible or len({each.steps[0].server for each in possible}) > 1:
            # No connect was traced, or it could be either of two servers.
            connections.append(_ConnectionSteps())
            if step.phase == "discover" or not possible:
                open_connections.append(connections[-1])
            possible = connections[-1:]
        # The latest is the likeliest, but an app that opened several lists them in the order in which it did.
        left_for_others = _first_lists_to_come(steps, place) if len(possible) > 1 and step.phase == "discover" else 0
        possible[max(0, len(possible) - 1 - left_for_others)].add(step)
    return connections, replaced


def _sent_at(step: Step) -> int:
    """A framework's span of a call begins before the handshake that it may need."""
    return step.inner[0].start if step.is_framework_call and step.inner else step.start


def _only(names: set[str | None]) -> str | None:
    names.discard(None)
    return names.pop() if len(names) == 1 else None


def _doubt_last_call(steps: list[Step]) -> None:
    """A server that traced every request but the last call may have died in it."""
    *earlier, last = steps
    could_be_lost = last.is_unconfirmed and last.details["unreported"] == LOST_CONNECTION
    if could_be_lost and len(earlier) > 1 and all("server" in step.layers for step in earlier):
        last.status = "unknown"


def resolve_connections(steps: list[Step], offers: list[Fact]) -> list[Step]:
    """Settle handshakes and name servers. `offers` tie tools to the ids that an author gave their servers."""
    requests = [step for step in steps if step.inferred and step.tool_kind == "mcp"]
    connections, replaced = _group(sorted(requests, key=_sent_at))
    authored = {name: offer.server for offer in offers for name in offer.names}
    for number, connection in enumerate(connections):
        first, *later = connection.steps
        if first.status == "unknown" and first.phase == "connect" and later:
            first.status = "ok"
        _doubt_last_call(connection.steps)
        owners = {authored[step.tool] for step in later if step.tool in authored}
        if len(connections) == 1:
            owners.update(authored.values())
        server = (
            # A tool that was offered without an id may be another server's.
            (None if None in owners else _only(owners))
            or _only({step.server for step in connection.steps})
            or connection.peer
        )
        for step in connection.steps:
            step.server = authored.get(step.tool or "") or server or step.server
            step.connection = number
    gone = {id(step) for step in replaced}
    return [step for step in steps if id(step) not in gone]
