"""One server: its tools, who is offered which, and its latest discoveries."""

from datetime import datetime
from difflib import get_close_matches

from msgspec import Struct
from msgspec.structs import asdict

from crux_local.catalog.availability import Availability, StaleReason, ToolState
from crux_local.catalog.definitions import PARTIAL, Definition
from crux_local.catalog.diff import Severity
from crux_local.gateway.status import UpstreamStatus, running_gateways
from crux_local.runs.diagnosis import Diagnosis
from crux_local.runs.vocabulary import AuthoredSettings
from crux_local.store import listings
from crux_local.views.authorship import Consumer, Declaration
from crux_local.views.catalog import ServerSummary, summary_of
from crux_local.views.common import moment
from crux_local.views.consumers import (
    Offer,
    consumers_of,
    hidden_from_all,
    offers_of,
    selectors_of,
    users_among,
    usual_name,
)
from crux_local.views.history import history_of
from crux_local.views.lock_status import is_checked, server_lock
from crux_local.views.missing import why_missing
from crux_local.views.reader import Reader
from crux_local.views.reviews import unreviewed
from crux_local.views.server_state import Attempt, SinceItWorked, attempt_of, since_it_worked, state_of
from crux_local.views.timeline import Timeline, timeline_of

_SHOWN_ATTEMPTS = 8
_ORDER = ("active", "stale", "expected", "removed")


class ToolSummary(Struct):
    # As its first consumer calls it. `offers` has what each of them does.
    name: str
    remote_name: str
    availability: Availability
    stale_reason: StaleReason | None
    # Whether some consumer is offered it.
    exposed: bool
    # The first rule, if every consumer hides it.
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
    offers: list[Offer]
    # The ids of the consumers that select it for a model.
    used_by: list[str]


class ConsumerSummary(Struct):
    consumer: Consumer
    # False for a config from which no gateway has served this server.
    is_in_use: bool
    prefix: str | None
    # Of the tools that the server has now. None where its rules are known only when the code runs.
    offered_count: int | None
    token_cost: int
    last_discovery_at: datetime | None


class ServerDetail(ServerSummary):
    tools: list[ToolSummary]
    # How many tools match, of which `tools` may be one page.
    matching: int
    # When nothing matches: the nearest remote names that the server has listed.
    similar_names: list[str]
    authored: AuthoredSettings | None
    # The first of `declarations`.
    declaration: Declaration | None
    declarations: tuple[Declaration, ...]
    used_by: list[Consumer]
    consumers: list[ConsumerSummary]
    fails_check: bool
    # The remote names on which `crux check` fails, and how many further tools differ from the lock.
    failing_check: list[str]
    other_differences: int
    attempts: list[Attempt]
    last_success: Attempt | None
    since_it_worked: SinceItWorked | None
    unreviewed: dict[Severity, int]
    timeline: Timeline | None
    # Its connection in each running gateway.
    connections: list[UpstreamStatus]


def tool_summary(
    reader: Reader, server: str, tool: ToolState, definition: Definition | None, offers: list[Offer]
) -> ToolSummary:
    entry = tool.listed
    fingerprints: tuple[str | None, str | None] = (None, None)
    # A schema as a model was shown it is not the server's, so it has no fingerprint.
    if entry and definition and tool.scope != PARTIAL:
        fingerprints = reader.worked_out_once(entry.definition, definition.fingerprints)
    has_schema = entry is not None and entry.has_schema
    if tool.call:
        has_schema &= tool.call.input_fingerprint == fingerprints[0]
        fingerprints = (tool.call.input_fingerprint, tool.call.output_fingerprint or None)
    is_there = tool.availability in ("active", "stale")
    name = usual_name(offers)
    return ToolSummary(
        name=name,
        remote_name=tool.remote,
        availability=tool.availability,
        stale_reason=tool.stale_reason,
        exposed=is_there and any(offer.state in ("offered", "unknown") for offer in offers),
        hidden_by=hidden_from_all(offers),
        problem=next((offer.problem for offer in offers if offer.problem), None) if is_there else None,
        description=definition.description if definition else None,
        input_fingerprint=fingerprints[0],
        output_fingerprint=fingerprints[1],
        has_schema=has_schema,
        token_cost=entry.token_cost if entry and has_schema else None,
        last_seen_at=moment(tool.seen_at) if tool.seen_at else None,
        why_missing=why_missing(tool, offers),
        offers=offers,
        used_by=users_among(reader, server, offers),
    )


