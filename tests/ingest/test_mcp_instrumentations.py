"""Each instrumentation's way of tracing MCP."""

import json

import pytest

from tests.support.crux_runs import index_update, tool
from tests.support.spans import CLIENT, Span, sdk_request, served
from tests.support.traffic import HANDSHAKE, PROCESS, TOOLS, logfire, pydantic_ai_run, traceloop, traceloop_session

ANSWERED_ERROR = {"status": "ERROR", "attributes": {"error.type": "tool_error"}}


def test_the_sdk_names_a_tool_only_in_the_span_name_and_no_server(local):
    local.send(sdk_request("tools/call", 1, 0, tool="count", **ANSWERED_ERROR))
    assert (local.steps(), local.run().steps[0].diagnosis.cause) == (["call error count"], "tool_error")
    assert local.servers() == {}


def test_a_call_traced_by_four_layers_is_one_step(local):
    agent = Span("invoke_agent clerk", resource=PROCESS, took=50)
    framework = agent.child("execute_tool", {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "st_count"})
    wrapper = framework.child("tools/call count", {"mcp.method.name": "tools/call", "fastmcp.component.key": "count"})
    client = sdk_request("tools/call", 3, 4, tool="count", under=wrapper, **ANSWERED_ERROR)
    server = served(client)
    server.attributes["fastmcp.server.name"] = "stock"
    local.send(server, client, wrapper, framework, agent)

    [step] = local.run().steps
    assert (step.status, step.server, step.tool, step.remote_name) == ("error", "stock", "st_count", "count")
    assert step.self_reported


def test_sibling_calls_are_never_merged(local):
    root = Span(resource=PROCESS)
    wrapper = root.child("execute_tool", {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "erase"})
    local.send(root, wrapper, *(sdk_request("tools/call", n, 5 * n, tool="erase", under=wrapper) for n in (1, 2)))
    assert local.steps() == ["call ok erase"] * 2


def test_traceloop_gives_the_server_its_tools_and_their_schemas(local):
    failed = traceloop("login.tool", 40, {"is_error": True}, status="OK")
    local.send(*traceloop_session(0, {"tools": TOOLS, "nextCursor": None}), failed)

    assert local.steps() == ["connect ok stock", "discover ok stock", "call error stock login"]
    server = local.server("stock")
    assert server.self_reported
    assert [(each.name, each.has_schema) for each in server.tools] == [("count", True), ("login", True)]


def test_a_whole_listing_removes_a_tool_and_shows_drift(local):
    local.send(
        *traceloop_session(0, {"tools": TOOLS}), *traceloop_session(1000, {"tools": [tool("count", n="number")]})
    )
    assert local.tools("stock") == {"count": "active", "login": "removed"}
    assert [(change.name, change.kind) for change in local.drift()[0].tools] == [
        ("login", "removed"),
        ("count", "changed"),
    ]


@pytest.mark.parametrize(
    ("listing", "sent"),
    [({"tools": TOOLS[:1], "nextCursor": "2"}, None), ({"tools": TOOLS[:1]}, {"params": {"cursor": "2"}})],
)
def test_one_page_of_many_removes_nothing(local, listing, sent):
    local.send(*traceloop_session(0, {"tools": TOOLS}), *traceloop_session(1000, listing, sent=sent))
    assert (local.tools("stock")["login"], local.drift()) == ("active", [])


def test_a_truncated_listing_is_no_drift(local):
    later = traceloop_session(1000, {"tools": TOOLS})
    later[1].attributes["traceloop.entity.output"] = later[1].attributes["traceloop.entity.output"][:-30]
    local.send(*traceloop_session(0, {"tools": TOOLS}), *later)
    assert (set(local.tools("stock").values()), local.drift()) == ({"stale"}, [])


def test_names_alone_give_tools_without_schemas(local):
    local.send(*traceloop_session(0, {"tools": [{"name": "count", "description": "Counts."}]}))
    [count] = local.server("stock").tools
    assert (count.availability, count.has_schema, count.input_fingerprint) == ("active", False, None)


