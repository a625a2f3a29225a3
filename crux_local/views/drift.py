"""Changes to tool lists: how bad each is, and whom it affects."""

from collections import Counter
from collections.abc import Iterable
from datetime import datetime
from typing import Literal

from msgspec import Struct

from crux_local.catalog.diff import Change, Severity, ToolDiff, worst
from crux_local.catalog.diff.findings import WORST_FIRST
from crux_local.runs.vocabulary import Authored
from crux_local.store import catalog_queries, run_queries
from crux_local.views.authorship import User
from crux_local.views.common import IMPORTING, RunLink, moment
from crux_local.views.evidence import attempt_of, state_of, users_of
from crux_local.views.history import Drift, definitions_of, diff_of, drifts_of
from crux_local.views.reader import Reader

FEED_PAGE = 10
SHOWN_TOOLS = 12
_COUNTED_CALLS = 500
_LINKED_RUNS = 3


class Impact(Struct):
    # Counts stop at 500.
    calls_before: int
    runs_before: list[RunLink]
    failed_since: int
    failed_runs: list[RunLink]


class ToolChange(Struct):
    name: str
    remote_name: str
    kind: Literal["added", "removed", "renamed", "changed"]
    severity: Severity
    renamed_from: str | None
    # The rule that keeps the tool from the model.
    hidden_by: str | None
    # What a model would read of a new tool.
    description: str | None
    diff: ToolDiff | None
    # Definition ids, for the tool page's comparison.
    old_version: str | None
    new_version: str | None
    used_by: list[User]
    impact: Impact | None


class DriftEvent(Struct):
    id: str
    server: str
    at: datetime
    at_ns: str
    scope: str
    severity: Severity
    reviewed: bool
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
    next_page: int | None


def _impact(reader: Reader, drift: Drift, remote: str) -> Impact | None:
    before = run_queries.calls(reader.db, drift.server, remote, _COUNTED_CALLS, until=drift.at)
    since = run_queries.calls(reader.db, drift.server, remote, _COUNTED_CALLS, since=drift.at, only="error")
    if not before and not since:
        return None
    runs = [list(dict.fromkeys(call.run for call in calls))[:_LINKED_RUNS] for calls in (before, since)]
    links = reader.run_links(runs[0] + runs[1])
    return Impact(len(before), [links[n] for n in runs[0]], len(since), [links[n] for n in runs[1]])


def _ranked(reader: Reader, drift: Drift) -> list[tuple[Severity, str, str | None]]:
    """The severity, remote name and any former name of each tool that changed, worst first."""
    lists = diff_of(reader, drift).lists
    renamed = {rename.new: rename.old for rename in lists.renamed}
    ranked: list[tuple[Severity, str, str | None]] = [
        (diff.severity, name, None) for name, diff in lists.changed.items()
    ]
    ranked += [("breaking", name, None) for name in lists.removed if name not in renamed.values()]
    ranked += [("breaking" if name in renamed else "risky", name, renamed.get(name)) for name in lists.added]
    return sorted(ranked, key=lambda each: (WORST_FIRST.index(each[0]), each[1]))


def _tool_change(reader: Reader, drift: Drift, severity: Severity, remote: str, former: str | None) -> ToolChange:
    diffs = diff_of(reader, drift)
    old, new = drift.before.entries.get(former or remote), drift.after.entries.get(remote)
    entry = new or old
    assert entry is not None
    return ToolChange(
        entry.name,
        remote,
        "renamed" if former else "changed" if old and new else "added" if new else "removed",
        severity,
        old.name if former and old else None,
        entry.hidden_by,
        diffs.added[remote].description if old is None else None,
        diffs.renames.get(remote) or diffs.lists.changed.get(remote),
        old.definition if old else None,
        new.definition if new else None,
        [] if entry.hidden_by and (not old or old.hidden_by) else users_of(reader, drift.server),
        _impact(reader, drift, former or remote) if old else None,
    )


