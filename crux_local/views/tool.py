"""One tool: its definition, its versions and its calls."""

from collections.abc import Iterator
from datetime import datetime

from msgspec import Struct
from msgspec.structs import asdict, replace

from crux_local.catalog import history
from crux_local.catalog.availability import ToolState
from crux_local.catalog.definitions import PARTIAL, Definition
from crux_local.catalog.diff.results import ToolDiff
from crux_local.catalog.diff.tools import diff_tools
from crux_local.catalog.parameters import Parameter, parameter_rows
from crux_local.catalog.portability.refusals import ProviderRefusal
from crux_local.catalog.portability.rules import DEFAULT_MODES, OPTIONAL_MODES
from crux_local.errors import NotFound
from crux_local.runs.vocabulary import Capabilities
from crux_local.store import call_queries
from crux_local.units import to_datetime, to_milliseconds
from crux_local.views.charts import Histogram, histogram, percentile
from crux_local.views.consumers import find_offers
from crux_local.views.diffs import diff_change
from crux_local.views.history import find_last_listed, read_history
from crux_local.views.portability import has_original_definition, tool_refusals
from crux_local.views.reader import Reader, RunLink
from crux_local.views.server import ToolSummary, tool_summary
from crux_local.views.server_state import describe_discovery, gateway_names, read_server_state

CHARTED_CALLS = 5000
_SHOWN_CALLS = 10
_SHOWN_VERSIONS = 50


class VersionView(Struct):
    # None for a schema of which only the fingerprint was reported.
    id: str | None
    number: int
    first_seen_at: datetime | None
    last_seen_at: datetime
    scope: str | None
    input_fingerprint: str | None
    output_fingerprint: str | None
    token_cost: int | None
    # The release that the server reported of itself when it first listed this version.
    reported_version: str | None


class VersionComparison(Struct):
    old: VersionView
    new: VersionView
    old_definition: Definition
    new_definition: Definition
    diff: ToolDiff


class RecentCallRow(Struct):
    run: RunLink
    span_id: str
    at: datetime
    duration_ms: float | None
    status: str
    server_inferred: bool


class Usage(Struct):
    """It covers the latest `CHARTED_CALLS` calls, but for those that never reached the tool."""

    chart: Histogram
    p50_ms: float | None
    p95_ms: float | None
    p99_ms: float | None
    # Whether the tool has older calls, which these figures leave out.
    has_older_calls: bool


class ToolDetail(ToolSummary):
    server: str
    # The version on show: the latest, or the one asked for.
    version: VersionView | None
    definition: Definition | None
    # True when the definition is as a model was shown it, which can differ from the server's.
    as_shown_to_model: bool
    parameters: list[Parameter]
    output_fields: list[Parameter]
    # What model providers refuse of this version: by default, and only in a strict or an older mode.
    refusals: list[ProviderRefusal]
    mode_refusals: list[ProviderRefusal]
    versions: list[VersionView]
    comparison: VersionComparison | None
    # How many versions there are. `versions` has only the latest 50, and any that was asked for.
    version_count: int
    # These are remote names, and are set where a change looked like a rename.
    renamed_from: str | None
    renamed_to: str | None
    # The capabilities of the clients that the server does not list it to, while it does to others.
    not_listed_to: tuple[Capabilities, ...]
    usage: Usage | None
    recent_calls: list[RecentCallRow]