def test_a_reported_name_never_changes_an_authored_server(local):
    local.send_updates(index_update("stock", TOOLS, 0))
    local.send(*traceloop_session(1000, {"tools": [tool("other")]}))
    assert local.tools("stock") == {"count": "active", "login": "active"}
    assert len(local.servers()) == 2


def test_a_schema_that_logfire_scrubbed_is_no_drift(local):
    damaged = json.loads(json.dumps(TOOLS))
    damaged[1]["inputSchema"]["properties"]["password"] = "[Scrubbed due to 'password']"
    paths = [{"path": ["attributes", "response", "tools", 1, "inputSchema", "properties", "password"]}]
    local.send(
        logfire("initialize", 0, HANDSHAKE),
        logfire("tools/list", 20, {"tools": TOOLS}),
        logfire("initialize", 1000, HANDSHAKE),
        logfire("tools/list", 1020, {"tools": damaged}, {"logfire.scrubbed": json.dumps(paths)}),
        logfire("tools/call", 1040, {"isError": True}, name="login"),
    )
    assert local.steps(local.runs()[1].id) == ["connect ok stock", "discover ok stock", "call error stock login"]
    assert (local.tools("stock"), local.drift()) == ({"count": "active", "login": "active"}, [])


def test_pydantic_ai_gives_the_authors_id_and_a_models_schema_is_no_drift(local):
    local.send(*pydantic_ai_run(0, {"type": "object"}), *pydantic_ai_run(1000, {"required": ["sku"]}))
    assert local.steps(local.runs()[0].id) == ["connect ok stock", "discover ok stock", "call ok stock count"]
    assert (local.server("stock").self_reported, local.tools("stock"), local.drift()) == (
        False,
        {"count": "active"},
        [],
    )


def test_a_tool_that_pydantic_ai_offers_without_an_id_is_given_to_no_server(local):
    agent, *spans = pydantic_ai_run(0, {}, {"name": "x_ship", "toolset_id": None, "metadata": {"annotations": None}})
    execute = agent.child("execute_tool", {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "x_ship"})
    execute.start = 40
    local.send(agent, *spans, execute, sdk_request("tools/call", 3, 41, tool="ship", under=execute))
    assert local.steps()[2:] == ["call ok stock count", "call ok x_ship"]
    assert local.tools("stock") == {"count": "active"}


def test_openinference_ends_a_failed_tool_as_ok(local):
    workflow = Span("Agent workflow", {"openinference.span.kind": "AGENT"}, 100, resource=PROCESS, status="OK")
    listing = workflow.child("mcp_tools", {"openinference.span.kind": "CHAIN", "output.value": '["count"]'})
    call = workflow.child("count", {"openinference.span.kind": "TOOL", "tool.name": "count"}, start=120, status="OK")
    local.send(
        sdk_request("server/discover", 1, 0), workflow, listing, sdk_request("tools/list", 2, 102, under=listing),
        call, sdk_request("tools/call", 3, 121, tool="count", under=call, **ANSWERED_ERROR),
    )  # fmt: skip
    assert local.steps() == ["connect ok", "discover ok", "call error count"]


def node_session(**fields):
    return Span("mcp.client.session", scope="@traceloop/instrumentation-mcp", resource={"process.pid": 7}, **fields)


def test_nodes_http_span_gives_the_cause_of_a_failed_handshake(local):
    session = node_session(status="OK")
    handshake = session.child("initialize.mcp", scope=session.scope, kind=CLIENT, status="ERROR", message="refused")
    post = {"http.response.status_code": 403, "url.path": "/mcp"}
    undici = "@opentelemetry/instrumentation-undici"
    local.send(session, handshake, handshake.child("POST", post, scope=undici, status="ERROR"))
    assert (local.run().status, [step.diagnosis.cause for step in local.run().steps]) == ("error", ["forbidden"])


