"""Builds spans, encodes them in each format, and sends them through a real pipeline. Times are in milliseconds."""

import json
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from functools import cache
from itertools import count, groupby
from pathlib import Path
from random import Random

import msgspec
import pytest
from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from crux_local.catalog.definitions import Definition, ListedTool, list_fingerprint
from crux_local.catalog.fingerprints import fingerprint
from crux_local.ingest.formats import crux_records
from crux_local.ingest.pipeline import Pipeline
from crux_local.privacy.settings import PrivacySettings, parse_capture
from crux_local.store import run_queries
from crux_local.store.run_queries import RunFilter
from crux_local.views import catalog, drift, otlp_export, run_detail, run_list
from crux_local.views.lists import LARGEST_PAGE
from crux_local.views.reader import Reader
from crux_local.views.server import server_detail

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


def record_batch(records):
    return json.dumps({"schemaVersion": 5, "records": records}).encode()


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


def tool(name, description="Does one thing.", **parameters):
    """A tool as a server lists it. Each parameter is required, and given by its type."""
    properties = {parameter: {"type": kind} for parameter, kind in parameters.items()}
    schema = {"type": "object", "properties": properties, "required": list(parameters)}
    return {"name": name, "description": description, "inputSchema": schema}


def listed_tools(tools, prefix=""):
    return tuple(ListedTool(Definition.from_json(each, b"key"), prefix + each["name"]) for each in tools)


def listing_fingerprint(tools, prefix=""):
    return _listing_fingerprint(json.dumps(tools), prefix)


# Many runs list the same tools, and fingerprinting them is most of the cost of building a run.
@cache
def _listing_fingerprint(tools_json, prefix):
    return list_fingerprint(listed_tools(json.loads(tools_json), prefix))


def index_update(server, tools, at, attempt=None, prefix="", safe_id=None):
    """The update that reports a listing, or a failure to connect if `tools` is None."""
    update = {
        "schemaVersion": 1,
        "updateId": f"mcp:{attempt or new_id()}:{'failure' if tools is None else 'discovery'}",
        "owner": {"definitionId": f"mcp.server:{safe_id or server}", "kind": "mcp.server"},
        "observedAt": iso(at),
    }
    if tools is None:
        return update | {"operation": "failure", "error": {"phase": "connect", "category": "mcp-connect"}}
    definitions = [
        {
            "id": f"tool:{prefix}{each['name']}",
            "kind": "tool",
            "name": prefix + each["name"],
            "description": each.get("description"),
            "metadata": {
                "inputSchema": each["inputSchema"],
                "facts": {"kind": "tool", "mcp": {"serverId": server, "remoteName": each["name"]}},
            },
        }
        for each in tools
    ]
    revision = listing_fingerprint(tools, prefix)
    return update | {"operation": "replace", "revision": revision, "definitions": definitions, "relations": []}


@dataclass
class CruxSpan:
    """A span as the Crux runtime knows it, before it is encoded. Keys are Crux's own."""

    primitive: str
    name: str
    start: float
    attributes: dict
    # A record's status. A span that is `running` never ends.
    status: str = "ok"
    error: str | None = None
    parent: "CruxSpan | None" = None
    id: str = field(default_factory=new_id)
    otel_id: str = field(default_factory=new_id)
    # Each is a kind, attributes and a preview.
    artifacts: list = field(default_factory=list)

    def decide(self, policy, action, boundary="tool.call", **attributes):
        decision = {"policyId": policy, "action": action, "boundary": boundary, "mode": "enforce"}
        self.artifacts.append(("security.report", decision | attributes, None))
        return self


_OTEL_KEYS = {
    "toolName": "crux.tool.name",
    "toolCallId": "crux.tool.call_id",
    "modelOutputType": "crux.tool.model_output.type",
    "model": "gen_ai.request.model",
    "inputTokens": "gen_ai.usage.input_tokens",
    "promptId": "crux.prompt.id",
    "outputTokens": "gen_ai.usage.output_tokens",
}


def _otel(attributes):
    return {_OTEL_KEYS.get(key, key if "." in key else f"crux.{key}"): value for key, value in attributes.items()}


@dataclass
class _Connection:
    # What every span of the connection says about its server.
    attributes: dict
    discovery: CruxSpan | None = None
    prefix: str = ""
    tools: list = field(default_factory=list)


