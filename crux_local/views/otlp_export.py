"""Runs as OTLP JSON. Any trace viewer can read it, and importing it gives the same runs and Catalog."""

import json
import math
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from hashlib import blake2b
from typing import Any

from msgspec import Struct

from crux_local.ingest.formats.otlp import DROPPED_ATTRIBUTES, DROPPED_EVENTS, DROPPED_LINKS, TRACE_STATE
from crux_local.ingest.instrumentations.exported import EXPORT_ATTRIBUTE, ExportedHistory, ExportedSpan
from crux_local.limits import REQUEST_BYTES, REQUEST_RUN_SPANS, SPAN_BYTES
from crux_local.runs.run import assemble
from crux_local.runs.spans import Origin, Span, SpanDetail, size_in_run
from crux_local.runs.tree import Node, merge_details
from crux_local.store import discoveries, listings
from crux_local.store.reports import reports_of_run, spans_of_run
from crux_local.store.run_queries import RunFilter, RunRow
from crux_local.store.sql import encode
from crux_local.views.lists import LARGEST_PAGE
from crux_local.views.reader import Reader
from crux_local.views.run_index import find_run
from crux_local.views.run_list import list_runs

# A line is one request. This leaves room under the limit for the span that fills it.
LINE_BYTES = REQUEST_BYTES // 2
_LINE_SPANS = REQUEST_RUN_SPANS // 2
# Beyond this size, listings get spans of their own. A listing is escaped twice, and each time can double in size.
_LISTING_BYTES_A_SPAN = SPAN_BYTES // 16
# These keep the history on one span under the limit on JSON values.
_DISCOVERIES_A_SPAN = 10_000
_WARNINGS_A_SPAN = 2000
# The attributes that stand for fields of OTLP, with each field's name and type.
_EVENT_FIELDS: dict[str, tuple[str, type]] = {DROPPED_ATTRIBUTES: ("droppedAttributesCount", int)}
_LINK_FIELDS = _EVENT_FIELDS | {TRACE_STATE: ("traceState", str)}
_SPAN_FIELDS = _LINK_FIELDS | {DROPPED_EVENTS: ("droppedEventsCount", int), DROPPED_LINKS: ("droppedLinksCount", int)}
_STATUS_CODES = {"ok": 1, "suspended": 1, "error": 2, "blocked": 2}
# ASCII only, so that no control character in a string reaches a terminal.
_dumps = json.JSONEncoder(separators=(",", ":")).encode
_is_hex = re.compile(r"0*[1-9a-f][0-9a-f]*").fullmatch

Json = dict[str, Any]


class _OutgoingSpan(Struct):
    origin: Origin
    # The span as OTLP JSON, and what it means to Crux, which becomes one more attribute.
    otlp: Json
    exported: ExportedSpan


def chosen_runs(reader: Reader, ids: Sequence[str], wanted: RunFilter) -> list[RunRow]:
    """The runs with these ids, or without any ids those that match the filter. Oldest first."""
    found = (find_run(reader.db, run_id) for run_id in ids or _matching_ids(reader, wanted))
    distinct = {row.id: row for row in found}
    return sorted(distinct.values(), key=lambda row: (row.started, row.id))


def _matching_ids(reader: Reader, wanted: RunFilter) -> Iterator[str]:
    cursor: str | None = ""
    while cursor is not None:
        page = list_runs(reader, wanted, cursor, LARGEST_PAGE)
        yield from (run.id for run in page.runs)
        cursor = page.next


def otlp_lines(reader: Reader, rows: list[RunRow], *, whole_catalog: bool = False) -> Iterator[str]:
    """The runs, and the history of their servers or of all servers. There is one line unless the export is large."""
    line = _ExportLine(reader)
    for span in _RunExporter(reader, rows).spans(whole_catalog=whole_catalog):
        if line.size > LINE_BYTES or line.span_count > _LINE_SPANS:
            yield line.text()
            line = _ExportLine(reader)
        line.add(span)
    yield line.text()


