"""One server's page: its tools, who is offered which and why not, its latest discoveries, and its sign-in."""

from datetime import UTC, datetime
from difflib import get_close_matches
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import asdict

from crux_local.catalog.availability import Availability, StaleReason, ToolState
from crux_local.catalog.definitions import PARTIAL, Definition
from crux_local.catalog.diff.results import Severity
from crux_local.errors import CruxError
from crux_local.gateway.status import UpstreamStatus, running_gateways
from crux_local.privacy.secrets import safe_url
from crux_local.runs.diagnosis import Diagnosis
from crux_local.runs.vocabulary import AuthoredSettings
from crux_local.store import listings
from crux_local.units import to_datetime
from crux_local.views.catalog import ServerSummary, summarize_server
from crux_local.views.consumers import (
    ToolOffer,
    explain_missing_tool,
    find_consumer_ids,
    find_consumers,
    find_offers,
    find_selections,
    rule_hiding_from_all,
    usual_name,
)
from crux_local.views.declarations import Consumer, Declaration
from crux_local.views.history import read_history
from crux_local.views.lock_status import is_checked, server_lock
from crux_local.views.reader import Reader
from crux_local.views.reviews import count_unreviewed
from crux_local.views.server_state import (
    DiscoveryView,
    SinceItWorked,
    compare_with_last_success,
    describe_discovery,
    is_present,
    read_server_state,
)
from crux_local.views.timeline import Timeline, build_timeline

if TYPE_CHECKING:
    from crux_local.project.config import Server

_SHOWN_DISCOVERIES = 8
_AVAILABILITY_ORDER = ("active", "stale", "expected", "removed")


class ToolSummary(Struct):
    # What the first consumer calls the tool. `offers` has what each consumer calls it.
    name: str
    remote_name: str
    availability: Availability
    stale_reason: StaleReason | None
    # Whether some consumer is offered it.
    exposed: bool
    # If every consumer hides the tool, the first one's rule.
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
    offers: list[ToolOffer]
    # The ids of the consumers that select it for a model.
    used_by: list[str]


class ConsumerSummary(Struct):
    consumer: Consumer
    # False for a config from which no gateway has served this server.
    is_in_use: bool
    prefix: str | None
    # This counts only tools that the server has now. It is None where the rules are known only when the code runs.
    offered_count: int | None
    token_cost: int
    last_discovery_at: datetime | None


class ServerDetail(ServerSummary):
    tools: list[ToolSummary]
    # How many tools match, of which `tools` may be one page.
    matching: int
    # When nothing matches, these are the nearest remote names that the server has listed.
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
    attempts: list[DiscoveryView]
    last_success: DiscoveryView | None
    since_it_worked: SinceItWorked | None
    unreviewed: dict[Severity, int]
    timeline: Timeline | None
    # Its connection in each running gateway.
    connections: list[UpstreamStatus]


class SignInState(Struct):
    # None while signed out.
    signed_in_at: datetime | None
    issuer: str | None
    scopes: tuple[str, ...]
    # Scopes that a request has lacked, and that the next sign-in asks for.
    missing_scopes: tuple[str, ...]
    # Whether the latest discovery was refused for want of a token.
    was_refused: bool


def server_detail(reader: Reader, public_id: str, q: str = "", page: slice = slice(None)) -> ServerDetail:
    """Has only the tools with `q` in one of their names, and of those only the `page`."""
    server = reader.server_key(public_id)
    state = read_server_state(reader, server)
    offers = find_offers(reader, server)
    lock = server_lock(reader, server)
    matching = _find_matching_tools(state.tools, offers, q)
    shown = matching[page]
    definitions = listings.definitions(reader.db, (tool.listed.definition for tool in shown if tool.listed))
    tools = []
    for tool in shown:
        definition = definitions[tool.listed.definition] if tool.listed else None
        tools.append(tool_summary(reader, server, tool, definition, offers[tool.remote]))
    latest = read_history(reader, server).discoveries[-_SHOWN_DISCOVERIES:]
    attempts = [describe_discovery(reader, server, discovery) for discovery in reversed(latest)]
    since_it_worked = None
    if state.is_failing:
        since_it_worked = compare_with_last_success(reader, server, latest[-1].at, attempts[0].connection)
    declarations = reader.declared.by_server.get(server, ())
    gateways = running_gateways(reader.path)
    return ServerDetail(
        **asdict(summarize_server(reader, server)),
        tools=tools,
        matching=len(matching),
        similar_names=[] if matching else get_close_matches(q[:100], state.tools),
        authored=state.authored,
        declaration=declarations[0] if declarations else None,
        declarations=declarations,
        used_by=find_consumers(reader, server),
        consumers=_summarize_consumers(reader, server, offers),
        fails_check=is_checked(reader, server) and lock.state in ("differs", "absent"),
        failing_check=sorted(lock.failing),
        other_differences=lock.passing,
        attempts=attempts,
        last_success=describe_discovery(reader, server, state.last_success) if state.last_success else None,
        since_it_worked=since_it_worked,
        unreviewed=count_unreviewed(reader, [server]),
        timeline=build_timeline(reader, server, [tool.remote for tool in shown]),
        connections=[each for gateway in gateways for each in gateway.servers if each.id == server],
    )


