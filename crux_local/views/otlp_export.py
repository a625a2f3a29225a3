"""Runs as OTLP JSON. Any trace viewer can read it, and importing it gives the same runs and Catalog."""

import json
import math
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from hashlib import blake2b
from typing import Any

from crux_local.ingest.formats.otlp import DROPPED_ATTRIBUTES, DROPPED_EVENTS, DROPPED_LINKS, TRACE_STATE
from crux_local.ingest.instrumentations.exported import EXPORT_ATTRIBUTE, ExportedHistory, ExportedSpan
from crux_local.limits import REQUEST_BYTES, REQUEST_RUN_SPANS, SPAN_BYTES
from crux_local.runs.run import assemble
from crux_local.runs.spans import Origin, Span, SpanDetail
from crux_local.runs.tree import Node, merge_details
from crux_local.store import discoveries, listings
from crux_local.store.reports import reports_of_run, spans_of_run
from crux_local.store.run_queries import RunFilter, RunRow
from crux_local.store.sql import encode
from crux_local.views.lists import LARGEST_PAGE
from crux_local.views.reader import Reader
from crux_local.views.run_detail import find_run
from crux_local.views.run_list import list_runs

# A line is one request. This leaves room under the limit for the span that fills it.
LINE_BYTES = REQUEST_BYTES // 2
_LINE_SPANS = REQUEST_RUN_SPANS // 2
# Beyond this, listings travel in spans of their own. Escaping can double a listing's size twice over.
_LISTING_BYTES_A_SPAN = SPAN_BYTES // 16
_DISCOVERIES_A_SPAN = 10_000
# The attributes that stand for fields of OTLP, with each field's name and type.
_EVENT_FIELDS: dict[str, tuple[str, type]] = {DROPPED_ATTRIBUTES: ("droppedAttributesCount", int)}
_LINK_FIELDS = _EVENT_FIELDS | {TRACE_STATE: ("traceState", str)}
_SPAN_FIELDS = _LINK_FIELDS | {DROPPED_EVENTS: ("droppedEventsCount", int), DROPPED_LINKS: ("droppedLinksCount", int)}
_STATUS_CODES = {"ok": 1, "suspended": 1, "error": 2, "blocked": 2}
# ASCII only, so that no control character in a string reaches a terminal.
_dumps = json.JSONEncoder(separators=(",", ":")).encode
_is_hex = re.compile(r"0*[1-9a-f][0-9a-f]*").fullmatch

Json = dict[str, Any]


def _value(value: Any) -> Json:
    match value:
        case str():
            return {"stringValue": value}
        case bool():
            return {"boolValue": value}
        case int():
            return {"intValue": str(value)}
        case float():
            return {"doubleValue": value if math.isfinite(value) else json.dumps(value)}
        case list():
            return {"arrayValue": {"values": [_value(each) for each in value]}}
    return {}


def _attributes(attributes: Json) -> list[Json]:
    return [{"key": key, "value": _value(value)} for key, value in attributes.items()]


def _attributes_and_fields(attributes: Json, fields: dict[str, tuple[str, type]]) -> Json:
    """Puts back into OTLP's own fields what came from them."""
    moved = {key: name for key, (name, kind) in fields.items() if attributes.get(key) and type(attributes[key]) is kind}
    rest = {key: value for key, value in attributes.items() if key not in moved}
    return {name: attributes[key] for key, name in moved.items()} | {"attributes": _attributes(rest)}


def _hex_id(given: str, size: int) -> str:
    """Crux's own wires have ids that OTLP cannot carry."""
    return given if len(given) == 2 * size and _is_hex(given) else blake2b(given.encode(), digest_size=size).hexdigest()


def _otlp_span(node: Node, detail: SpanDetail, trace: str) -> Json:
    span = node.span
    parent = node.parent.span.span_id if node.parent else span.parent_id
    events = [
        {"name": event.name, "timeUnixNano": str(event.at)} | _attributes_and_fields(event.attributes, _EVENT_FIELDS)
        for event in detail.events or ()
    ]
    links = [
        {"traceId": link.trace_id, "spanId": link.span_id} | _attributes_and_fields(link.attributes, _LINK_FIELDS)
        for link in detail.links or ()
    ]
    fields = {
        "traceId": _hex_id(span.trace_id or trace, 16),
        "spanId": _hex_id(span.span_id, 8),
        "parentSpanId": parent and _hex_id(parent, 8),
        "name": span.name,
        "kind": detail.kind,
        "startTimeUnixNano": str(node.start),
        "endTimeUnixNano": str(span.end or node.start),
        "events": events,
        "links": links,
        "status": {"code": _STATUS_CODES.get(span.status, 0), "message": detail.message},
    }
    present = {name: value for name, value in fields.items() if value}
    return present | _attributes_and_fields(detail.attributes, _SPAN_FIELDS)


def _envelope(name: str, at: int = 1) -> Json:
    """A span to carry what no real one can. Importing does not store it."""
    ids = {"traceId": _hex_id("catalog", 16), "spanId": _hex_id(f"{name} {at}", 8)}
    return ids | {"name": "crux.catalog", "startTimeUnixNano": str(at), "endTimeUnixNano": str(at), "attributes": []}