def tool_detail(
    reader: Reader, public_id: str, name: str, version: str = "", old: str = "", new: str = ""
) -> ToolDetail:
    """Shows the latest version, or else `version`. With `old`, it compares that with `new` or the latest."""
    server = reader.server_key(public_id)
    tool = _find_tool(reader, server, name)
    versions = _ToolVersions(reader, server, tool.remote)
    definition = reader.definition(tool.listed.definition) if tool.listed else None
    summary = tool_summary(reader, server, tool, definition, find_offers(reader, server)[tool.remote])
    shown = versions.find(version) if version else None
    latest = versions.page_ending_with(shown.number if shown else None)
    if shown:
        definition = reader.definition(shown.id) if shown.id else None
        summary = _summary_at_version(summary, shown, definition)
    else:
        shown = next((each for each in reversed(latest) if each.input_fingerprint == summary.input_fingerprint), None)
        if definition and not summary.has_schema and not summary.problem:
            # Calls have shown that the listed schema is out of date.
            definition = Definition(definition.name, description=definition.description)

    asked_for = [shown] if shown else []
    comparison = None
    if old and latest:
        comparison = versions.compare(versions.find(old), versions.find(new) if new else latest[-1])
        asked_for += [comparison.old, comparison.new]
    by_number = {each.number: each for each in asked_for + latest}
    renamed_from, renamed_to = _find_renames(reader, server, tool.remote)
    aliases = gateway_names(reader, server, tool.remote) if tool.availability == "removed" else []
    calls = call_queries.calls_of_tool(reader.db, server, tool.remote, CHARTED_CALLS + 1, gateway_names=aliases)
    checked = definition if version or has_original_definition(tool) else None
    return ToolDetail(
        **asdict(summary),
        server=reader.public_id(server),
        version=shown,
        definition=definition,
        as_shown_to_model=tool.scope == PARTIAL and summary.has_schema and not version,
        parameters=parameter_rows(definition.input_schema) if definition else [],
        output_fields=parameter_rows(definition.output_schema) if definition else [],
        refusals=tool_refusals(checked, summary.offers, DEFAULT_MODES) if checked else [],
        mode_refusals=tool_refusals(checked, summary.offers, OPTIONAL_MODES) if checked else [],
        versions=[by_number[number] for number in sorted(by_number)],
        version_count=versions.count,
        comparison=comparison,
        renamed_from=renamed_from,
        renamed_to=renamed_to,
        not_listed_to=tool.not_listed_to,
        usage=_summarize_usage(calls),
        recent_calls=_describe_calls(reader, calls[:_SHOWN_CALLS]),
    )


def _find_tool(reader: Reader, server: str, name: str) -> ToolState:
    state = read_server_state(reader, server)
    remote = state.find_remote_name(name)
    if remote is None:
        raise NotFound(f"{reader.public_id(server)} has never listed a tool named {name!r}")
    return state.tools[remote]


class _ToolVersions:
    """The versions of one tool. Only those that are shown have their definitions read."""

    def __init__(self, reader: Reader, server: str, remote: str) -> None:
        self._reader = reader
        self._server = server
        self._remote = remote
        self._history = read_history(reader, server)
        self._listed = _one_for_each_number(self._history.versions.get(remote, []))
        self._only_called = self._find_versions_only_called()
        self.count = len(self._listed) + len(self._only_called)

    def _listed_definitions(self) -> Iterator[tuple[int, str]]:
        """The time and the definition's id of each listing of the tool, newest first.

        One version can have several definitions, which differ only in something cosmetic such as an order.
        """
        for discovery in reversed(self._history.discoveries):
            listed = discovery.comparable
            if listed is not None and self._remote in listed.names:
                yield discovery.at, listed.entries[self._remote].definition

    def _find_versions_only_called(self) -> list[VersionView]:
        """Schemas that calls have named by fingerprint, and that no listing has held."""
        calls = sorted(read_server_state(self._reader, self._server).calls.items(), key=lambda pair: pair[1])
        latest = {call.input_fingerprint: (call, at) for call, at in calls if call.remote == self._remote}
        latest.pop("", None)
        for _, id in self._listed_definitions():
            if not latest:
                break
            latest.pop(self._reader.input_fingerprint(id) or "", None)
        first_number = self._listed[-1].number + 1 if self._listed else 1
        return [
            VersionView(
                id=None,
                number=number,
                first_seen_at=None,
                last_seen_at=to_datetime(at),
                scope=None,
                input_fingerprint=call.input_fingerprint,
                output_fingerprint=call.output_fingerprint or None,
                token_cost=None,
                reported_version=None,
            )
            for number, (call, at) in enumerate(latest.values(), first_number)
        ]

    def _describe(self, version: history.ToolVersion) -> VersionView:
        input_fingerprint, output_fingerprint = self._reader.fingerprints(version.entry.definition)
        last_listed = find_last_listed(self._history, self._remote, before=version.ended_at) or 0
        first_discovery = describe_discovery(self._reader, self._server, version.first)
        return VersionView(
            id=version.entry.definition,
            number=version.number,
            first_seen_at=to_datetime(version.first.at),
            last_seen_at=to_datetime(max(last_listed, version.first.at)),
            scope=version.scope,
            input_fingerprint=input_fingerprint,
            output_fingerprint=output_fingerprint,
            token_cost=version.entry.token_cost,
            reported_version=first_discovery.connection.get("reported_version"),
        )

    def page_ending_with(self, number: int | None) -> list[VersionView]:
        """The latest versions, oldest first. If the numbered one is older than those, the page ends with it."""
        listed = self._listed[-_SHOWN_VERSIONS:]
        if number is not None and listed and number < listed[0].number:
            older = [each for each in self._listed if each.number <= number]
            listed = [*older[-_SHOWN_VERSIONS:], listed[-1]]
        return [*map(self._describe, listed), *self._only_called[-_SHOWN_VERSIONS:]]

    def find(self, wanted: str) -> VersionView:
        """Finds a version by its number, its definition's id or its input fingerprint."""
        for called in self._only_called:
            if wanted in (str(called.number), called.input_fingerprint):
                return called
        for version in reversed(self._listed):
            if wanted == str(version.number):
                return self._describe(version)
        for at, id in self._listed_definitions():
            if wanted == id or (wanted.startswith("sha256:") and wanted == self._reader.input_fingerprint(id)):
                so_far = [version for version in self._listed if version.first.at <= at]
                if so_far:
                    return self._describe(so_far[-1])
        raise NotFound("that version of the tool is not known")

    def compare(self, before: VersionView, after: VersionView) -> VersionComparison:
        if before.id is None or after.id is None:
            raise NotFound("only the fingerprint of that version was reported, so it cannot be compared")
        old = self._reader.definition(before.id)
        new = self._reader.definition(after.id)
        # Where one version is known only from a selection, only what a selection reports can be compared.
        is_trimmed = before.scope != after.scope
        if is_trimmed:
            old = history.trim_to_selection_fields(old)
            new = history.trim_to_selection_fields(new)
        diff = self._reader.cache_by_content((before.id, after.id, is_trimmed), lambda: diff_tools(old, new))
        return VersionComparison(old=before, new=after, old_definition=old, new_definition=new, diff=diff)


