"""Tells which connection a request used, when its span does not say.

The signs are that request ids count up within a connection, and that a call or a later list names listed tools.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from crux_local.runs.layers import absorb
from crux_local.runs.spans import REPORTED, Fact
from crux_local.runs.steps import Step

# A client rarely holds more at once, and looking further back would make long runs quadratic.
OPEN_CONNECTIONS = 32


@dataclass
class Connection:
    last_request_id: int | None = None
    listed: bool = False
    names: set[str] = field(default_factory=set)

    def saw(self, request_id: int | None, is_listing: bool, names: Iterable[str]) -> None:
        if request_id is not None:
            self.last_request_id = max(request_id, self.last_request_id or 0)
        if is_listing:
            self.listed = True
            self.names.update(names)


C = TypeVar("C", bound=Connection)


def candidates(
    connections: list[C], request_id: int | None, is_listing: bool, tools: Collection[str | None]
) -> list[C]:
    """The connections that could have carried a request that listed or called these tools, oldest first."""
    signs: list[Callable[[C], int]] = [
        lambda c: is_listing and not c.listed,
        lambda c: len(c.names.intersection(tools)),
    ]
    if request_id is not None:
        signs.insert(0, lambda c: c.last_request_id == request_id - 1)
    left = connections[-OPEN_CONNECTIONS:]
    for sign in signs:
        if len(left) > 1:
            best = max(scores := [sign(each) for each in left])
            left = [each for each, score in zip(left, scores, strict=True) if score == best]
    return left


def follows(request_id: int | None, last_request_id: int | None) -> bool:
    return request_id is None or last_request_id is None or request_id == last_request_id + 1


@dataclass
class _Traced(Connection):
    steps: list[Step] = field(default_factory=list)
    # Who answered, where the server traced its side.
    peer: str | None = None


def _peer(step: Step) -> str | None:
    return REPORTED + step.details["service"] if "service" in step.details else step.server


def _is_fallback(first: Step, second: Step) -> bool:
    """Whether `second` is the other protocol era's handshake, tried after `first` on one connection."""
    return (
        first.phase == "connect"
        and first.status != "ok"
        and not first.details.get("fell_back")
        and first.details.get("probe") != second.details.get("probe")
        and follows(second.request_id, first.request_id)
    )


def _group(steps: list[Step]) -> tuple[list[_Traced], list[Step]]:
    connections: list[_Traced] = []
    open_connections: list[_Traced] = []
    replaced = []
    for step in steps:
        if step.phase == "connect":
            last = connections[-1] if connections else None
            if last and len(last.steps) == 1 and _is_fallback(first := last.steps[0], step):
                first.status = "unknown"  # a refused probe says nothing about the connection
                absorb(step, first)
                step.start, step.details = first.start, step.details | {"fell_back": True}
                replaced.append(first)
                connections.pop()
                open_connections = [each for each in open_connections if each is not last]
            connections.append(_Traced(step.request_id, steps=[step], peer=_peer(step)))
            if not step.failed:
                open_connections = [*open_connections[-OPEN_CONNECTIONS:], connections[-1]]
            continue
        is_listing, peer, possible = step.phase == "discover", _peer(step), open_connections[-OPEN_CONNECTIONS:]
        if peer:
            possible = [c for c in possible if c.peer == peer] or [c for c in possible if c.peer is None]
        possible = candidates(possible, step.request_id, is_listing, step.names or [step.remote or step.tool])
        if not possible or len({each.steps[0].server for each in possible}) > 1:
            # No connect was traced, or it could be either of two servers.
            connections.append(_Traced())
            if is_listing or not possible:
                open_connections.append(connections[-1])
            possible = connections[-1:]
        possible[-1].saw(step.request_id, is_listing, step.names)
        possible[-1].steps.append(step)
        possible[-1].peer = possible[-1].peer or peer
    return connections, replaced


def _only(names: set[str | None]) -> str | None:
    names.discard(None)
    return names.pop() if len(names) == 1 else None


def resolve_connections(steps: list[Step], offers: list[Fact]) -> list[Step]:
    """Settle handshakes and name servers. `offers` tie tools to the ids that an author gave their servers."""
    connections, replaced = _group([step for step in steps if step.inferred])
    authored = {name: offer.server for offer in offers for name in offer.names}
    for connection in connections:
        first, *later = connection.steps
        if first.status == "unknown" and first.phase == "connect" and later:
            first.status = "ok"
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
    gone = {id(step) for step in replaced}
    return [step for step in steps if id(step) not in gone]
