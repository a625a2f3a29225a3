"""Builds what Crux for TypeScript sends: a run in each format, and its tools' index updates. Times are milliseconds."""

import json
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import count

from crux_local.catalog.definitions import Definition, ListedTool, list_fingerprint
from crux_local.catalog.fingerprints import fingerprint
from tests.support.spans import Span, iso, new_id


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


def record_batch(records):
    return json.dumps({"schemaVersion": 5, "records": records}).encode()