class _RunExporter:
    """Reads the spans of runs, and lets them carry their servers' discoveries from outside those runs."""

    def __init__(self, reader: Reader, rows: list[RunRow]) -> None:
        self._reader = reader
        self._rows = rows
        self._run_numbers = {row.n for row in rows}
        self._queued_servers: set[str] = set()
        # The histories that no span has carried yet.
        self._histories: deque[ExportedHistory] = deque()

    def spans(self, *, whole_catalog: bool) -> Iterator[_OutgoingSpan]:
        if whole_catalog:
            self._queue_histories(self._reader.revisions)
        for row in self._rows:
            yield from self._spans_of_run(row)
        for history in self._histories:
            at = max((attempts[0][0] for _, attempts in history.discoveries), default=1)
            yield _OutgoingSpan(Origin("crux-local"), _carrier_span(history.server, at), ExportedSpan(history=history))

    def _spans_of_run(self, row: RunRow) -> Iterator[_OutgoingSpan]:
        run = assemble(spans_of_run(self._reader.db, row.n))
        self._queue_histories([step.server for step in run.steps] + [fact.server for _, fact in run.model_listings])
        by_key: dict[str, list[tuple[Span, SpanDetail]]] = defaultdict(list)
        for span, detail in reports_of_run(self._reader.db, row.n):
            by_key[span.key].append((span, detail))
        trace = next((node.span.trace_id for node in run.nodes if node.span.trace_id), row.id)
        for node in run.nodes:
            reports = [report for key in node.keys for report in by_key[key]]
            detail = merge_details(reports)
            exported = ExportedSpan(row.id, [span for span, _ in reports], detail.withheld)
            if any(event.withheld for event in detail.events or ()):
                exported.event_withheld = [event.withheld for event in detail.events or ()]
            if any(link.withheld for link in detail.links or ()):
                exported.link_withheld = [link.withheld for link in detail.links or ()]
            if self._histories:
                exported.history = self._histories.popleft()
            yield _OutgoingSpan(detail.origin, _otlp_span(node, detail, trace), exported)

    def _queue_histories(self, servers: Iterable[str | None]) -> None:
        known = {server for server in servers if server and server in self._reader.revisions}
        for server in sorted(known - self._queued_servers):
            self._queued_servers.add(server)
            self._histories += self._read_history(server)

    def _read_history(self, server: str) -> Iterator[ExportedHistory]:
        """The server's history in parts that each fit a span. The first part also has the tools that were called."""
        db = self._reader.db
        rows = [row for row in discoveries.recent(db, server, -1) if row.run not in self._run_numbers]
        called_tools = list(discoveries.called_tools(db, server).items())
        while rows or called_tools:
            times_by_outcome = defaultdict(list)
            warning_count = 0
            for row in rows[:_DISCOVERIES_A_SPAN]:
                if row.outcome not in times_by_outcome:
                    if warning_count > _WARNINGS_A_SPAN:
                        break
                    warning_count += len(self._reader.outcome(row.outcome).warnings)
                times_by_outcome[row.outcome].append((row.at, row.attempt))
            outcomes = [(self._reader.outcome(number), times) for number, times in times_by_outcome.items()]
            yield ExportedHistory(server, outcomes, called_tools)
            rows = rows[sum(map(len, times_by_outcome.values())) :]
            called_tools = []


