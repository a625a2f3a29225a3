"""The Catalog: all servers, and one server with its tools."""

from collections import Counter
from datetime import datetime
from difflib import get_close_matches
from functools import partial

from msgspec import Struct
from msgspec.structs import asdict

from crux_local.catalog.availability import Availability, ServerStatus, StaleReason, ToolState
from crux_local.catalog.definitions import Definition
from crux_local.catalog.diff import Severity
from crux_local.catalog.evidence import UPDATE
from crux_local.gateway.status import GatewayStatus, UpstreamStatus, running_gateways
from crux_local.runs.diagnosis import Diagnosis
from crux_local.runs.spans import REPORTED
from crux_local.runs.vocabulary import Authored
from crux_local.store import catalog_queries, listings
from crux_local.views.authorship import Declaration, User
from crux_local.views.common import moment
from crux_local.views.drift import unreviewed
from crux_local.views.evidence import Attempt, SinceItWorked, attempt_of, since_it_worked, state_of, users_of
from crux_local.views.missing import why_missing
from crux_local.views.reader import Reader
from crux_local.views.timeline import Timeline, timeline_of

_SHOWN_ATTEMPTS = 8
_ORDER = ("active", "stale", "expected", "removed")


class ServerSummary(Struct):
    id: str
    status: ServerStatus
    # True when no author named it, and the id is only what the server calls itself.
    self_reported: bool
    transport: str | None
    last_attempt_at: datetime | None
    last_success_at: datetime | None
    diagnosis: Diagnosis | None
    tool_counts: dict[Availability, int]
    # An estimate, for the tools that a model is offered.
    token_cost: int


class Relation(Struct):
    user: User
    servers: list[str]


class Catalog(Struct):
    # Those in trouble come first.
    servers: list[ServerSummary]
    relations: list[Relation]
    # What the Project Index could not read.
    index_notes: tuple[str, ...]
    gateways: list[GatewayStatus]


class ToolSummary(Struct):
    name: str
    remote_name: str
    availability: Availability
    stale_reason: StaleReason | None
    exposed: bool
    hidden_by: str | None
    problem: Diagnosis | None
    description: str | None
    input_fingerprint: str | None
    output_fingerprint: str | None
    has_schema: bool
    token_cost: int | None
    last_seen_at: datetime | None
    # Why a model is not offered it, or may not be.
    why_missing: str | None


class ServerDetail(ServerSummary):
    tools: list[ToolSummary]
    # How many tools match, of which `tools` may be one page.
    matching: int
    # When nothing matches: the nearest names that the server has listed.
    similar_names: list[str]
    authored: Authored | None
    declaration: Declaration | None
    used_by: list[User]
    attempts: list[Attempt]
    last_success: Attempt | None
    since_it_worked: SinceItWorked | None
    unreviewed: dict[Severity, int]
    timeline: Timeline | None
    # Its connection in each running gateway.
    connections: list[UpstreamStatus]


def _summary(reader: Reader, server: str) -> ServerSummary:
    state = state_of(reader, server)
    latest = reader.outcome(state.latest.outcome) if state.latest else None
    offered = (t.listed for t in state.tools.values() if t.availability in ("active", "stale"))
    return ServerSummary(
        reader.public_id(server),
        state.status,
        server.startswith(REPORTED),
        (latest.connection.get("transport") if latest else None)
        or (state.authored and state.authored.transport)
        or None,
        moment(state.latest.at) if state.latest else None,
        moment(state.last_success.at) if state.last_success else None,
        latest.diagnosis or next(iter(latest.warnings), None) if latest and state.status != "ok" else None,
        dict(Counter(tool.availability for tool in state.tools.values())),
        sum(entry.token_cost for entry in offered if entry and entry.exposed and entry.has_schema),
    )


def summary_of(reader: Reader, server: str) -> ServerSummary:
    return reader.remembered(server, ("summary", reader.public_id(server)), partial(_summary, reader, server))


def catalog(reader: Reader) -> Catalog:
    servers = reader.servers()
    relations: dict[User, list[str]] = {}
    for server in servers:
        for user in users_of(reader, server):
            relations.setdefault(user, []).append(reader.public_id(server))
    return Catalog(
        sorted((summary_of(reader, server) for server in servers), key=lambda each: each.diagnosis is None),
        [Relation(user, used) for user, used in sorted(relations.items(), key=lambda pair: pair[0].id)],
        reader.authorship.notes,
        running_gateways(reader.path),
    )


def tool_summary(reader: Reader, server: str, tool: ToolState, definition: Definition | None) -> ToolSummary:
    entry = tool.listed
    fingerprints: tuple[str | None, str | None] = (None, None)
    # A schema as a model was shown it is not the server's, so it has no fingerprint.
    if entry and definition and tool.scope != "glimpse":
        fingerprints = reader.worked_out_once(entry.definition, definition.fingerprints)
    has_schema = bool(entry and entry.has_schema) and (
        not tool.proof or tool.proof.input_fingerprint == fingerprints[0]
    )
    if tool.proof:
        fingerprints = (tool.proof.input_fingerprint, tool.proof.output_fingerprint or None)
    return ToolSummary(
        tool.name, tool.remote, tool.availability, tool.stale_reason,
        tool.availability in ("active", "stale") and (entry is None or entry.exposed),
        entry.hidden_by if entry else None, entry.problem if entry else None,
        definition.description if definition else None, *fingerprints, has_schema,
        entry.token_cost if entry and has_schema else None, moment(tool.seen_at) if tool.seen_at else None,
        why_missing(reader, server, tool),
    )  # fmt: skip


def server_detail(reader: Reader, public_id: str, q: str = "", page: slice = slice(None)) -> ServerDetail:
    server = reader.server_key(public_id)
    state = state_of(reader, server)
    matching = [t for t in state.tools.values() if q.casefold() in f"{t.name}\n{t.remote}".casefold()]
    matching.sort(
        key=lambda tool: (_ORDER.index(tool.availability), bool(tool.listed and tool.listed.hidden_by), tool.name)
    )
    shown = matching[page]
    definitions = listings.definitions(reader.db, (tool.listed.definition for tool in shown if tool.listed))
    rows = catalog_queries.recent(reader.db, server, 2 * _SHOWN_ATTEMPTS)
    distinct = {row.attempt.removeprefix(UPDATE): row for row in rows}
    attempts = [attempt_of(reader, server, row) for row in list(distinct.values())[:_SHOWN_ATTEMPTS]]
    failed = state.latest if state.status == "failed" else None
    return ServerDetail(
        **asdict(summary_of(reader, server)),
        tools=[tool_summary(reader, server, t, definitions[t.listed.definition] if t.listed else None) for t in shown],
        matching=len(matching),
        similar_names=[] if matching else get_close_matches(q[:100], [tool.name for tool in state.tools.values()]),
        authored=state.authored,
        declaration=reader.authorship.declarations.get(server),
        used_by=users_of(reader, server),
        attempts=attempts,
        last_success=attempt_of(reader, server, state.last_success) if state.last_success else None,
        since_it_worked=since_it_worked(reader, server, failed.at, attempts[0].connection) if failed else None,
        unreviewed=unreviewed(reader, [server]),
        timeline=timeline_of(reader, server, shown),
        connections=[
            each for gateway in running_gateways(reader.path) for each in gateway.servers if each.id == server
        ],
    )
