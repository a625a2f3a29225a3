"""Folds a run's reports into spans, and arranges the spans as a tree."""

from collections import defaultdict
from operator import attrgetter
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import astuple

from crux_local.runs.diagnosis import Phase
from crux_local.runs.spans import Event, Fact, Span, SpanDetail

# Folds the attributes and events of a span's several reports into one.

# These tell one of Crux's events from another of the same name, on either wire.
_MARKS = (
    "crux.definition.id",
    "crux.artifact.kind",
    "crux.resultKind",
    "crux.policyId",
    "crux.serverId",
    "crux.edge.from",
    "crux.edge.to",
)


def _event_identity(event: Event) -> tuple[str, ...]:
    return (event.name, *(str(event.attributes.get(key)) for key in _MARKS))


def merge_details(reports: list[tuple[Span, SpanDetail]]) -> SpanDetail:
    reports = sorted(reports, key=lambda report: (report[0].wire == "otlp", report[0].end or 0))
    merged = SpanDetail(reports[-1][1].origin, {})
    by_wire: dict[str, list[Event]] = {}
    for span, detail in reports:
        merged.attributes |= detail.attributes
        merged.withheld = (merged.withheld or {}) | (detail.withheld or {}) or None
        merged.captured += detail.captured
        merged.kind, merged.message = detail.kind or merged.kind, detail.message or merged.message
        merged.links = detail.links or merged.links
        by_wire.setdefault(span.wire, []).extend(detail.events or ())

    # Records say the most; another wire adds only the kinds of event that those before it lacked.
    events: list[Event] = []
    for wire_events in by_wire.values():
        known = set(map(_event_identity, events))
        events += [event for event in wire_events if _event_identity(event) not in known]
    if any(key.startswith("crux.") for key in merged.attributes):
        # Crux reports one error twice, the second time more fully.
        fullest = max((e for e in events if e.name == "exception"), key=lambda e: len(e.attributes), default=None)
        events = [event for event in events if event.name != "exception" or event is fullest]
    merged.events = sorted(events, key=lambda event: event.at) or None
    return merged


S = TypeVar("S", bound=Struct)

# Wires keep time to different precision, so a root's start can differ a little between them.
_SAME_START = 250_000_000
_wire, _key, _ids = attrgetter("wire"), attrgetter("key"), attrgetter("trace_id", "span_id")
_place = attrgetter("start", "keys")
_WIRE_RANK = {"records": 0, "array": 1, "otlp": 2}
# When reports disagree the more telling status stands: OTel says OK where a record says suspended.
_SPAN_RANK = ("unset", "running", "expired", "ok", "suspended", "error", "blocked").index
_STEP_RANK = (None, "running", "unknown", "ok", "pending", "error", "denied", "blocked", "invalid").index


class Node(Struct, gc=False):
    span: Span
    # The keys under which its reports are stored.
    keys: list[str]
    start: int = 0
    parent: "Node | None" = None
    depth: int = 0


def _overlaid(older: S, newer: S) -> S:
    """A copy of `newer`, with what it leaves out taken from `older`."""
    return type(newer)(*[new or old for old, new in zip(astuple(older), astuple(newer), strict=False)])


def _merged_fact(older: Fact, newer: Fact) -> Fact:
    fact = _overlaid(older, newer)
    if older.status and newer.status:
        fact.status = max(older.status, newer.status, key=_STEP_RANK)
    if older.details and newer.details:
        fact.details = older.details | newer.details
    return fact


def _merged_facts(reports: list[Span]) -> list[Fact] | None:
    facts: dict[tuple[Phase | None, str | None] | None, Fact] = {}
    for report in reports:
        for fact in report.facts or ():
            identity = None if fact.at is None and not fact.names else (fact.phase, fact.ref or fact.server)
            facts[identity] = _merged_fact(facts[identity], fact) if identity in facts else fact
    return sorted(facts.values(), key=lambda fact: fact.at or 0) or None