class _ExportLine:
    """One line of the output, which is one OTLP request. It has every listing that its spans name."""

    def __init__(self, reader: Reader) -> None:
        self.size = 0
        # Spans are counted as the limit on a run's spans in one request counts them.
        self.span_count = 0
        self._db = reader.db
        # Each resource with the JSON of its spans, and the place of each resource in that list.
        self._resources: list[tuple[Origin, list[str]]] = []
        self._places: dict[bytes, int] = {}
        # The place of the first resource that has each listing. Importing must meet a listing before its uses.
        self._listing_places: dict[str, int] = {}

    def add(self, span: _OutgoingSpan) -> None:
        exported = span.exported
        origin_json = encode(span.origin)
        if origin_json not in self._places:
            self._places[origin_json] = len(self._resources)
            self._resources.append((span.origin, []))
            # OTLP JSON is about three times as long as the stored form.
            self.size += 3 * len(origin_json)
            exported.resource_withheld = span.origin.withheld
        place = self._places[origin_json]
        refs = [fact.listing for report in exported.reports for fact in report.facts or ()]
        if exported.history:
            refs += [outcome.listing for outcome, _ in exported.history.discoveries]
        for ref in refs:
            if ref and self._listing_places.get(ref.id, math.inf) > place:
                self._add_listing(ref.id, place, exported)
        self._append(place, span.otlp, exported)

    def _add_listing(self, listing_id: str, place: int, exported: ExportedSpan) -> None:
        self._listing_places[listing_id] = place
        listing = encode(listings.read_with_definitions(self._db, listing_id)).decode()
        if len(listing) + sum(map(len, exported.listings.values())) <= _LISTING_BYTES_A_SPAN:
            exported.listings[listing_id] = listing
        else:
            self._append(place, _carrier_span(listing_id), ExportedSpan(listings={listing_id: listing}))

    def _append(self, place: int, otlp: Json, exported: ExportedSpan) -> None:
        otlp["attributes"].append({"key": EXPORT_ATTRIBUTE, "value": _otlp_value(encode(exported).decode())})
        text = _dumps(otlp)
        _, span_texts = self._resources[place]
        span_texts.append(text)
        self.size += len(text)
        self.span_count += sum(map(size_in_run, exported.reports))

    def text(self) -> str:
        # The spans are already JSON, since their size had to be known, so the rest is put around them as text.
        resources = []
        for origin, span_texts in self._resources:
            resource = _dumps({"attributes": _otlp_attributes(origin.resource)})
            scope = _dumps({"name": origin.scope})
            spans = ",".join(span_texts)
            resources.append(f'{{"resource":{resource},"scopeSpans":[{{"scope":{scope},"spans":[{spans}]}}]}}')
        return f'{{"resourceSpans":[{",".join(resources)}]}}\n'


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
        "endTimeUnixNano": str(node.end),
        "events": events,
        "links": links,
        "status": {"code": _STATUS_CODES.get(span.status, 0), "message": detail.message},
    }
    present = {name: value for name, value in fields.items() if value}
    return present | _attributes_and_fields(detail.attributes, _SPAN_FIELDS)


def _carrier_span(name: str, at: int = 1) -> Json:
    """A span that only carries a listing or a history. Importing does not store it."""
    return {
        "traceId": _hex_id("catalog", 16),
        "spanId": _hex_id(f"{name} {at}", 8),
        "name": "crux.catalog",
        "startTimeUnixNano": str(at),
        "endTimeUnixNano": str(at),
        "attributes": [],
    }


def _hex_id(given: str, size: int) -> str:
    """Crux's own formats have ids that OTLP cannot carry, so those are hashed to `size` bytes."""
    return given if len(given) == 2 * size and _is_hex(given) else blake2b(given.encode(), digest_size=size).hexdigest()


def _attributes_and_fields(attributes: Json, fields: dict[str, tuple[str, type]]) -> Json:
    """Some of OTLP's own fields are stored as attributes. This puts them back, beside the real attributes."""
    otlp: Json = {}
    rest = dict(attributes)
    for key, (name, kind) in fields.items():
        if rest.get(key) and type(rest[key]) is kind:
            otlp[name] = rest.pop(key)
    return otlp | {"attributes": _otlp_attributes(rest)}


def _otlp_attributes(attributes: Json) -> list[Json]:
    return [{"key": key, "value": _otlp_value(value)} for key, value in attributes.items()]


def _otlp_value(value: Any) -> Json:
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
            return {"arrayValue": {"values": [_otlp_value(each) for each in value]}}
    return {}