def _consumers(reader: Reader, server: str, offers: dict[str, list[Offer]]) -> list[ConsumerSummary]:
    present = [tool for tool in state_of(reader, server).tools.values() if tool.availability in ("active", "stale")]
    found = []
    for place, selector in enumerate(selectors_of(reader, server)):
        if selector.consumer is None:
            continue
        offered = [tool for tool in present if offers[tool.remote][place].state == "offered"]
        is_known = all(offers[tool.remote][place].state != "unknown" for tool in present)
        latest = selector.observations[-1] if selector.observations else None
        prefix = selector.use.prefix if selector.use else None
        if prefix is None and latest and latest.listed:
            prefix = latest.listed.prefix
        found.append(
            ConsumerSummary(
                consumer=selector.consumer,
                is_in_use=selector.is_in_use,
                prefix=prefix,
                offered_count=len(offered) if is_known else None,
                token_cost=sum(tool.listed.token_cost for tool in offered if tool.listed and tool.listed.has_schema),
                last_discovery_at=moment(latest.at) if latest else None,
            )
        )
    return found


def _matching(tools: dict[str, ToolState], offers: dict[str, list[Offer]], words: str) -> list[ToolState]:
    wanted = words.casefold()
    matching = [
        tool
        for remote, tool in tools.items()
        if wanted in remote.casefold() or any(wanted in offer.name.casefold() for offer in offers[remote])
    ]

    def place(tool: ToolState) -> tuple[int, bool, str]:
        return _ORDER.index(tool.availability), hidden_from_all(offers[tool.remote]) is not None, tool.remote

    return sorted(matching, key=place)


def server_detail(reader: Reader, public_id: str, q: str = "", page: slice = slice(None)) -> ServerDetail:
    server = reader.server_key(public_id)
    state, offers, lock = state_of(reader, server), offers_of(reader, server), server_lock(reader, server)
    matching = _matching(state.tools, offers, q)
    shown = matching[page]
    definitions = listings.definitions(reader.db, (tool.listed.definition for tool in shown if tool.listed))
    tools = []
    for tool in shown:
        definition = definitions[tool.listed.definition] if tool.listed else None
        tools.append(tool_summary(reader, server, tool, definition, offers[tool.remote]))
    latest = history_of(reader, server).observations[-_SHOWN_ATTEMPTS:]
    attempts = [attempt_of(reader, server, observation) for observation in reversed(latest)]
    declarations = reader.authorship.declarations.get(server, ())
    gateways = running_gateways(reader.path)
    return ServerDetail(
        **asdict(summary_of(reader, server)),
        tools=tools,
        matching=len(matching),
        similar_names=[] if matching else get_close_matches(q[:100], state.tools),
        authored=state.authored,
        declaration=declarations[0] if declarations else None,
        declarations=declarations,
        used_by=consumers_of(reader, server),
        consumers=_consumers(reader, server, offers),
        fails_check=is_checked(reader, server) and lock.state in ("differs", "absent"),
        failing_check=sorted(lock.failing),
        other_differences=lock.passing,
        attempts=attempts,
        last_success=attempt_of(reader, server, state.last_success) if state.last_success else None,
        since_it_worked=(
            since_it_worked(reader, server, latest[-1].at, attempts[0].connection) if state.is_failing else None
        ),
        unreviewed=unreviewed(reader, [server]),
        timeline=timeline_of(reader, server, [tool.remote for tool in shown]),
        connections=[each for gateway in gateways for each in gateway.servers if each.id == server],
    )