def _merged(reports: list[Span]) -> Span:
    reports.sort(key=lambda r: (r.status != "expired", _WIRE_RANK[r.wire], r.end or 0, r.start or 0, r.part))
    span = reports[0]
    for report in reports[1:]:
        older, span = span, _overlaid(span, report)
        if older.clue and report.clue and report.clue.cause == "unknown":
            span.clue = older.clue
        if older.model and report.model:
            span.model = _overlaid(older.model, report.model)
        span.status = max(older.status, report.status, key=_SPAN_RANK)
    span.facts = _merged_facts(reports) if span.facts else None
    return span


def _pair_roots(groups: dict[str, list[Span]]) -> None:
    """Each wire names a root differently, so the same root is known by when it started."""
    starts = sorted(
        (report.start, key, report.wire)
        for key, reports in groups.items()
        for report in reports
        if report.is_root and report.start is not None
    )
    first_start, first_key, wires = -_SAME_START, "", set[str]()
    for start, key, wire in starts:
        if key == first_key or key not in groups:
            continue
        if start - first_start < _SAME_START and wire not in wires:
            groups[first_key] += groups.pop(key)
        else:
            first_start, first_key, wires = start, key, set()
        wires.add(wire)


def _nodes(reports: list[Span]) -> tuple[list[Node], dict[tuple[str, str], Node]]:
    """One node a span, and each under every id that a child could name as its parent."""
    on_one_wire = len(set(map(_wire, reports))) == 1
    if on_one_wire and len(set(map(_key, reports))) == len(reports):
        nodes = [Node(span, [span.key], span.start or span.end or 0) for span in reports]
        return nodes, dict(zip(map(_ids, reports), nodes, strict=False))
    groups: dict[str, list[Span]] = defaultdict(list)
    for report in reports:
        groups[report.key].append(report)
    if not on_one_wire:
        _pair_roots(groups)
    nodes, by_id = [], {}
    for group in groups.values():
        span = _merged(group) if len(group) > 1 else group[0]
        nodes.append(node := Node(span, sorted(set(map(_key, group))), span.start or span.end or 0))
        for report in group:
            by_id[report.trace_id, report.span_id] = node
    return nodes, by_id


def build_tree(reports: list[Span]) -> list[Node]:
    """Every span exactly once, depth first, siblings in order of start."""
    nodes, by_id = _nodes(reports)
    nodes.sort(key=_place)
    children: dict[int, list[Node]] = defaultdict(list)
    tops: list[Node] = []
    by_key: dict[str, Node] = {}
    for node in nodes:
        span = node.span
        if span.parent_id:
            parent = by_id.get((span.trace_id, span.parent_id))
            if parent is None and not span.is_root:
                # A record need not carry a trace id; it names its parent by Crux's own id.
                by_key = by_key or {key: each for each in nodes for key in each.keys}
                parent = by_key.get(span.parent_id)
            if parent is not None and parent is not node:
                node.parent = parent
                children[id(parent)].append(node)
                continue
        tops.append(node)
    ordered: list[Node] = []
    _walk(tops, children, ordered)
    if len(ordered) < len(nodes):
        _break_cycles(nodes, children, ordered)
    return ordered


def _walk(tops: list[Node], children: dict[int, list[Node]], ordered: list[Node]) -> None:
    stack = tops[::-1]
    while stack:
        node = stack.pop()
        ordered.append(node)
        if node.parent:
            node.depth = node.parent.depth + 1
        if below := children.pop(id(node), None):
            stack += reversed(below)


def _break_cycles(nodes: list[Node], children: dict[int, list[Node]], ordered: list[Node]) -> None:
    placed = {id(node) for node in ordered}
    for node in nodes:
        if id(node) in placed:
            continue
        # Climb until a span repeats: that one is on the cycle, and not merely below it.
        climbed = set()
        while id(node) not in climbed and node.parent:
            climbed.add(id(node))
            node = node.parent
        children[id(node.parent)] = [each for each in children[id(node.parent)] if each is not node]
        node.parent = None
        before = len(ordered)
        _walk([node], children, ordered)
        placed.update(id(each) for each in ordered[before:])
