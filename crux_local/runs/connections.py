"""Tells which connection a request used, and so which server it went to, when its span does not say.

A session id settles it. Otherwise it goes by request ids, which count up within a connection, and by the names of
tools, since a call or a later listing names tools that the connection has listed.
"""

from collections.abc import Collection
from typing import TypeVar

from msgspec import Struct

from crux_local.runs.layers import merge_into
from crux_local.runs.spans import REPORTED, Fact
from crux_local.runs.steps import Step

# A client rarely holds more connections at once, and looking further back would make long runs quadratic.
OPEN_CONNECTIONS = 32


class InferredConnection(Struct, eq=False, gc=False):
    """What the requests so far have shown about one connection."""

    last_request_id: int | None = None
    has_listed: bool = False
    tool_names: set[str] = set()
    # A digest of its session id.
    session: str | None = None

    def add_request(self, request_id: int | None, session: str | None) -> None:
        if request_id is not None and (self.last_request_id is None or request_id > self.last_request_id):
            self.last_request_id = request_id
        if self.session is None:
            self.session = session

    def add_listing(self, names: Collection[str]) -> None:
        self.has_listed = True
        self.tool_names.update(names)


C = TypeVar("C", bound=InferredConnection)


def likeliest_connections(
    connections: list[C],
    *,
    request_id: int | None,
    is_listing: bool,
    tools: Collection[str | None],
    session: str | None,
) -> list[C]:
    """The connections that best fit a request which listed or called these tools, in the order given."""
    left = connections
    if session:
        # The server gives the id in its answer to the handshake, so the handshake's span may have none.
        left = [each for each in left if each.session == session] or [each for each in left if each.session is None]
    if len(left) > 1 and request_id is not None:
        left = [each for each in left if each.last_request_id == request_id - 1] or left
    if len(left) > 1 and is_listing:
        left = [each for each in left if not each.has_listed] or left
    if len(left) > 1:
        shared = [len(each.tool_names.intersection(tools)) for each in left]
        most = max(shared)
        left = [each for each, count in zip(left, shared, strict=True) if count == most]
    return left


def is_next_request(request_id: int | None, last_request_id: int | None) -> bool:
    """Whether the request could follow the last one, as it always could where either id is not known."""
    return request_id is None or last_request_id is None or request_id == last_request_id + 1


class _ConnectionSteps(InferredConnection):
    steps: list[Step] = []
    # The server that answered, if a span names it or the server traced its own side.
    peer: str | None = None

    def add(self, step: Step) -> None:
        self.add_request(step.request_id, step.details.get("session"))
        if step.phase == "discover":
            self.add_listing(step.names)
        self.steps.append(step)
        if self.peer is None:
            self.peer = _find_peer(step)


def resolve_connections(steps: list[Step], model_listings: list[Fact]) -> list[Step]:
    """Settles the status of handshakes and names the servers of steps. Returns the steps without refused probes.

    `model_listings` tie tools to the ids that an author gave their servers.
    """
    requests = [step for step in steps if step.inferred and (not step.is_framework_call or step.tool_kind == "mcp")]
    requests.sort(key=_sent_at)
    connections, probes = _group_by_connection(requests)
    server_by_tool = {name: listing.server for listing in model_listings for name in listing.names}
    for number, connection in enumerate(connections):
        first = connection.steps[0]
        if first.status == "unknown" and first.phase == "connect" and len(connection.steps) > 1:
            # A handshake that other requests followed must have worked.
            first.status = "ok"
        _check_last_call(connection.steps)
        server = _name_server(connection, server_by_tool, is_only_connection=len(connections) == 1)
        for step in connection.steps:
            step.server = server_by_tool.get(step.tool or "") or server or step.server
            step.connection = number
    return [step for step in steps if step not in probes] if probes else steps


def _sent_at(step: Step) -> int:
    """A framework's span of a call begins before any handshake that the call needs, so its request's span counts."""
    return step.inner[0].start if step.is_framework_call and step.inner else step.start


