"""Merges the reports of each span into one, and arranges a run's spans as a tree."""

from collections import defaultdict
from operator import attrgetter
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import astuple

from crux_local.runs.diagnosis import Phase
from crux_local.runs.spans import Event, Fact, Span, SpanDetail

S = TypeVar("S", bound=Struct)

# Formats keep time to different precision, so a root's start can differ by this much between them.
_SAME_START_NS = 250_000_000
# Where reports of one span disagree, the format or the status that comes later here stands. For example,
# OpenTelemetry says `ok` of a span that a Crux record knows to be `suspended`.
_FORMAT_RANK = ("records", "array", "otlp").index
_SPAN_STATUS_RANK = ("unset", "running", "expired", "ok", "suspended", "error", "blocked").index
_STEP_STATUS_RANK = (None, "running", "unknown", "ok", "pending", "error", "denied", "blocked", "invalid").index
# These attributes tell one of Crux's events from another of the same name, in every format.
_EVENT_IDENTITY_KEYS = (
    "crux.definition.id",
    "crux.artifact.kind",
    "crux.resultKind",
    "crux.policyId",
    "crux.serverId",
    "crux.edge.from",
    "crux.edge.to",
)


class Node(Struct, eq=False, gc=False):
    """A span in its run's tree. Nodes compare by identity, so they can be the keys of a dict."""

    span: Span
    # The keys under which its reports are stored.
    keys: list[str]
    # A span that was reported without a start is placed at its end.
    start: int = 0
    parent: "Node | None" = None
    depth: int = 0

    @property
    def end(self) -> int:
        return self.span.end or self.start


def build_tree(reports: list[Span]) -> list[Node]:
    """Every span exactly once, depth first, with siblings in order of start."""
    nodes, by_id = _make_nodes(reports)
    nodes.sort(key=attrgetter("start", "keys"))
    children: dict[Node, list[Node]] = defaultdict(list)
    tops: list[Node] = []
    by_key: dict[str, Node] = {}
    for node in nodes:
        span = node.span
        if span.parent_id:
            parent = by_id.get((span.trace_id, span.parent_id))
            if parent is None and not span.is_root:
                # A Crux record need not carry a trace id, and names its parent by Crux's own id.
                by_key = by_key or {key: each for each in nodes for key in each.keys}
                parent = by_key.get(span.parent_id)
            if parent is not None and parent is not node:
                node.parent = parent
                children[parent].append(node)
                continue
        tops.append(node)
    if not children:
        return tops
    ordered = _walk(tops, children)
    if len(ordered) < len(nodes):
        ordered += _break_cycles(nodes, children, placed=set(ordered))
    return ordered


def _make_nodes(reports: list[Span]) -> tuple[list[Node], dict[tuple[str, str], Node]]:
    """One node a span; and the nodes by every trace id and span id that a child could name as its parent."""
    has_one_format = len({report.format for report in reports}) == 1
    if has_one_format and len({report.key for report in reports}) == len(reports):
        # This is the usual case, in which nothing has to be merged.
        nodes = [Node(span, [span.key], span.start or span.end or 0) for span in reports]
        return nodes, {(node.span.trace_id, node.span.span_id): node for node in nodes}
    groups: dict[str, list[Span]] = defaultdict(list)
    for report in reports:
        groups[report.key].append(report)
    if not has_one_format:
        _pair_roots(groups)
    nodes = []
    by_id = {}
    for group in groups.values():
        span = _merge_reports(group) if len(group) > 1 else group[0]
        node = Node(span, sorted({report.key for report in group}), span.start or span.end or 0)
        nodes.append(node)
        for report in group:
            by_id[report.trace_id, report.span_id] = node
    return nodes, by_id


def _pair_roots(groups: dict[str, list[Span]]) -> None:
    """Joins the groups that report one root. Each format names a root differently, so it is known by its start."""
    roots = [report for reports in groups.values() for report in reports if report.is_root and report.start is not None]
    roots.sort(key=attrgetter("start", "key", "format"))
    first_start = -_SAME_START_NS
    first_key = ""
    formats_seen: set[str] = set()
    for root in roots:
        if root.key == first_key or root.key not in groups:
            continue
        start = root.start or 0
        if start - first_start < _SAME_START_NS and root.format not in formats_seen:
            groups[first_key] += groups.pop(root.key)
        else:
            first_start = start
            first_key = root.key
            formats_seen.clear()
        formats_seen.add(root.format)