class CruxRun:
    """One run of the TypeScript runtime, which can be encoded in any of its formats."""

    def __init__(self, name="support", start=0, status="ok"):
        self.name = name
        self.start = start
        self.status = status
        self.clock = start
        self.id = "run_" + new_id(12)
        self.trace = new_id(16)
        self.segment = "seg_" + new_id(12)
        self.spans = []
        self.updates = []
        self._root_id = new_id()
        self._made_up_parent = new_id()
        self.connections = {}
        self._cleanups = []

    def add(self, primitive, name, attributes, **fields):
        self.clock += 20
        self.spans.append(CruxSpan(primitive, name, self.clock, attributes, **fields))
        return self.spans[-1]

    def connect(self, server, error=None, **attributes):
        source = {"sourceKind": "mcp", "sourceId": server, "serverId": server, "transport": "stdio"}
        failure = {"failurePhase": "connect"} if error else {}
        span = self.add("mcp.connect", server, source | failure | attributes, status="error" if error else "ok")
        span.error = error
        self.connections[server] = _Connection(source | {"connectSpanId": span.id})
        if error:
            self.updates.append(index_update(server, None, self.clock + 10, span.id))
        return span

    def discover(self, server, tools, prefix=""):
        """Adds a connect, and then a discovery."""
        attempt = self.connect(server).id
        source = self.connections[server].attributes
        revision = listing_fingerprint(tools, prefix)
        counts = {"discoveredToolCount": len(tools), "exposedToolCount": len(tools), "toolListFingerprint": revision}
        span = self.add("mcp.discover", server, source | counts)
        self.connections[server] = _Connection(source | {"toolListFingerprint": revision}, span, prefix, tools)
        self.updates.append(index_update(server, tools, self.clock + 10, attempt, prefix))
        return span

    def call(self, server, remote, attributes=None, **fields):
        connection = self.connections[server]
        schema = next(each["inputSchema"] for each in connection.tools if each["name"] == remote)
        exposed = connection.prefix + remote
        names = {"toolName": exposed, "remoteName": remote, "exposedName": exposed}
        facts = {"toolCallId": "call_" + new_id(), "inputSchemaFingerprint": fingerprint(schema), "isError": False}
        return self.add("tool.call", exposed, connection.attributes | names | facts | (attributes or {}), **fields)

    def approval(self, name, phase, approval="approval_c1", **fields):
        facts = {"approvalId": approval, "toolName": name, "phase": phase, "approved": phase == "approved"}
        return self.add("tool.approval", f"{name}.approval.{phase}", facts, **fields)

    def chat(self, input_tokens=100, output_tokens=20):
        usage = {"model": "model-a", "inputTokens": input_tokens, "outputTokens": output_tokens}
        return self.add("generation.call", "chat model-a", usage)

    def cleanup(self, server, outcome="ok"):
        connection = self.connections[server]
        self.clock += 20
        self._cleanups.append(
            (connection.discovery, self.clock, connection.attributes | {"outcome": outcome, "durationMs": 3})
        )

    def _projected(self, root_id, root_parent, id_of):
        identity = {"crux.run.id": self.id}
        root = Span(self.name, identity | {"crux.run.root_primitive": "run"}, self.start, self.clock + 20 - self.start)
        root = replace(root, trace=self.trace, id=root_id, parent=root_parent, scope="@use-crux/otel")
        root.status = "ERROR" if self.status == "error" else "OK"
        root.attributes |= {"crux.run.suspended": True} if self.status == "suspended" else {}
        root.events = [
            ("mcp.cleanup", at, _otel(facts) | {"crux.late_for_span": span.id}) for span, at, facts in self._cleanups
        ]
        spans = []
        for span in (each for each in self.spans if each.status != "running"):
            attributes = identity | {"crux.span.id": span.id, "crux.primitive.name": span.primitive}
            name = {"tool.call": f"execute_tool {span.name}", "generation.call": span.name}
            failed = span.status in ("error", "blocked", "cancelled")
            events = [
                ("crux.artifact", span.start + 1, {"crux.artifact.kind": kind} | _otel(facts))
                for kind, facts, _ in span.artifacts
            ]
            if span.error:
                thrown = {"exception.message": span.error}
                events += [("exception", span.start + 10, e) for e in (thrown, thrown | {"exception.type": "Error"})]
            spans.append(
                replace(
                    root,
                    name=name.get(span.primitive, f"crux.{span.primitive}"),
                    id=id_of(span),
                    start=span.start,
                    took=10,
                    attributes=attributes | _otel(span.attributes),
                    status="ERROR" if failed else "OK",
                    message=(span.error or span.status) if failed else "",
                    events=events,
                    parent=id_of(span.parent) if span.parent else root_id,
                )
            )
        return spans if self.status == "running" else [*spans, root]

    def otel(self):
        """The spans for `protobuf` or `otlp_json`. The root comes last, with a parent that never arrives."""
        return self._projected(self._root_id, self._made_up_parent, lambda span: span.otel_id)

    def array(self):
        """The spans for `crux_array`."""
        return self._projected(f"1784023200000-1-{self._root_id[:6]}", None, lambda span: span.id)

    def records(self):
        found = [{"type": "run:start", "name": self.name, "rootPrimitive": "run", "startedAt": iso(self.start)}]
        found[0]["status"] = "running"
        for span in self.spans:
            own = {"spanId": span.id, "attributes": span.attributes}
            found.append(
                own
                | {
                    "type": "span:start",
                    "parentSpanId": span.parent and span.parent.id,
                    "primitive": span.primitive,
                    "family": span.primitive.partition(".")[0],
                    "name": span.name,
                    "startedAt": iso(span.start),
                    "status": "running",
                }
            )
            for kind, attributes, preview in span.artifacts:
                found.append(
                    own
                    | {
                        "type": "artifact",
                        "kind": kind,
                        "createdAt": iso(span.start + 1),
                        "attributes": attributes,
                        "contentType": "application/json",
                        "encoding": "json",
                        "preview": preview,
                    }
                )
            if span.status != "running":
                error = {"error": {"message": span.error, "name": "Error"}} if span.error else {}
                found.append(own | error | {"type": "span:end", "endedAt": iso(span.start + 10), "status": span.status})
        for span, at, facts in self._cleanups:
            event = {"type": "span:event", "name": "mcp.cleanup", "spanId": span.id, "timestamp": iso(at)}
            found.append(event | {"attributes": facts})
        if self.status == "suspended":
            found.append({"type": "run:suspend", "suspendedAt": iso(self.clock + 20), "reason": "waiting"})
        elif self.status != "running":
            found.append({"type": "run:end", "endedAt": iso(self.clock + 20), "status": self.status})
        common = {"schemaVersion": 5, "runId": self.id, "segmentId": self.segment, "traceId": self.trace}
        return [
            record | common | {"recordId": f"rec_{self.id[4:20]}_{n}", "segmentSeq": n}
            for n, record in zip(count(1), found)
        ]


