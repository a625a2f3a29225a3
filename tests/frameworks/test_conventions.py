"""The GenAI and OpenInference conventions, in forms that the captures do not have."""

import json

import pytest

from tests.support.spans import Span, sdk_request, served
from tests.support.traffic import PROCESS

FAILURE = {"content": [{"type": "text", "text": "No."}], "isError": True}


def agent(**fields):
    return Span("agent", **{"resource": PROCESS, "took": 1000} | fields)


def execute(parent, tool, result=None, attributes=None, **fields):
    said = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": tool} | (attributes or {})
    if result is not None:
        said["gen_ai.tool.call.result"] = result if isinstance(result, str) else json.dumps(result)
    return parent.child(f"execute_tool {tool}", said, **fields)


def chat(parent, tokens=None, **fields):
    usage = {"gen_ai.usage.input_tokens": tokens, "gen_ai.usage.output_tokens": tokens // 10} if tokens else {}
    return parent.child("chat", {"gen_ai.operation.name": "chat", "gen_ai.request.model": "m"} | usage, **fields)


def raising(parent, name, exception, message="", attributes=None, **fields):
    event = ("exception", parent.start + 2, {"exception.type": exception, "exception.message": message})
    return parent.child(name, attributes, status="ERROR", events=[event], **fields)


def tokens(local):
    counted = local.run().tokens
    return counted.model_calls, counted.input, counted.output


@pytest.mark.parametrize(
    ("result", "status"),
    [
        (FAILURE, "error"),
        ({"content": [], "is_error": True}, "error"),
        ({"type": "tool", "content": "No.", "status": "error"}, "error"),
        ({"raw_output": FAILURE, "is_error": False}, "error"),
        ({"type": "text", "text": "Error executing tool count: no"}, "error"),
        ({"type": "text", "text": "Error executing tool another: no"}, "ok"),
        ({"content": [{"type": "text", "text": json.dumps(FAILURE)}], "isError": False}, "ok"),
        ({"content": [], "structuredContent": FAILURE}, "ok"),
        ({"status": "error", "error": "the job that was asked about failed"}, "ok"),
        ({"isError": True}, "ok"),
        ("Error: this is the first line of the log", "ok"),
        ({"type": 5, "isError": "yes"}, "ok"),
        ("{" * 5000, "ok"),
    ],
    ids=range(13),
)
def test_only_the_envelope_of_a_result_can_say_that_it_failed(local, result, status):
    root = agent()
    local.send(root, execute(root, "count", result))
    assert (local.steps(), local.run().status) == ([f"call {status} count"], status)


def test_a_result_may_be_a_structured_value(local):
    root = agent()
    local.send(root, execute(root, "count", attributes={"gen_ai.tool.call.result": FAILURE}))
    assert local.steps() == ["call error count"]


@pytest.mark.parametrize("result", [None, json.dumps(FAILURE)[:-9], "__REDACTED__"])
def test_without_the_result_nothing_is_said_to_have_gone_well(local, result):
    root = agent()
    local.send(root, execute(root, "count", result))
    assert local.run().verdict.headline.startswith("No failure was reported in 1 call. These spans would not show")


def test_a_langchain_tool_with_agent_in_its_name_is_a_call(local):
    local.send(Span("list_agents", {"openinference.span.kind": "AGENT", "tool.name": "list_agents"}))
    assert local.steps() == ["call ok list_agents"]


@pytest.mark.parametrize(
    ("outer", "steps"),
    [
        ("research", ["call ok research", "call ok stock-svc search"]),
        ("stock_search", ["call ok stock-svc stock_search"]),
    ],
)
def test_the_catalog_gets_the_servers_name_for_a_tool(local, outer, steps):
    root = agent()
    call = execute(root, outer, "found", took=50)
    request = sdk_request("tools/call", 1, 5, tool="search", under=call)
    local.send(root, call, request, served(request))
    assert local.steps() == steps
    assert [each.name for each in local.server("stock-svc").tools] == ["search"]


def test_a_name_that_was_made_safe_for_a_model_is_the_same_call(local):
    root = agent()
    call = execute(root, "users_list", "found", took=50)
    local.send(root, call, sdk_request("tools/call", 1, 5, tool="users.list", under=call))
    assert local.steps() == ["call ok users_list"]


def test_requests_that_are_beside_their_calls_pair_off_with_them(local):
    root = agent()
    slow, quick = execute(root, "count", "1", start=10, took=90), execute(root, "count", "2", start=11, took=20)
    refused = {"status": "ERROR", "attributes": {"error.type": "tool_error"}}
    local.send(root, slow, quick, sdk_request("tools/call", 1, 12, tool="count", under=root, took=80, **refused))
    local.send(sdk_request("tools/call", 2, 13, tool="count", under=root))
    local.send(sdk_request("tools/call", 3, 200, tool="count", under=root))
    assert local.steps() == ["call error count", "call ok count", "call ok count"]


def test_a_model_call_counts_once_however_it_is_wrapped(local):
    root = agent()
    outer = chat(root, 100)
    retry = outer.child("retry")
    local.send(root, outer, retry, chat(retry, 100))
    assert tokens(local) == (1, 100, 10)


def test_each_attempt_is_a_call_and_the_counts_may_be_only_around_them(local):
    root = agent()
    outer = chat(root, 100)
    local.send(root, outer, chat(outer, status="ERROR"), chat(outer, start=5))
    assert tokens(local) == (2, 100, 10)


@pytest.mark.parametrize("between", ["execute_tool", "invoke_agent"])
def test_a_model_call_that_a_tool_or_another_agent_makes_is_another_call(local, between):
    root = agent(attributes={"gen_ai.operation.name": "invoke_agent", "gen_ai.usage.input_tokens": 100})
    outer = chat(root, 100)
    work = outer.child(between, {"gen_ai.operation.name": between, "gen_ai.tool.name": "ask"})
    local.send(root, outer, work, chat(work, 100))
    assert tokens(local) == (2, 200, 20)


def test_an_agents_totals_count_when_its_calls_were_not_traced(local):
    local.send(agent(attributes={"openinference.span.kind": "AGENT", "llm.token_count.prompt": 70}))
    assert tokens(local) == (1, 70, 0)


def test_a_pause_is_no_failure_and_ends_when_the_node_runs_again(local):
    root = agent(status="OK")
    local.send(root, raising(root, "review", "langgraph.errors.GraphInterrupt"))
    assert (local.run().status, local.run().verdict.headline) == ("suspended", "The run paused for a person at review")
    local.send(root.child("publish", start=100))
    assert local.run().status == "suspended"
    local.send(root.child("review", start=200))
    assert local.run().status == "ok"


def test_a_call_that_is_made_again_after_its_answer_is_one_step(local):
    root = agent()
    tool = {"openinference.span.kind": "TOOL", "tool.name": "send"}
    local.send(root, raising(root, "FunctionTool.acall", "WaitingForEvent", attributes=tool))
    local.send(root.child("FunctionTool.acall", tool | {"tool.name": "count", "output.value": "1"}, start=50))
    assert (local.run().status, local.steps()) == ("suspended", ["call pending send", "call ok count"])
    local.send(root.child("FunctionTool.acall", tool | {"output.value": "sent"}, start=100))
    assert (local.run().status, local.steps()) == ("ok", ["call ok count", "call ok send"])


def test_a_tool_that_returned_none_is_no_pause(local):
    root = agent()
    attributes = {"openinference.span.kind": "TOOL", "tool.name": "send", "input.value": "{}"}
    local.send(root, root.child("send", attributes, scope="openinference.instrumentation.openai_agents"))
    local.send(chat(root, 100, start=50))
    assert (local.run().status, local.steps()) == ("ok", ["call ok send"])


def test_handing_over_to_another_graph_is_no_failure(local):
    root = agent()
    local.send(root, raising(root, "transfer", "langgraph.errors.ParentCommand"))
    assert local.run().status == "ok"


@pytest.mark.parametrize(
    ("method", "path", "start", "status"),
    [
        ("GET", "/rpc", 20, "ok"),
        ("DELETE", "/mcp", 9000, "ok"),
        ("GET", "/orders", 9000, "error"),
        ("POST", "/mcp", 20, "error"),
    ],
)
def test_a_server_may_decline_the_optional_requests(local, method, path, start, status):
    root = agent()
    http = {"http.request.method": method, "url.full": f"http://a.invalid{path}", "http.response.status_code": 405}
    local.send(root, sdk_request("initialize", 1, 5, under=root), sdk_request("tools/list", 2, 30, under=root))
    local.send(root.child(method, http, start=start, status="ERROR"))
    assert local.run().status == status


def test_an_error_around_an_unmarked_call_shows_that_its_server_died(local):
    root = agent()
    work = raising(root, "work", "mcp.shared.exceptions.ConnectionClosedError", "Connection closed", took=100)
    local.send(root, work, *(sdk_request("tools/call", n, 10 * n, tool=f"t{n}", under=work) for n in (1, 2)))
    assert local.steps() == ["call ok t1", "call error t2"]
    assert local.run().verdict.headline == "t2 failed: the connection closed before the server answered"


def test_a_last_call_that_its_server_never_reported_has_no_known_outcome(local):
    root = agent()
    *earlier, last = (sdk_request("tools/call", n, 10 * n, tool=f"t{n}", under=root) for n in (1, 2, 3))
    local.send(root, *earlier, *map(served, earlier), last)
    assert (local.run().status, local.steps()[-1]) == ("incomplete", "call unknown stock-svc t3")
    local.send(served(last))
    assert local.run().verdict.headline == "Nothing failed in 3 calls"


def test_a_session_id_tells_two_connections_apart(local):
    root = agent()

    def request(method, start, session, **fields):
        attributes = {"mcp.session.id": f"CANARY-{session}"}
        return sdk_request(
            method, 1 if method == "initialize" else 2, start, under=root, attributes=attributes, **fields
        )

    first, second = request("initialize", 10, "a"), request("initialize", 20, "b")
    local.send(root, first, second, served(first, "stock"), served(second, "billing"))
    local.send(request("tools/call", 30, "a", tool="count"), request("tools/call", 40, "b", tool="pay"))
    assert local.steps()[2:] == ["call ok stock count", "call ok billing pay"]
    assert b"CANARY" not in local.stored_bytes()