def _walk(tops: list[Node], children: dict[Node, list[Node]]) -> list[Node]:
    """These nodes and all that are under them, depth first. It sets their depths, and uses up `children`."""
    ordered = []
    stack = tops[::-1]
    while stack:
        node = stack.pop()
        ordered.append(node)
        if node.parent:
            node.depth = node.parent.depth + 1
        if node in children:
            stack += reversed(children.pop(node))
    return ordered


def _break_cycles(nodes: list[Node], children: dict[Node, list[Node]], placed: set[Node]) -> list[Node]:
    """Orders the nodes that no walk from the top reached, because spans name each other as parents."""
    ordered = []
    for node in nodes:
        if node in placed:
            continue
        # Climb until a span repeats: that span is on the cycle, and not merely below it.
        climbed = set()
        while node not in climbed and node.parent:
            climbed.add(node)
            node = node.parent
        if node.parent:
            children[node.parent].remove(node)
            node.parent = None
        subtree = _walk([node], children)
        placed.update(subtree)
        ordered += subtree
    return ordered


def _merge_reports(reports: list[Span]) -> Span:
    reports.sort(key=_precedence)
    span = reports[0]
    for report in reports[1:]:
        older = span
        span = _overlay(older, report)
        if older.error and report.error and report.error.cause == "unknown":
            span.error = older.error
        if older.model and report.model:
            span.model = _overlay(older.model, report.model)
        span.status = max(older.status, report.status, key=_SPAN_STATUS_RANK)
    span.facts = _merge_facts(reports) if span.facts else None
    return span


def _precedence(report: Span) -> tuple[object, ...]:
    """A sort key. The fields of a report replace those of the reports before it, whichever arrived first."""
    return report.status != "expired", _FORMAT_RANK(report.format), report.end or 0, report.start or 0, report.part


def _overlay(older: S, newer: S) -> S:
    """A copy of `newer`, with what it leaves out taken from `older`."""
    return type(newer)(*[new or old for old, new in zip(astuple(older), astuple(newer), strict=False)])


def _merge_facts(reports: list[Span]) -> list[Fact] | None:
    # The span's own fact is under None. The facts of its events and listings are told apart by what they are about.
    facts: dict[tuple[Phase | None, str | None] | None, Fact] = {}
    for report in reports:
        for fact in report.facts or ():
            identity = None if fact.at is None and not fact.names else (fact.phase, fact.ref or fact.server)
            facts[identity] = _merge_two_facts(facts[identity], fact) if identity in facts else fact
    return sorted(facts.values(), key=lambda fact: fact.at or 0) or None


def _merge_two_facts(older: Fact, newer: Fact) -> Fact:
    fact = _overlay(older, newer)
    if older.status and newer.status:
        fact.status = max(older.status, newer.status, key=_STEP_STATUS_RANK)
    if older.details and newer.details:
        fact.details = older.details | newer.details
    return fact


def merge_details(reports: list[tuple[Span, SpanDetail]]) -> SpanDetail:
    """The attributes, events and links of one span's reports together."""
    reports = sorted(reports, key=lambda report: (report[0].format == "otlp", report[0].end or 0))
    merged = SpanDetail(reports[-1][1].origin, {})
    events_by_format: dict[str, list[Event]] = defaultdict(list)
    for span, detail in reports:
        merged.attributes |= detail.attributes
        if detail.withheld:
            merged.withheld = (merged.withheld or {}) | detail.withheld
        merged.captured += detail.captured
        merged.kind = detail.kind or merged.kind
        merged.message = detail.message or merged.message
        merged.links = detail.links or merged.links
        events_by_format[span.format] += detail.events or ()

    # Crux records say the most, so each later format adds only the kinds of event that are still missing.
    events: list[Event] = []
    for format_events in events_by_format.values():
        known = set(map(_event_identity, events))
        events += [event for event in format_events if _event_identity(event) not in known]
    if any(key.startswith("crux.") for key in merged.attributes):
        # Crux reports one error twice, the second time more fully.
        exceptions = [event for event in events if event.name == "exception"]
        fullest = max(exceptions, key=lambda event: len(event.attributes), default=None)
        events = [event for event in events if event.name != "exception" or event is fullest]
    merged.events = sorted(events, key=attrgetter("at")) or None
    return merged


def _event_identity(event: Event) -> tuple[str, ...]:
    return (event.name, *(str(event.attributes.get(key)) for key in _EVENT_IDENTITY_KEYS))
