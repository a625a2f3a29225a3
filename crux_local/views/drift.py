"""Changes to tool lists: what each is, whom it affects, and how it stands with the lock."""

from collections.abc import Collection, Iterator
from datetime import datetime
from functools import partial
from itertools import chain
from math import ceil
from typing import Literal

from msgspec import Struct

from crux_local.catalog.definitions import Definition
from crux_local.catalog.diff.results import WORST_FIRST, Change, Priority, RankedTool, Severity, ToolDiff, rank_tools
from crux_local.catalog.history import ListChange, ToolVersion
from crux_local.runs.vocabulary import AuthoredSettings
from crux_local.store import call_queries
from crux_local.store.sql import END_OF_TIME
from crux_local.units import to_datetime
from crux_local.views.consumers import ToolOffer, find_consumer_ids, find_offers, rule_hiding_from_all, usual_name
from crux_local.views.diffs import diff_change, read_changed_definitions
from crux_local.views.history import find_last_listed, read_history
from crux_local.views.lists import time_range
from crux_local.views.lock_status import LockState, is_checked, server_lock
from crux_local.views.project import IMPORT_LOCK
from crux_local.views.reader import Reader, RunLink
from crux_local.views.reviews import RankedChange, Reviews, count_by_severity, ranked_changes
from crux_local.views.server_state import describe_discovery, gateway_names, read_server_state

_CHANGES_A_PAGE = 10
_TOOLS_IN_FEED = 12
COUNTED_CALLS = 500
_LINKED_CALLS = 3
# The precision of a time in a link.
_MICROSECOND = 1000

CheckFailure = Literal["differs", "absent", "failed"]


class CallLink(Struct):
    run: RunLink
    span_id: str
    at: datetime


class Impact(Struct):
    """The calls to a tool before and after it changed."""

    # The last sign that the tool was as it had been. A call that failed after it may have met the change.
    since: datetime
    # When the tool was next as it had been, if it has been.
    until: datetime | None
    # Counts stop at `COUNTED_CALLS`, and the latest few calls of each count are linked.
    # A change that is asked for by its id links every failed call that was counted.
    calls_before: int
    latest_before: list[CallLink]
    failed_since: int
    latest_failed: list[CallLink]


class ToolChange(Struct):
    name: str
    remote_name: str
    kind: Literal["added", "removed", "renamed", "changed"]
    severity: Severity
    # The remote name that the tool had before.
    renamed_from: str | None
    # If every consumer hides the tool, the first one's rule.
    hidden_by: str | None
    # For a new tool, this has all that a model reads of it.
    diff: ToolDiff | None
    # The numbers of the versions, as on the tool's page.
    old_version: int | None
    new_version: int | None
    # The ids of consumers. After a rename, those that were offered the tool under its old name count too.
    used_by: list[str]
    offers: list[ToolOffer]
    impact: Impact | None
    # When the tool was next as it had been before this change, if it has been.
    undone_at: datetime | None


class DriftEvent(Struct):
    """All that one discovery showed to have changed on one server."""

    id: str
    server: str
    at: datetime
    at_ns: str
    # This is `selection` where a tool may have come or gone because an app's filter changed.
    scope: Literal["whole", "selection"]
    severity: Severity
    # Whether it no longer awaits review: a person has accepted it, or the lock holds it.
    reviewed: bool
    accepted: bool
    lock: LockState
    # Whether `crux check` fails on a tool that this change touched.
    fails_check: bool
    run: RunLink | None
    # The versions that the server reported of itself, where they differ.
    old_reported_version: str | None
    new_reported_version: str | None
    # Changes to the list as a whole, and warnings about the author's rules.
    findings: list[Change]
    tools: list[ToolChange]
    tool_count: int


class DriftFeed(Struct):
    changes: list[DriftEvent]
    # These count the changes that await review.
    counts: dict[Severity, int]
    reviewed_count: int
    page: int
    next_page: int | None
    # The servers on which `crux check` fails, with the reason.
    failing_check: dict[str, CheckFailure]