def test_a_command_that_node_could_not_start_is_a_failed_connect(local):
    local.send(node_session(status="ERROR", message="spawn stock-mcp ENOENT"))
    [step] = local.run().steps
    assert (step.phase, step.diagnosis.cause, step.diagnosis.evidence) == (
        "connect",
        "command_not_found",
        {"errno": "ENOENT"},
    )


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("getaddrinfo ENOTFOUND stock.invalid", "dns"), ("[SSL: CERTIFICATE_VERIFY_FAILED]", "tls"),
        ("Client error '401 Unauthorized' for url", "unauthorized"), ("HTTP 404: no such page", "not_found"),
        ("Server error '502 Bad Gateway'", "server_error"), ("Request timed out", "timeout"),
        ("MCP error -32022: no", "protocol_mismatch"), ("something odd about order 404", "unknown"),
    ],
)  # fmt: skip
def test_a_cause_is_read_from_error_text_before_that_is_withheld(local, message, cause):
    local.send(sdk_request("initialize", 1, 0, status="ERROR", message=message))
    assert (local.run().steps[0].diagnosis.cause, local.run().selected.message) == (cause, "")


def test_a_request_is_never_given_to_a_connection_that_another_server_answered(local):
    root = Span(resource=PROCESS, took=100)
    sent = [("server/discover", 1, "stock"), ("tools/list", 2, "stock"), ("tools/list", 2, "billing")]
    for n, (method, request_id, service) in enumerate(sent):
        local.send(request := sdk_request(method, request_id, 10 * n, under=root), served(request, service))
    local.send(root)
    assert local.steps() == ["connect ok stock", "discover ok stock", "discover ok billing"]


@pytest.mark.parametrize(("start", "recovered"), [(2, False), (20, True)])
def test_only_a_call_made_after_the_failure_is_a_recovery(local, start, recovered):
    local.send(sdk_request("tools/call", 1, 0, tool="count", **ANSWERED_ERROR))
    local.send(sdk_request("tools/call", 2, start, tool="count"))
    assert local.run().verdict.recovered == recovered


def test_another_unnamed_servers_connect_is_no_recovery(local):
    root = Span(resource=PROCESS, took=100)
    local.send(root, sdk_request("initialize", 1, 0, under=root, status="ERROR"))
    local.send(sdk_request("initialize", 1, 20, under=root), sdk_request("tools/list", 2, 40, under=root))
    assert (local.steps(), local.run().verdict.recovered) == (["connect error", "connect ok", "discover ok"], False)


BILLING = HANDSHAKE | {"serverInfo": {"name": "billing"}}


def test_a_list_that_is_fetched_again_goes_to_the_server_that_had_those_tools(local):
    stock, billing = [*TOOLS, tool("ping")], [tool("pay"), tool("ping")]
    local.send(
        logfire("initialize", 0, HANDSHAKE),
        logfire("tools/list", 20, {"tools": stock}),
        logfire("initialize", 40, BILLING),
        logfire("tools/list", 60, {"tools": billing}),
        logfire("tools/list", 80, {"tools": stock}),
        logfire("tools/list", 100, {"tools": [tool("unheard_of")]}),
    )
    assert (local.tools("billing"), local.drift()) == ({"pay": "active", "ping": "active"}, [])
    assert local.steps(local.runs()[0].id) == ["connect ok stock", "discover ok stock", "discover ok stock"]


def test_a_call_that_could_be_either_of_two_servers_gives_neither_a_tool(local):
    local.send(logfire("initialize", 0, HANDSHAKE), logfire("initialize", 20, BILLING))
    local.send(*(logfire("tools/call", at, {}, name="count") for at in (40, 60)))
    assert (local.servers(), local.steps(local.runs()[-1].id)) == ({}, ["call ok count"] * 2)


def test_a_change_after_a_scrubbed_list_is_judged_anew_when_an_earlier_list_arrives(local):
    def listed(at, definition, scrubbed="[]"):
        listing = logfire("tools/list", at + 20, {"tools": [definition]}, {"logfire.scrubbed": scrubbed})
        local.send(logfire("initialize", at, HANDSHAKE), listing)

    listed(0, tool("count"))
    listed(2000, tool("count"), json.dumps([{"path": ["attributes", "response", "tools", 0]}]))
    listed(3000, tool("count", sku="string"))
    assert [change.severity for change in local.drift()] == ["breaking"]
    listed(1000, tool("count", "Counts.", sku="string"))
    assert [change.severity for change in local.drift()] == ["breaking", "risky"]
