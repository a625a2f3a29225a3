"""Builds spans, and encodes them as OTLP or as Crux's array. Times are in milliseconds."""

import json
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from itertools import groupby
from random import Random

from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

BEGINNING = datetime(2026, 7, 14, 10, tzinfo=UTC)
SERVER, CLIENT = 2, 3
_STATUS_CODES = {"UNSET": 0, "OK": 1, "ERROR": 2}
_random = Random(1)


def new_id(size=8):
    return _random.randbytes(size).hex()


def nanoseconds(at):
    return int(BEGINNING.timestamp()) * 10**9 + round(at * 10**6)


def iso(at):
    return (BEGINNING + timedelta(milliseconds=at)).isoformat(timespec="milliseconds").replace("+00:00", "Z")


@dataclass
class Span:
    name: str = "work"
    attributes: dict = field(default_factory=dict)
    start: float = 0
    took: float = 10
    status: str = "UNSET"
    message: str = ""
    kind: int = 1
    trace: str = field(default_factory=lambda: new_id(16))
    id: str = field(default_factory=new_id)
    parent: str | None = None
    # Each is a name, a time and attributes.
    events: list = field(default_factory=list)
    links: list = field(default_factory=list)
    scope: str = "app"
    resource: dict = field(default_factory=lambda: {"service.name": "shop"})

    def child(self, name="work", attributes=None, **fields):
        inherited = {"start": self.start + 1, "trace": self.trace, "parent": self.id, "resource": self.resource}
        return Span(name, attributes or {}, **inherited | fields)


def _put(target, value):
    if isinstance(value, list):
        target.array_value.SetInParent()
        for each in value:
            _put(target.array_value.values.add(), each)
    elif isinstance(value, dict):
        target.kvlist_value.SetInParent()
        _put_all(target.kvlist_value.values, value)
    elif value is not None:
        kind = {str: "string", bool: "bool", int: "int", float: "double", bytes: "bytes"}[type(value)]
        setattr(target, f"{kind}_value", value)


def _put_all(pairs, attributes):
    for key, value in attributes.items():
        _put(pairs.add(key=key).value, value)


def export_request(spans):
    request = ExportTraceServiceRequest()
    for (resource, scope), alike in groupby(spans, lambda span: (span.resource, span.scope)):
        resource_spans = request.resource_spans.add()
        _put_all(resource_spans.resource.attributes, resource)
        scope_spans = resource_spans.scope_spans.add(scope={"name": scope})
        for span in alike:
            sent = scope_spans.spans.add(
                trace_id=bytes.fromhex(span.trace),
                span_id=bytes.fromhex(span.id),
                name=span.name,
                kind=span.kind,
                parent_span_id=bytes.fromhex(span.parent or ""),
                start_time_unix_nano=nanoseconds(span.start),
                end_time_unix_nano=nanoseconds(span.start + span.took),
                status={"code": _STATUS_CODES[span.status], "message": span.message},
                links=[{"trace_id": bytes.fromhex(k.trace), "span_id": bytes.fromhex(k.id)} for k in span.links],
            )
            _put_all(sent.attributes, span.attributes)
            for name, at, attributes in span.events:
                _put_all(sent.events.add(name=name, time_unix_nano=nanoseconds(at)).attributes, attributes)
    return request


def protobuf(spans):
    return export_request(spans).SerializeToString()


def otlp_document(spans):
    """OTLP JSON, not yet serialised, so that a test can alter it."""
    document = MessageToDict(export_request(spans), use_integers_for_enums=True)
    for sent, span in zip(json_spans(document), spans, strict=True):
        sent |= {"traceId": span.trace, "spanId": span.id, "parentSpanId": span.parent or ""}
        sent["links"] = [{"traceId": link.trace, "spanId": link.id} for link in span.links]
    return document


def json_spans(document):
    resources = document.get("resourceSpans", [])
    return [span for resource in resources for scope in resource["scopeSpans"] for span in scope["spans"]]


def otlp_json(spans):
    return json.dumps(otlp_document(spans)).encode()


def crux_array(spans):
    origin = nanoseconds(0) // 10**6
    return json.dumps(
        [
            {
                "traceId": span.trace,
                "spanId": span.id,
                "parentSpanId": span.parent,
                "name": span.name,
                "startTime": origin + span.start,
                "endTime": origin + span.start + span.took,
                "status": {"code": span.status, "message": span.message},
                "attributes": span.attributes,
                "events": [{"name": name, "time": origin + at, "attributes": given} for name, at, given in span.events],
            }
            for span in spans
        ]
    ).encode()


def sdk_request(method, request_id, start, *, tool="", process="client-1", under=None, **fields):
    """A client span of the official Python SDK. Without `under` it is a trace of its own."""
    attributes = {"mcp.method.name": method, "jsonrpc.request.id": str(request_id)} | fields.pop("attributes", {})
    fields = {"start": start, "kind": CLIENT, "scope": "mcp-python-sdk", "took": 5} | fields
    name = f"MCP send {method} {tool}".strip()
    if under:
        return under.child(name, attributes, **fields)
    return Span(name, attributes, resource={"service.name": "shop", "service.instance.id": process}, **fields)


def served(request, service="stock-svc", **fields):
    """The server's side of an `sdk_request`."""
    resource = {"service.name": service, "service.instance.id": service}
    fields = {"kind": SERVER, "scope": "mcp-python-sdk", "resource": resource, "took": 2} | fields
    fields = {"status": request.status} | fields
    return request.child(request.name.removeprefix("MCP send "), dict(request.attributes), **fields)


def shuffled_batches(items, random):
    """The items in a random order, some of them twice, cut into batches."""
    items = [*items, *random.sample(items, len(items) // 4)]
    random.shuffle(items)
    while items:
        size = random.choice((1, 1, 2, 5, 20))
        yield items[:size]
        del items[:size]