def drift_feed(
    reader: Reader,
    server: str = "",
    reviewed: bool = False,
    page: int = 1,
    change: str = "",
    *,
    tools: slice = slice(None),
    since: str = "",
    until: str = "",
    in_place: Collection[str] = (),
    stop_at_last_page: bool = False,
) -> DriftFeed:
    """Changes to review come worst first, and reviewed changes newest first. Each has only its first few tools.

    `change` asks for one change by its id, which then has all its tools, or those in `tools`.
    `in_place` has the `at_ns` of changes that were just accepted or reopened, and that stay where they were.
    """
    servers = [reader.server_key(server)] if server else reader.servers()
    during = time_range(since, until)
    reviews = Reviews(reader)
    staying = {int(at) for at in in_place}
    unreviewed = []
    shown = []
    reviewed_count = 0
    for ranked in chain.from_iterable(ranked_changes(reader, id) for id in servers):
        if not during.since <= ranked.change.at < during.until:
            continue
        is_settled = reviews.is_settled(ranked)
        if is_settled:
            reviewed_count += 1
        else:
            unreviewed.append(ranked)
        is_in_feed = is_settled == reviewed or ranked.change.at in staying
        if ranked.change.id == change or (is_in_feed and not change):
            shown.append(ranked)
    shown.sort(key=lambda ranked: -ranked.change.at)
    if not reviewed:
        shown.sort(key=_urgency)

    last_page = max(ceil(len(shown) / _CHANGES_A_PAGE), 1)
    if stop_at_last_page:
        page = min(page, last_page)
    on_page = shown[(page - 1) * _CHANGES_A_PAGE : page * _CHANGES_A_PAGE]
    return DriftFeed(
        changes=[_describe_event(reader, ranked, reviews, tools if change else None) for ranked in on_page],
        counts=count_by_severity(unreviewed),
        reviewed_count=reviewed_count,
        page=page,
        next_page=page + 1 if page < last_page else None,
        failing_check=_find_failing_servers(reader, servers),
    )


def changes_between(
    reader: Reader, server: str, tools: Collection[str], after: int, until: int
) -> Iterator[tuple[ListChange, ToolChange]]:
    """The tools' changes, newest first, without cosmetic ones. Any of a tool's names will do.

    With no tools named, it gives the changes to all of them.
    """
    state = read_server_state(reader, server)
    remotes = {state.find_remote_name(name) for name in tools}
    for change in reversed(read_history(reader, server).changes):
        if not after < change.at <= until or (tools and remotes.isdisjoint(change.tools)):
            continue
        for entry in rank_tools(diff_change(reader, server, change)):
            is_wanted = not tools or entry.name in remotes or (entry.former_name or entry.name) in remotes
            if is_wanted and entry.severity != "cosmetic":
                yield change, _describe_tool_change(reader, server, change, entry)


def _urgency(ranked: RankedChange) -> tuple[bool, int, int]:
    """Text that is concealed from a person comes even before a break, which shows itself soon enough."""
    return ranked.priority != Priority.SUSPICIOUS_TEXT, WORST_FIRST.index(ranked.severity), ranked.priority


def _find_failing_servers(reader: Reader, servers: Collection[str]) -> dict[str, CheckFailure]:
    failing: dict[str, CheckFailure] = {}
    for server in servers:
        if not is_checked(reader, server):
            continue
        state = server_lock(reader, server).state
        if state == "differs" or state == "absent":
            failing[server] = state
        elif read_server_state(reader, server).is_failing:
            failing[server] = "failed"
    return failing


def _describe_event(reader: Reader, ranked: RankedChange, reviews: Reviews, tools: slice | None) -> DriftEvent:
    """`tools` is given for a change that has a page to itself. In the feed, a change is shown more briefly."""
    server = ranked.server
    change = ranked.change
    discovery = describe_discovery(reader, server, change.discovery)
    old_version = describe_discovery(reader, server, change.previous).connection.get("reported_version")
    new_version = discovery.connection.get("reported_version")
    if not old_version or not new_version or old_version == new_version:
        old_version = new_version = None
    adds_or_removes = any(tool.old is None or tool.new is None for tool in change.tools.values())
    entries = rank_tools(diff_change(reader, server, change))
    failing = server_lock(reader, server).failing if is_checked(reader, server) else frozenset()
    return DriftEvent(
        id=change.id,
        server=reader.public_id(server),
        at=to_datetime(change.at),
        at_ns=str(change.at),
        scope="selection" if adds_or_removes and not change.discovery.names_every_tool else "whole",
        severity=ranked.severity,
        reviewed=reviews.is_settled(ranked),
        accepted=reviews.is_accepted(ranked),
        lock=ranked.lock,
        fails_check=ranked.lock == "differs" and not failing.isdisjoint(change.tools),
        run=discovery.run,
        old_reported_version=old_version,
        new_reported_version=new_version,
        findings=_collect_findings(reader, server, change),
        tools=[
            _describe_tool_change(reader, server, change, entry, links_every_failure=tools is not None)
            for entry in entries[tools or slice(_TOOLS_IN_FEED)]
        ],
        tool_count=len(entries),
    )