class _ExportLine:
    """One line of the output. It has every listing that its spans name, so it can be sent alone."""

    def __init__(self, reader: Reader) -> None:
        self.size = 0
        # As the limit on spans of one run counts them.
        self.span_count = 0
        self._db = reader.db
        self._resources: list[tuple[Origin, list[str]]] = []
        self._places: dict[bytes, int] = {}
        # The first resource that has each listing. Importing must meet it before any span that names it.
        self._listings: dict[str, int] = {}

    def add(self, origin: Origin, span: Json, exported: ExportedSpan) -> None:
        place = self._places.setdefault(key := encode(origin), len(self._resources))
        if place == len(self._resources):
            self._resources.append((origin, []))
            self.size += 3 * len(key)
            exported.resource_withheld = origin.withheld
        refs = [fact.listing for report in exported.reports for fact in report.facts or ()]
        refs += [outcome.listing for outcome, _ in exported.history.discoveries] if exported.history else []
        for ref in refs:
            if ref and self._listings.get(ref.id, math.inf) > place:
                self._listings[ref.id] = place
                listing = encode(listings.whole(self._db, ref.id)).decode()
                if len(listing) + sum(map(len, exported.listings.values())) <= _LISTING_BYTES_A_SPAN:
                    exported.listings[ref.id] = listing
                else:
                    self._append(place, _envelope(ref.id), ExportedSpan(listings={ref.id: listing}))
        self._append(place, span, exported)

    def _append(self, place: int, span: Json, exported: ExportedSpan) -> None:
        span["attributes"].append({"key": EXPORT_ATTRIBUTE, "value": _value(encode(exported).decode())})
        text = _dumps(span)
        self._resources[place][1].append(text)
        self.size += len(text)
        self.span_count += sum(2 * len(report.facts or ()) or 1 for report in exported.reports)

    def line(self) -> str:
        resources = (
            f'{{"resource":{_dumps({"attributes": _attributes(origin.resource)})},'
            f'"scopeSpans":[{{"scope":{_dumps({"name": origin.scope})},"spans":[{",".join(texts)}]}}]}}'
            for origin, texts in self._resources
        )
        return f'{{"resourceSpans":[{",".join(resources)}]}}\n'


class _RunExporter:
    def __init__(self, reader: Reader, rows: list[RunRow]) -> None:
        self._reader, self._rows = reader, rows
        self._numbers = {row.n for row in rows}
        self._servers: set[str] = set()
        self._histories: deque[ExportedHistory] = deque()

    def _note_servers(self, servers: Iterable[str | None]) -> None:
        db = self._reader.db
        for server in sorted({each for each in servers if each and each in self._reader.revisions} - self._servers):
            self._servers.add(server)
            rows = [row for row in discoveries.recent(db, server, -1) if row.run not in self._numbers]
            called_tools = list(discoveries.called_tools(db, server).items())
            for first in range(0, max(len(rows), bool(called_tools)), _DISCOVERIES_A_SPAN):
                attempts = defaultdict(list)
                for row in rows[first : first + _DISCOVERIES_A_SPAN]:
                    attempts[row.outcome].append((row.at, row.attempt))
                outcomes = [(self._reader.outcome(n), each) for n, each in attempts.items()]
                self._histories.append(ExportedHistory(server, outcomes, [] if first else called_tools))

    def _run(self, row: RunRow) -> Iterator[tuple[Origin, Json, ExportedSpan]]:
        run = assemble(spans_of_run(self._reader.db, row.n))
        self._note_servers([step.server for step in run.steps] + [fact.server for _, fact in run.offers])
        by_key: dict[str, list[tuple[Span, SpanDetail]]] = defaultdict(list)
        for report in reports_of_run(self._reader.db, row.n):
            by_key[report[0].key].append(report)
        trace = next((node.span.trace_id for node in run.nodes if node.span.trace_id), row.id)
        for node in run.nodes:
            reports = [report for key in node.keys for report in by_key[key]]
            detail = merge_details(reports)
            exported = ExportedSpan(row.id, [head for head, _ in reports], detail.withheld)
            if any(event.withheld for event in detail.events or ()):
                exported.event_withheld = [event.withheld for event in detail.events or ()]
            if any(link.withheld for link in detail.links or ()):
                exported.link_withheld = [link.withheld for link in detail.links or ()]
            exported.history = self._histories.popleft() if self._histories else None
            yield detail.origin, _otlp_span(node, detail, trace), exported

    def spans(self, whole_catalog: bool) -> Iterator[tuple[Origin, Json, ExportedSpan]]:
        self._note_servers(self._reader.revisions if whole_catalog else ())
        for row in self._rows:
            yield from self._run(row)
        for history in self._histories:
            at = max((attempts[0][0] for _, attempts in history.discoveries), default=1)
            yield Origin("crux-local"), _envelope(history.server, at), ExportedSpan(history=history)


def _matching(reader: Reader, wanted: RunFilter) -> Iterator[str]:
    cursor: str | None = ""
    while cursor is not None:
        page = list_runs(reader, wanted, cursor, LARGEST_PAGE)
        yield from (run.id for run in page.runs)
        cursor = page.next


def chosen_runs(reader: Reader, ids: Sequence[str], wanted: RunFilter) -> list[RunRow]:
    """Those with these ids, or else those that match. Oldest first."""
    rows = {row.id: row for row in (find_run(reader, each) for each in ids or _matching(reader, wanted))}
    return sorted(rows.values(), key=lambda row: (row.started, row.id))


def otlp_lines(reader: Reader, rows: list[RunRow], *, whole_catalog: bool = False) -> Iterator[str]:
    """The runs, and the history of their servers or of all. There is one line unless the export is large."""
    request = _ExportLine(reader)
    for origin, span, exported in _RunExporter(reader, rows).spans(whole_catalog):
        if request.size > LINE_BYTES or request.span_count > _LINE_SPANS:
            yield request.line()
            request = _ExportLine(reader)
        request.add(origin, span, exported)
    yield request.line()