def _one_for_each_number(versions: list[history.ToolVersion]) -> list[history.ToolVersion]:
    """The versions that have a definition. One that returned after a removal is joined to its earlier self."""
    by_number: dict[int, history.ToolVersion] = {}
    for version in versions:
        if not version.has_definition:
            continue
        earlier = by_number.get(version.number)
        if earlier is None:
            by_number[version.number] = version
        else:
            fullest = earlier if earlier.scope == "whole" else version
            by_number[version.number] = replace(fullest, first=earlier.first, ended_at=version.ended_at)
    return list(by_number.values())


def _find_renames(reader: Reader, server: str, remote: str) -> tuple[str | None, str | None]:
    """The names from which and to which the tool was last renamed."""
    renamed_from = renamed_to = None
    for change in read_history(reader, server).changes:
        tool = change.tools.get(remote)
        if tool is None or (tool.old and tool.new):
            continue
        renames = diff_change(reader, server, change).renamed if len(change.tools) > 1 else ()
        if tool.new:
            renamed_from = next((each.old for each in renames if each.new == remote), None)
            renamed_to = None
        else:
            renamed_to = next((each.new for each in renames if each.old == remote), None)
    return renamed_from, renamed_to


def _summarize_usage(calls: list[call_queries.ToolCallRow]) -> Usage | None:
    ran = [call for call in calls[:CHARTED_CALLS] if call.status in ("ok", "error")]
    chart = histogram([(call.at, call.status == "error", call.duration) for call in ran])
    if not chart:
        return None
    durations = sorted(call.duration for call in ran if call.duration is not None)
    return Usage(
        chart=chart,
        p50_ms=percentile(durations, 0.5),
        p95_ms=percentile(durations, 0.95),
        p99_ms=percentile(durations, 0.99),
        has_older_calls=len(calls) > CHARTED_CALLS,
    )


def _summary_at_version(summary: ToolSummary, version: VersionView, definition: Definition | None) -> ToolSummary:
    return replace(
        summary,
        description=definition.description if definition else None,
        input_fingerprint=version.input_fingerprint,
        output_fingerprint=version.output_fingerprint,
        has_schema=definition is not None and definition.input_schema is not None,
        token_cost=version.token_cost,
        last_seen_at=version.last_seen_at,
    )


def _describe_calls(reader: Reader, calls: list[call_queries.ToolCallRow]) -> list[RecentCallRow]:
    links = reader.run_links([call.run for call in calls])
    return [
        RecentCallRow(
            run=links[call.run],
            span_id=call.span_id,
            at=to_datetime(call.at),
            duration_ms=None if call.duration is None else to_milliseconds(call.duration),
            status=call.status,
            server_inferred=bool(call.is_inferred),
        )
        for call in calls
    ]