def _collect_findings(reader: Reader, server: str, change: ListChange) -> list[Change]:
    diff = diff_change(reader, server, change)
    # A selection never held the tools that a rule hides.
    if not diff.removed or not change.discovery.names_every_tool:
        return list(diff.findings)
    about_rules: dict[tuple[str, str], Change] = {}
    for authored in read_server_state(reader, server).authored_settings:
        if authored.allow or authored.deny or authored.require_approval:
            about_rules |= {(each.path, each.kind): each for each in _rule_findings(reader, change, authored)}
    return [*about_rules.values(), *diff.findings]


def _rule_findings(reader: Reader, change: ListChange, authored: AuthoredSettings) -> tuple[Change, ...]:
    # This loads the runtime, which is slow to import.
    with IMPORT_LOCK:
        from crux_local.project.drift import rule_findings

    listed = change.discovery.listed
    unchanged = [Definition(name) for name in sorted(listed.names - change.tools.keys())] if listed else []
    before, after = read_changed_definitions(reader, change)
    return rule_findings(before + unchanged, after + unchanged, authored)


def _describe_tool_change(
    reader: Reader, server: str, change: ListChange, entry: RankedTool, *, links_every_failure: bool = False
) -> ToolChange:
    old = change.tools[entry.former_name or entry.name].old
    new = change.tools[entry.name].new
    every_offer = find_offers(reader, server)
    offers = every_offer[entry.name]
    used_by = find_consumer_ids(reader, server, offers)
    hidden_by = rule_hiding_from_all(offers)
    if entry.former_name:
        former_offers = every_offer[entry.former_name]
        used_by = list(dict.fromkeys(find_consumer_ids(reader, server, former_offers) + used_by))
        if not rule_hiding_from_all(former_offers):
            hidden_by = None
    undone_at = _find_return(reader, server, entry.former_name or entry.name, old) if old else None
    return ToolChange(
        name=usual_name(offers),
        remote_name=entry.name,
        kind=entry.kind,
        severity=entry.severity,
        renamed_from=entry.former_name,
        hidden_by=hidden_by,
        diff=entry.diff,
        old_version=old.number if old else None,
        new_version=new.number if new and new.has_definition else None,
        used_by=used_by,
        offers=offers,
        impact=_find_impact(reader, server, change, entry, until=undone_at, links_every_failure=links_every_failure),
        undone_at=to_datetime(undone_at) if undone_at else None,
    )


def _find_return(reader: Reader, server: str, remote: str, old: ToolVersion) -> int | None:
    """When the definition of this version was next listed, after the version had ended."""
    later = (each for each in read_history(reader, server).versions[remote] if each.first.at > old.first.at)
    return next((each.first.at for each in later if each.entry.digest == old.entry.digest), None)


def _find_impact(
    reader: Reader, server: str, change: ListChange, entry: RankedTool, *, until: int | None, links_every_failure: bool
) -> Impact | None:
    remote = entry.former_name or entry.name
    if change.tools[remote].old is None:
        return None
    history = read_history(reader, server)
    read_calls = partial(call_queries.calls_of_tool, reader.db, server, remote)
    since = change.at
    if entry.severity == "breaking":
        # The server changed at some time before anyone listed it again, and calls can fail in between.
        worked = read_calls(limit=1, until=change.at, only="ok")
        since = find_last_listed(history, remote, before=change.at) or change.at
        if worked:
            since = max(since, worked[0].at + _MICROSECOND)

    before = read_calls(limit=COUNTED_CALLS, until=since - 1)
    failed = read_calls(
        limit=COUNTED_CALLS,
        since=since,
        until=until or END_OF_TIME,
        only="error",
        gateway_names=gateway_names(reader, server, remote),
    )
    if not before and not failed:
        return None
    linked_before = before[:_LINKED_CALLS]
    linked_failed = failed if links_every_failure else failed[:_LINKED_CALLS]
    runs = reader.run_links([call.run for call in linked_before + linked_failed])
    return Impact(
        since=to_datetime(since),
        until=to_datetime(until) if until else None,
        calls_before=len(before),
        latest_before=[CallLink(runs[call.run], call.span_id, to_datetime(call.at)) for call in linked_before],
        failed_since=len(failed),
        latest_failed=[CallLink(runs[call.run], call.span_id, to_datetime(call.at)) for call in linked_failed],
    )
