"""Whole sessions, as each kind of sender would trace them."""

import json

from crux_local.runs import vocabulary
from tests.support.crux_runs import CruxRun, tool
from tests.support.spans import Span, crux_array, new_id, sdk_request, served

PROCESS = {"service.name": "shop", "service.instance.id": "client-1"}
HANDSHAKE = {"protocolVersion": "2025-11-25", "serverInfo": {"name": "stock", "version": "3.1"}}
TOOLS = [tool("count", sku="string"), tool("login", password="string")]


def session(start, process="client-1", tools=("search", "update")):
    methods = [("server/discover", ""), ("tools/list", ""), *(("tools/call", name) for name in tools)]
    return [sdk_request(m, n + 1, start + 10 * n, tool=name, process=process) for n, (m, name) in enumerate(methods)]


def traceloop(name, start, output=None, sent=None, **fields):
    attributes = {"traceloop.entity.input": json.dumps(sent or {})}
    attributes |= {} if output is None else {"traceloop.entity.output": json.dumps(output)}
    return Span(name, attributes, start, scope="opentelemetry.instrumentation.mcp", resource=PROCESS, **fields)


def traceloop_session(start, listing, **fields):
    return [traceloop("initialize.mcp", start, HANDSHAKE), traceloop("tools/list.mcp", start + 20, listing, **fields)]


def logfire(method, start, response, attributes=None, **params):
    messages = {"request": json.dumps({"method": method, "params": params}), "response": json.dumps(response)}
    return Span(f"MCP request: {method}", messages | (attributes or {}), start, scope="logfire.mcp", resource=PROCESS)


def pydantic_ai_run(start, schema, *other_tools):
    agent = Span("invoke_agent clerk", start=start, scope="pydantic-ai", resource=PROCESS, took=50)
    offered = [
        {"name": "count", "parameters_json_schema": schema, "toolset_id": "stock", "metadata": {"annotations": None}},
        {"name": "add", "parameters_json_schema": {}, "toolset_id": "<agent>"},
        *other_tools,
    ]
    parameters = {"model_request_parameters": json.dumps({"function_tools": offered})}
    call = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "count"}
    execute = agent.child("execute_tool count", call, start=start + 30, scope="pydantic-ai")
    return [
        agent,
        sdk_request("server/discover", 1, start + 1, under=agent),
        sdk_request("tools/list", 2, start + 10, under=agent),
        agent.child("chat", parameters, start=start + 20, scope="pydantic-ai"),
        execute,
        sdk_request("tools/call", 3, start + 31, tool="count", under=execute),
    ]


def crux_run():
    run = CruxRun()
    diagnosis = {"phase": "connect", "cause": "dns", "summary": "no", "fix": "Do.", "evidence": {"errno": 2}}
    listing = {"tools": [{"definition": {"name": "a", "input_schema": {"type": "object"}}, "exposed_name": "a"}]}
    run.connect("files", error="refused").attributes |= {
        vocabulary.DIAGNOSIS: json.dumps(diagnosis),
        vocabulary.WARNINGS: json.dumps([diagnosis]),
        vocabulary.AUTHORED: json.dumps({"allow": ["a"], "prefix": "p"}),
    }
    run.discover("crm", TOOLS).attributes[vocabulary.LISTING] = json.dumps(listing)
    run.chat()
    call = run.call("crm", "count", {"errorKind": "timeout"}).decide("reads", "block", reason="No.")
    run.approval("count", "request", parent=call)
    run.approval("count", "token-mismatch", status="error", error="request changed")
    run.cleanup("crm")
    return run


def spans_of_other_instrumentations():
    failed = {"error.type": "-32601", "server.address": "a", "server.port": 1, "http.response.status_code": 401}
    request = sdk_request("tools/call", 3, 50, tool="count", status="ERROR", attributes=failed)
    request.events, request.links = [("exception", 51, {"exception.type": "Error"})], [Span()]
    scrubbed = {"logfire.scrubbed": json.dumps([{"path": ["attributes", "response", "tools", 0]}])}
    return [
        *traceloop_session(0, {"tools": TOOLS}),
        *pydantic_ai_run(100, {"type": "object"}),
        request,
        served(request),
        logfire("initialize", 200, HANDSHAKE),
        logfire("tools/list", 220, {"tools": TOOLS}, scrubbed),
    ]


def mixed_traffic(random):
    """Several apps at once: Crux runs with app spans under them, bare requests, and plain traces."""
    spans = []
    records = []
    arrays = []
    updates = []
    for n in range(3):
        run = CruxRun(start=1000 * n)
        tools = [tool(name, q=random.choice(("string", "integer"))) for name in random.sample("abcd", 3)]
        run.discover("crm", tools)
        run.call("crm", tools[0]["name"]).decide("reads", random.choice(("allow", "block")))
        run.connect("files", error=random.choice((None, "spawn files ENOENT")))
        run.cleanup("crm")
        fetch = run.otel()[2].child("fetch")
        spans += [*run.otel(), fetch, fetch.child("dns")]
        records += run.records() if random.random() < 0.5 else []
        arrays += run.array() if random.random() < 0.3 else []
        updates += run.updates
    for process in ("client-1", "client-2"):
        for start in (0, 500):
            requests = session(start + random.random(), process, random.choices(("search", "update"), k=3))
            requests[-1].status = random.choice(("UNSET", "ERROR"))
            spans += requests + [served(request) for request in requests if random.random() < 0.7]
    tree = [Span("plain", parent=random.choice((None, new_id())))]
    for n in range(8):
        tree.append(random.choice(tree).child(f"part {n}", status=random.choice(("OK", "OK", "ERROR"))))
    return {"otlp": spans + tree, "records": records, "array": arrays, "update": updates}


def deliver(local, format, items):
    if format == "array":
        local.post(crux_array(items))
    elif format == "records":
        local.send_records(items)
    elif format == "otlp":
        local.send(*items)
    else:
        local.send_updates(*items)