def tool_summary(
    reader: Reader, server: str, tool: ToolState, definition: Definition | None, offers: list[ToolOffer]
) -> ToolSummary:
    entry = tool.listed
    input_fingerprint = output_fingerprint = None
    # A schema as a model was shown it is not the server's, so it has no fingerprint.
    if entry and definition and tool.scope != PARTIAL:
        input_fingerprint, output_fingerprint = reader.cache_by_content(entry.definition, definition.fingerprints)
    has_schema = entry is not None and entry.has_schema
    if tool.call:
        # The tool was called after it was last listed. If the call had another schema, the listed one is out of date.
        has_schema &= tool.call.input_fingerprint == input_fingerprint
        input_fingerprint = tool.call.input_fingerprint
        output_fingerprint = tool.call.output_fingerprint or None
    return ToolSummary(
        name=usual_name(offers),
        remote_name=tool.remote,
        availability=tool.availability,
        stale_reason=tool.stale_reason,
        exposed=is_present(tool) and any(offer.state in ("offered", "unknown") for offer in offers),
        hidden_by=rule_hiding_from_all(offers),
        problem=next((offer.problem for offer in offers if offer.problem), None) if is_present(tool) else None,
        description=definition.description if definition else None,
        input_fingerprint=input_fingerprint,
        output_fingerprint=output_fingerprint,
        has_schema=has_schema,
        token_cost=entry.token_cost if entry and has_schema else None,
        last_seen_at=to_datetime(tool.seen_at) if tool.seen_at else None,
        why_missing=explain_missing_tool(tool, offers),
        offers=offers,
        used_by=find_consumer_ids(reader, server, offers),
    )


def sign_in_state(server: "Server", latest: Diagnosis | None) -> SignInState | None:
    """None for a server that has never asked for a sign-in, or that needs no person. It reads no token."""
    # These are slow to import, and only a configured server needs them.
    from crux_local.project.sign_in import find_saved_sign_in
    from crux_local.runtime.transports import Http

    written = server.source.written
    if not isinstance(written, Http) or written.has_authorization() or written.oauth.grant == "client_credentials":
        return None
    try:
        saved = find_saved_sign_in(server)
    except CruxError:
        # The server's URL needs a variable that is not set, and a discovery says which.
        return None
    sign_in = saved.sign_in()
    challenge = saved.challenge()
    if not (sign_in or challenge or written.oauth.client_id or written.oauth.issuer):
        return None
    granted = sign_in.granted_scopes if sign_in else ()
    return SignInState(
        signed_in_at=datetime.fromtimestamp(sign_in.at, UTC) if sign_in else None,
        issuer=safe_url(sign_in.issuer).partition("://")[2].rstrip("/") if sign_in else None,
        scopes=granted,
        missing_scopes=tuple(scope for scope in challenge.missing_scopes if scope not in granted) if challenge else (),
        was_refused=latest is not None and latest.cause == "unauthorized",
    )


def _summarize_consumers(reader: Reader, server: str, offers: dict[str, list[ToolOffer]]) -> list[ConsumerSummary]:
    present = [tool for tool in read_server_state(reader, server).tools.values() if is_present(tool)]
    summaries = []
    for place, selection in enumerate(find_selections(reader, server)):
        if selection.consumer is None:
            continue
        offered = [tool for tool in present if offers[tool.remote][place].state == "offered"]
        is_known = all(offers[tool.remote][place].state != "unknown" for tool in present)
        latest = selection.discoveries[-1] if selection.discoveries else None
        prefix = selection.use.prefix if selection.use else None
        if prefix is None and latest and latest.listed:
            prefix = latest.listed.prefix
        summaries.append(
            ConsumerSummary(
                consumer=selection.consumer,
                is_in_use=selection.is_in_use,
                prefix=prefix,
                offered_count=len(offered) if is_known else None,
                token_cost=sum(tool.listed.token_cost for tool in offered if tool.listed and tool.listed.has_schema),
                last_discovery_at=to_datetime(latest.at) if latest else None,
            )
        )
    return summaries


def _find_matching_tools(tools: dict[str, ToolState], offers: dict[str, list[ToolOffer]], text: str) -> list[ToolState]:
    wanted = text.casefold()
    matching = [
        tool
        for remote, tool in tools.items()
        if wanted in remote.casefold() or any(wanted in offer.name.casefold() for offer in offers[remote])
    ]

    def sort_key(tool: ToolState) -> tuple[int, bool, str]:
        return (
            _AVAILABILITY_ORDER.index(tool.availability),
            rule_hiding_from_all(offers[tool.remote]) is not None,
            tool.remote,
        )

    return sorted(matching, key=sort_key)