def changes_to(reader: Reader, drift: Drift, tool: str) -> list[ToolChange]:
    """By either of the tool's names."""
    remotes = {e.remote for s in (drift.before, drift.after) for e in s.entries.values() if tool in (e.remote, e.name)}
    if remotes.isdisjoint(drift.touched):
        return []
    return [_tool_change(reader, drift, *each) for each in _ranked(reader, drift) if remotes & {each[1], each[2]}]


def _rule_findings(reader: Reader, drift: Drift, authored: Authored) -> tuple[Change, ...]:
    # It loads the runtime, which a start need not wait for.
    with IMPORTING:
        from crux_local.project.rules import rule_findings

    return rule_findings(*definitions_of(reader, drift), authored)


def _findings(reader: Reader, drift: Drift) -> list[Change]:
    lists = diff_of(reader, drift).lists
    # A selection never held the tools that a rule hides.
    if not (lists.removed and drift.after.lane == "whole" and (authored := state_of(reader, drift.server).authored)):
        return list(lists.findings)
    about_rules = reader.worked_out_once((drift.id, authored), lambda: _rule_findings(reader, drift, authored))
    return [*about_rules, *lists.findings]


def _severity(reader: Reader, drift: Drift) -> Severity:
    return worst([diff_of(reader, drift).severity, *(finding.severity for finding in _findings(reader, drift))])


def _event(reader: Reader, drift: Drift, severity: Severity, reviewed: bool, most_tools: int) -> DriftEvent:
    before, after = (attempt_of(reader, drift.server, row) for row in (drift.before.last, drift.after.first))
    old, new = (attempt.connection.get("reported_version") for attempt in (before, after))
    if not old or not new or old == new:
        old = new = None
    ranked = _ranked(reader, drift)
    return DriftEvent(
        drift.id, reader.public_id(drift.server), moment(drift.at), str(drift.at), drift.after.lane, severity, reviewed,
        after.run, old, new,
        findings=_findings(reader, drift),
        tools=[_tool_change(reader, drift, *each) for each in ranked[:most_tools]],
        tool_count=len(ranked),
    )  # fmt: skip


def judged(reader: Reader, server: str) -> list[tuple[Drift, Severity]]:
    """Newest first, without those in which only noise changed."""

    def work_out() -> list[tuple[Drift, Severity]]:
        pairs = ((drift, _severity(reader, drift)) for drift in drifts_of(reader, server))
        return [(drift, severity) for drift, severity in pairs if severity != "cosmetic"]

    return reader.remembered(server, "judged", work_out)


def _marked(reader: Reader, servers: Iterable[str]) -> list[tuple[Drift, Severity, bool]]:
    """Each change, with whether it has been reviewed."""
    found = [pair for server in servers for pair in judged(reader, server)]
    reviews = catalog_queries.reviews(reader.db, [drift.id for drift, _ in found])
    return [(drift, severity, reviews.get(drift.id, -1) >= drift.at) for drift, severity in found]


def _counts(marked: list[tuple[Drift, Severity, bool]]) -> dict[Severity, int]:
    counts = Counter(severity for _, severity, reviewed in marked if not reviewed)
    return {severity: counts[severity] for severity in WORST_FIRST if counts[severity]}


def unreviewed(reader: Reader, servers: Iterable[str]) -> dict[Severity, int]:
    """Worst first."""
    return _counts(_marked(reader, servers))


def drift_feed(reader: Reader, server: str = "", reviewed: bool = False, page: int = 1, change: str = "") -> DriftFeed:
    """Worst first, then newest. With `change`, that one alone, with all of its tools."""
    marked = _marked(reader, [reader.server_key(server)] if server else reader.revisions)
    shown = [each for each in marked if (each[0].id == change if change else each[2] == reviewed)]
    shown.sort(key=lambda each: (0 if reviewed else WORST_FIRST.index(each[1]), -each[0].at))
    events = [
        _event(reader, *each, most_tools=len(each[0].touched) if change else SHOWN_TOOLS)
        for each in shown[(page - 1) * FEED_PAGE : page * FEED_PAGE]
    ]
    next_page = page + 1 if len(shown) > page * FEED_PAGE else None
    return DriftFeed(events, _counts(marked), sum(done for _, _, done in marked), next_page)
