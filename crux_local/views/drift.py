"""Changes to tool lists: what each is, whom it affects, and how it stands with the lock."""

from bisect import bisect_left
from collections.abc import Collection, Iterator
from datetime import datetime
from functools import partial
from typing import Literal

from msgspec import Struct

from crux_local.catalog.definitions import Definition
from crux_local.catalog.diff.results import WORST_FIRST, Change, Priority, RankedTool, Severity, ToolDiff, rank_tools
from crux_local.catalog.history import ListChange
from crux_local.runs.vocabulary import AuthoredSettings
from crux_local.store import call_queries
from crux_local.store.sql import END_OF_TIME
from crux_local.units import to_datetime
from crux_local.views.consumers import ToolOffer, find_consumer_ids, find_offers, rule_hiding_from_all, usual_name
from crux_local.views.diffs import diff_change, read_changed_definitions
from crux_local.views.history import read_history
from crux_local.views.lists import time_range
from crux_local.views.lock_status import LockState, is_checked, server_lock
from crux_local.views.project import IMPORT_LOCK
from crux_local.views.reader import Reader, RunLink
from crux_local.views.reviews import RankedChange, Reviews, count_by_severity, ranked_changes
from crux_local.views.server_state import describe_discovery, gateway_names, read_server_state

FEED_PAGE = 10
SHOWN_TOOLS = 12
_COUNTED_CALLS = 500
_LINKED_CALLS = 3
# The precision of a time in a link.
_MICROSECOND = 1000

CheckFailure = Literal["differs", "absent", "failed"]


class CallLink(Struct):
    run: RunLink
    span_id: str
    at: datetime


class Impact(Struct):
    # The last sign that the tool was as it had been. A call that failed after it may have met the change.
    since: datetime
    # When the tool was next as it had been, if it has been.
    until: datetime | None
    # Counts stop at 500, and the latest few of each are linked. A change that is asked for by id has every failed one.
    calls_before: int
    latest_before: list[CallLink]
    failed_since: int
    latest_failed: list[CallLink]


class ToolChange(Struct):
    name: str
    remote_name: str
    kind: Literal["added", "removed", "renamed", "changed"]
    severity: Severity
    # The remote name that it had.
    renamed_from: str | None
    # The first rule, if every consumer hides the tool.
    hidden_by: str | None
    # For a new tool, all that a model reads of it.
    diff: ToolDiff | None
    # Numbers, as on the tool's page.
    old_version: int | None
    new_version: int | None
    # Consumer ids. For a rename, those that were offered the tool under its old name too.
    used_by: list[str]
    offers: list[ToolOffer]
    impact: Impact | None


class DriftEvent(Struct):
    id: str
    server: str
    at: datetime
    at_ns: str
    # `selection` where a tool that came or went may be the doing of an app's filter.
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
    # About the list as a whole, and about the author's rules.
    findings: list[Change]
    tools: list[ToolChange]
    tool_count: int


class DriftFeed(Struct):
    changes: list[DriftEvent]
    # Of changes that have not been reviewed.
    counts: dict[Severity, int]
    reviewed_count: int
    page: int
    next_page: int | None
    # The servers on which `crux check` fails, with the reason.
    failing_check: dict[str, CheckFailure]


def _last_listed(reader: Reader, server: str, change: ListChange, remote: str) -> int:
    observations = read_history(reader, server).discoveries
    for place in reversed(range(bisect_left(observations, change.at, key=lambda each: each.at))):
        listed = observations[place].comparable
        if listed is not None and remote in listed.names:
            return observations[place].at
    return change.at


def _impact(reader: Reader, server: str, change: ListChange, entry: RankedTool, is_whole: bool) -> Impact | None:
    remote = entry.former_name or entry.name
    old = change.tools[remote].old
    if old is None:
        return None
    calls = partial(call_queries.calls_of_tool, reader.db, server, remote)
    since = change.at
    if entry.severity == "breaking":
        # The server changed at some time before anyone listed it again, and calls can fail in between.
        worked = calls(limit=1, until=change.at, only="ok")
        since = max([_last_listed(reader, server, change, remote), *(call.at + _MICROSECOND for call in worked)])
    later = read_history(reader, server).versions[remote][old.number :]
    until = next((each.first.at for each in later if each.entry.digest == old.entry.digest), None)

    before = calls(limit=_COUNTED_CALLS, until=since - 1)
    failed = calls(
        limit=_COUNTED_CALLS,
        since=since,
        until=until or END_OF_TIME,
        only="error",
        gateway_names=gateway_names(reader, server, remote),
    )
    if not before and not failed:
        return None
    linked_before, linked_failed = before[:_LINKED_CALLS], failed if is_whole else failed[:_LINKED_CALLS]
    runs = reader.run_links([call.run for call in linked_before + linked_failed])
    return Impact(
        since=to_datetime(since),
        until=to_datetime(until) if until else None,
        calls_before=len(before),
        latest_before=[CallLink(runs[call.run], call.span_id, to_datetime(call.at)) for call in linked_before],
        failed_since=len(failed),
        latest_failed=[CallLink(runs[call.run], call.span_id, to_datetime(call.at)) for call in linked_failed],
    )


def _tool_change(
    reader: Reader, server: str, change: ListChange, entry: RankedTool, is_whole: bool = False
) -> ToolChange:
    old, new = change.tools[entry.former_name or entry.name].old, change.tools[entry.name].new
    every_offer = find_offers(reader, server)
    offers = every_offer[entry.name]
    used_by = find_consumer_ids(reader, server, offers)
    hidden_by = rule_hiding_from_all(offers)
    if entry.former_name:
        former_offers = every_offer[entry.former_name]
        used_by = list(dict.fromkeys(find_consumer_ids(reader, server, former_offers) + used_by))
        hidden_by = rule_hiding_from_all(former_offers) and hidden_by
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
        impact=_impact(reader, server, change, entry, is_whole),
    )