class Local:
    """A database with a pipeline in front of it and the views behind."""

    def __init__(self, path: Path, capture=""):
        self.path = path
        self.pipeline = Pipeline(path, PrivacySettings(parse_capture(capture)))
        self.reader = Reader(path)

    def close(self):
        self.reader.close()
        self.pipeline.close()

    def post(self, body, encoding="json"):
        return self.pipeline.traces(body, encoding).result()

    def send(self, *spans):
        receipt = self.post(protobuf(spans), "protobuf")
        assert not receipt.rejected
        return receipt

    def send_records(self, records):
        body = record_batch(records)
        return self.pipeline.records(crux_records.decode_batch(body), len(body)).result()

    def send_updates(self, *updates):
        for update in updates:
            self.pipeline.index_update(json.dumps(update).encode()).result()

    def view(self, function, *arguments, **options):
        with self.reader.snapshot():
            return function(self.reader, *arguments, **options)

    def runs(self, **wanted):
        """The runs that match, oldest first."""
        found = self.view(run_list.list_runs, RunFilter(**wanted), limit=LARGEST_PAGE).runs
        return sorted(found, key=lambda run: (run.started_at, run.id))

    def run(self, run_id=None, span=""):
        """The run with this id, or without an id the only run."""
        if run_id is None:
            [run_id] = [run.id for run in self.runs()]
        return self.view(run_detail.run_detail, run_id, span)

    def steps(self, run_id=None):
        """A line for each step, such as `call ok crm search`."""
        parts = ((step.phase, step.status, step.server, step.tool) for step in self.run(run_id).steps)
        return [" ".join(filter(None, each)) for each in parts]

    def server(self, server):
        return self.view(server_detail, server)

    def servers(self):
        return {server.id: server.status for server in self.view(catalog.catalog).servers}

    def tools(self, server):
        return {each.remote_name: each.availability for each in self.server(server).tools}

    def drift(self):
        return self.view(drift.drift_feed).changes

    def totals(self):
        """The number of runs, and of spans."""
        return run_queries.totals(self.reader.db)

    def everything(self):
        """All that the views show, to compare two databases by."""
        runs = [(summary, self.run(summary.id)) for summary in self.runs()]
        opened = [self.view(run_detail.open_spans, run.id, [span.key for span in run.spans]) for _, run in runs]
        servers = [self.server(server) for server in self.servers()]
        shown = {"runs": runs, "opened": opened, "servers": servers, "drift": self.drift(), "totals": self.totals()}
        return json.loads(msgspec.json.encode(shown))

    def export(self, *ids):
        """The lines that `crux export` would write."""
        with self.reader.snapshot() as reader:
            rows = otlp_export.chosen_runs(reader, ids, RunFilter())
            return list(otlp_export.otlp_lines(reader, rows, whole_catalog=not ids))

    def stored_bytes(self):
        """Every byte of the database, its WAL included."""
        return b"".join(file.read_bytes() for file in self.path.parent.glob(f"{self.path.name}*"))


@pytest.fixture
def new_local(tmp_path):
    """Makes a `Local` with a database of its own."""
    numbers = count()
    with ExitStack() as stack:
        yield lambda capture="": stack.enter_context(closing(Local(tmp_path / f"{next(numbers)}-local.db", capture)))


@pytest.fixture
def local(new_local):
    return new_local()


def shuffled_batches(items, random):
    """The items in a random order, some of them twice, cut into batches."""
    items = [*items, *random.sample(items, len(items) // 4)]
    random.shuffle(items)
    while items:
        size = random.choice((1, 1, 2, 5, 20))
        yield items[:size]
        del items[:size]
