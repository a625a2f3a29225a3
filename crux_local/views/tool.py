"""One tool: its definition, its versions and its calls."""

from datetime import datetime

from msgspec import Struct
from msgspec.structs import asdict

from crux_local.catalog.availability import ToolState
from crux_local.catalog.definitions import Definition
from crux_local.catalog.diff import ToolDiff, diff_tools
from crux_local.catalog.parameters import Parameter, parameters
from crux_local.store import listings, run_queries
from crux_local.views.authorship import User
from crux_local.views.catalog import ToolSummary, tool_summary
from crux_local.views.charts import Histogram, histogram, percentile
from crux_local.views.common import NotFound, RunLink, milliseconds, moment
from crux_local.views.evidence import state_of, users_of
from crux_local.views.history import stretches_of
from crux_local.views.reader import Reader

CHARTED_CALLS = 5000
_SHOWN_CALLS = 10
_SHOWN_VERSIONS = 50


class Version(Struct):
    # None for a schema of which only the fingerprint was reported.
    id: str | None
    number: int
    first_seen_at: datetime | None
    last_seen_at: datetime
    scope: str | None
    input_fingerprint: str | None


class Comparison(Struct):
    old: Version
    new: Version
    old_definition: Definition
    new_definition: Definition
    diff: ToolDiff


class Call(Struct):
    run: RunLink
    at: datetime
    duration_ms: float | None
    status: str


class Usage(Struct):
    # Of the latest 5,000 calls that ran.
    chart: Histogram
    p50_ms: float | None
    p95_ms: float | None
    p99_ms: float | None


class ToolDetail(ToolSummary):
    server: str
    # The version on show: the latest, or the one asked for.
    version: Version | None
    definition: Definition | None
    # True when the definition is as a model was shown it, which can differ from the server's.
    as_shown_to_model: bool
    parameters: list[Parameter]
    output_fields: list[Parameter]
    versions: list[Version]
    comparison: Comparison | None
    used_by: list[User]
    usage: Usage | None
    recent_calls: list[Call]


def _find(reader: Reader, server: str, name: str) -> ToolState:
    tools = state_of(reader, server).tools
    if tool := next((each for each in tools.values() if each.name == name), None) or tools.get(name):
        return tool
    raise NotFound(f"{reader.public_id(server)} has never listed a tool named {name!r}")


def _versions(reader: Reader, server: str, tool: ToolState) -> tuple[list[Version], dict[str, Definition]]:
    """Oldest first."""
    spans: list[tuple[int, int, str, str]] = []
    latest: dict[str, tuple[str, int]] = {}
    for stretch in stretches_of(reader, server):
        if (entry := stretch.entries.get(tool.remote)) and (entry.has_schema or entry.problem):
            digest, place = latest.get(stretch.lane, ("", 0))
            if digest == entry.digest:
                spans[place] = (spans[place][0], stretch.last.at, stretch.lane, entry.definition)
            else:
                latest[stretch.lane] = (entry.digest, len(spans))
                spans.append((stretch.first.at, stretch.last.at, stretch.lane, entry.definition))
    numbered = list(enumerate(sorted(spans), 1))[-_SHOWN_VERSIONS:]
    wanted = [definition for _, (*_, definition) in numbered] + ([tool.listed.definition] if tool.listed else [])
    definitions = listings.definitions(reader.db, wanted)
    versions = [
        Version(each, number, moment(first), moment(last), lane, definitions[each].fingerprints()[0])
        for number, (first, last, lane, each) in numbered
    ]
    known = {version.input_fingerprint for version in versions}
    proofs = sorted(state_of(reader, server).proofs.items(), key=lambda pair: pair[1])
    unseen = {p.input_fingerprint: at for p, at in proofs if p.remote == tool.remote and p.input_fingerprint}
    for fingerprint, at in list(unseen.items())[-_SHOWN_VERSIONS:]:
        if fingerprint not in known:
            versions.append(
                Version(None, versions[-1].number + 1 if versions else 1, None, moment(at), None, fingerprint)
            )
    return versions, definitions


def _pick(versions: list[Version], wanted: str) -> Version:
    """By number, definition id or input fingerprint."""
    for version in reversed(versions):
        if wanted in (str(version.number), version.id, version.input_fingerprint):
            return version
    raise NotFound("that version of the tool is not known")


def _compare(
    reader: Reader, versions: list[Version], definitions: dict[str, Definition], old: str, new: str
) -> Comparison | None:
    if not old:
        return None
    before, after = _pick(versions, old), _pick(versions, new) if new else versions[-1]
    if before.id is None or after.id is None:
        raise NotFound("only the fingerprint of that version was reported, so it cannot be compared")
    sides = (definitions[before.id], definitions[after.id])
    return Comparison(before, after, *sides, reader.worked_out_once((before.id, after.id), lambda: diff_tools(*sides)))


def _usage(calls: list[run_queries.CallRow]) -> Usage | None:
    ran = [call for call in calls if call.status in ("ok", "error")]
    if not (chart := histogram([(call.at, call.status == "error", call.duration) for call in ran])):
        return None
    durations = sorted(call.duration for call in ran if call.duration is not None)
    return Usage(chart, percentile(durations, 0.5), percentile(durations, 0.95), percentile(durations, 0.99))


def tool_detail(
    reader: Reader, public_id: str, name: str, version: str = "", old: str = "", new: str = ""
) -> ToolDetail:
    server = reader.server_key(public_id)
    tool = _find(reader, server, name)
    versions, definitions = _versions(reader, server, tool)
    definition = definitions[tool.listed.definition] if tool.listed else None
    summary = tool_summary(reader, server, tool, definition)
    shown = next((each for each in reversed(versions) if each.input_fingerprint == summary.input_fingerprint), None)
    if version:
        shown = _pick(versions, version)
        definition = definitions[shown.id] if shown.id else None
    elif definition and not summary.has_schema and not summary.problem:
        definition = Definition(definition.name, description=definition.description)
    calls = run_queries.calls(reader.db, server, tool.remote, CHARTED_CALLS)
    links = reader.run_links([call.run for call in calls[:_SHOWN_CALLS]])
    return ToolDetail(
        **asdict(summary),
        server=reader.public_id(server),
        version=shown,
        definition=definition,
        as_shown_to_model=tool.scope == "glimpse" and summary.has_schema and not version,
        parameters=parameters(definition.input_schema) if definition else [],
        output_fields=parameters(definition.output_schema) if definition else [],
        versions=versions,
        comparison=_compare(reader, versions, definitions, old, new),
        used_by=[] if summary.hidden_by else users_of(reader, server),
        usage=_usage(calls),
        recent_calls=[
            Call(
                links[call.run],
                moment(call.at),
                None if call.duration is None else milliseconds(call.duration),
                call.status,
            )
            for call in calls[:_SHOWN_CALLS]
        ],
    )