def _group_by_connection(steps: list[Step]) -> tuple[list[_ConnectionSteps], set[Step]]:
    """Returns the connections, and the first handshakes that were merged into those that replaced them."""
    connections: list[_ConnectionSteps] = []
    open_connections: list[_ConnectionSteps] = []
    replaced = set()
    for place, step in enumerate(steps):
        if step.phase == "connect":
            if connections and _is_fallback(connections[-1], step):
                abandoned = connections.pop()
                _merge_fallback(abandoned.steps[0], step)
                replaced.add(abandoned.steps[0])
                if abandoned in open_connections:
                    open_connections.remove(abandoned)
            connection = _ConnectionSteps()
            connections.append(connection)
            if not step.failed:
                open_connections.append(connection)
            connection.add(step)
            continue

        possible = _possible_connections(open_connections[-OPEN_CONNECTIONS:], step)
        if len(possible) == 1:
            connection = possible[0]
        elif len({each.steps[0].server for each in possible}) == 1:
            # The latest is the likeliest, but an app that opened several lists them in the order in which it did.
            left_for_others = _count_parallel_listings(steps, place)
            connection = possible[max(0, len(possible) - 1 - left_for_others)]
        else:
            # No connect was traced, or the request could have gone to either of two servers.
            connection = _ConnectionSteps()
            connections.append(connection)
            if step.phase == "discover" or not possible:
                open_connections.append(connection)
        connection.add(step)
    return connections, replaced


def _is_fallback(connection: _ConnectionSteps, handshake: Step) -> bool:
    """Whether the handshake is that of the other protocol era, tried after the connection's first one."""
    first = connection.steps[0]
    return (
        len(connection.steps) == 1
        and first.phase == "connect"
        and first.status != "ok"
        and not first.details.get("fell_back")
        and first.details.get("probe") != handshake.details.get("probe")
        and is_next_request(handshake.request_id, first.request_id)
    )


def _merge_fallback(first: Step, second: Step) -> None:
    # A refused probe says nothing about the connection.
    first.status = "unknown"
    merge_into(second, first)
    second.start = first.start
    second.details = second.details | {"fell_back": True}


def _find_peer(step: Step) -> str | None:
    return REPORTED + step.details["service"] if "service" in step.details else step.server


def _possible_connections(connections: list[_ConnectionSteps], step: Step) -> list[_ConnectionSteps]:
    peer = _find_peer(step)
    if peer:
        same_peer = [each for each in connections if each.peer == peer]
        connections = same_peer or [each for each in connections if each.peer is None]
    session = step.details.get("session")
    if len(connections) < 2 and not session:
        return connections
    if step.is_framework_call:
        # Some frameworks open a connection for each call, within the span of that call.
        connections = [each for each in connections if each.steps[0].node.parent is step.node] or connections
    return likeliest_connections(
        connections,
        request_id=step.request_id,
        is_listing=step.phase == "discover",
        tools=step.names or [step.remote or step.tool],
        session=session,
    )


def _count_parallel_listings(steps: list[Step], place: int) -> int:
    """How many listings with the same request id come straight after this one. Each is another connection's."""
    step = steps[place]
    if step.phase != "discover" or not step.request_id:
        return 0
    count = 0
    for later in steps[place + 1 : place + OPEN_CONNECTIONS]:
        if later.phase != "discover" or later.request_id != step.request_id:
            break
        count += 1
    return count


def _check_last_call(steps: list[Step]) -> None:
    """A server that traced every request but the last call may have died in it, so its outcome is not known."""
    if len(steps) > 2 and steps[-1].may_have_lost_connection and all("server" in step.layers for step in steps[:-1]):
        steps[-1].status = "unknown"


def _name_server(
    connection: _ConnectionSteps, server_by_tool: dict[str, str | None], *, is_only_connection: bool
) -> str | None:
    """An id that an author gave comes first, then the one name that the spans give."""
    if server_by_tool:
        authored = {server_by_tool[step.tool] for step in connection.steps[1:] if step.tool in server_by_tool}
        if is_only_connection:
            authored.update(server_by_tool.values())
        # A tool that was listed without an id may be another server's, so a None among these settles nothing.
        if len(authored) == 1 and None not in authored:
            return authored.pop()
    named = {step.server for step in connection.steps if step.server}
    return named.pop() if len(named) == 1 else connection.peer