def changes_between(
    reader: Reader, server: str, tools: Collection[str], after: int, until: int
) -> Iterator[tuple[ListChange, ToolChange]]:
    """Newest first, without what is cosmetic. A tool goes by any of its names, and no tools means all of them."""
    state = read_server_state(reader, server)
    remotes = {state.remote_of(name) for name in tools}
    for change in reversed(read_history(reader, server).changes):
        if after < change.at <= until and (not tools or not remotes.isdisjoint(change.tools)):
            for entry in rank_tools(diff_change(reader, server, change)):
                is_wanted = not tools or entry.name in remotes or (entry.former_name or entry.name) in remotes
                if is_wanted and entry.severity != "cosmetic":
                    yield change, _tool_change(reader, server, change, entry)


def _rule_findings(reader: Reader, change: ListChange, authored: AuthoredSettings) -> tuple[Change, ...]:
    # It loads the runtime, which a start need not wait for.
    with IMPORT_LOCK:
        from crux_local.project.drift import rule_findings

    listed = change.discovery.listed
    unchanged = [Definition(name) for name in sorted(listed.names - change.tools.keys())] if listed else []
    before, after = read_changed_definitions(reader, change)
    return rule_findings(before + unchanged, after + unchanged, authored)


def _findings(reader: Reader, server: str, change: ListChange) -> list[Change]:
    diff = diff_change(reader, server, change)
    # A selection never held the tools that a rule hides.
    if not diff.removed or not change.discovery.names_every_tool:
        return list(diff.findings)
    about_rules: dict[tuple[str, str], Change] = {}
    for authored in read_server_state(reader, server).written:
        if authored.allow or authored.deny or authored.require_approval:
            about_rules |= {(each.path, each.kind): each for each in _rule_findings(reader, change, authored)}
    return [*about_rules.values(), *diff.findings]


def _event(reader: Reader, each: RankedChange, is_accepted: bool, is_whole: bool) -> DriftEvent:
    server, change = each.server, each.change
    before, after = (describe_discovery(reader, server, seen) for seen in (change.previous, change.discovery))
    old, new = (attempt.connection.get("reported_version") for attempt in (before, after))
    if not old or not new or old == new:
        old = new = None
    comes_or_goes = any(step.old is None or step.new is None for step in change.tools.values())
    ranked = rank_tools(diff_change(reader, server, change))
    shown = ranked if is_whole else ranked[:SHOWN_TOOLS]
    failing = server_lock(reader, server).failing if is_checked(reader, server) else frozenset()
    return DriftEvent(
        id=change.id,
        server=reader.public_id(server),
        at=to_datetime(change.at),
        at_ns=str(change.at),
        scope="selection" if comes_or_goes and not change.discovery.names_every_tool else "whole",
        severity=each.severity,
        reviewed=is_accepted or each.lock == "matches",
        accepted=is_accepted,
        lock=each.lock,
        fails_check=each.lock == "differs" and not failing.isdisjoint(change.tools),
        run=after.run,
        old_reported_version=old,
        new_reported_version=new,
        findings=_findings(reader, server, change),
        tools=[_tool_change(reader, server, change, entry, is_whole) for entry in shown],
        tool_count=len(ranked),
    )


def _urgency(each: RankedChange) -> tuple[bool, int, int]:
    """Text that is concealed from a person comes even before a break, which shows itself soon enough."""
    return each.harm != Priority.SUSPICIOUS_TEXT, WORST_FIRST.index(each.severity), each.harm


def _failing_check(reader: Reader, servers: Collection[str]) -> dict[str, CheckFailure]:
    found: dict[str, CheckFailure] = {}
    for server in (each for each in servers if is_checked(reader, each)):
        state = server_lock(reader, server).state
        if state == "differs" or state == "absent":
            found[server] = state
        elif read_server_state(reader, server).is_failing:
            found[server] = "failed"
    return found


def drift_feed(
    reader: Reader,
    server: str = "",
    reviewed: bool = False,
    page: int = 1,
    change: str = "",
    *,
    since: str = "",
    until: str = "",
    in_place: Collection[str] = (),
    stop_at_last_page: bool = False,
) -> DriftFeed:
    """Changes to review come worst first, and reviewed ones newest first. `change` asks for one, with all its tools.

    `in_place` has the `at_ns` of changes that were just accepted or reopened, and that stay where they were.
    """
    servers = [reader.server_key(server)] if server else reader.servers()
    reviews, during = Reviews(reader), time_range(since, until)
    within = [
        each for id in servers for each in ranked_changes(reader, id) if during.since <= each.change.at < during.until
    ]
    every = [(each, reviews.is_settled(each)) for each in within]
    if change:
        shown = [each for each, _ in every if each.change.id == change]
    else:
        kept = {int(at) for at in in_place}
        shown = [each for each, is_settled in every if is_settled == reviewed or each.change.at in kept]
    shown.sort(key=lambda each: -each.change.at)
    if not reviewed:
        shown.sort(key=_urgency)

    last_page = max(-(-len(shown) // FEED_PAGE), 1)
    page = min(page, last_page) if stop_at_last_page else page
    return DriftFeed(
        changes=[
            _event(reader, each, reviews.is_accepted(each), is_whole=bool(change))
            for each in shown[(page - 1) * FEED_PAGE : page * FEED_PAGE]
        ],
        counts=count_by_severity(each for each, is_settled in every if not is_settled),
        reviewed_count=sum(is_settled for _, is_settled in every),
        page=page,
        next_page=page + 1 if page < last_page else None,
        failing_check=_failing_check(reader, servers),
    )
