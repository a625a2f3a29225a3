"""Requests that are traces of their own, and the agent's run that they belong to."""

from random import Random

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

from tests.frameworks.test_captures import body_of
from tests.support.spans import Span, sdk_request, shuffled_batches
from tests.support.traffic import PROCESS

LANGCHAIN = "openinference.instrumentation.langchain"


def agent_calling(tool, start, request_id=2):
    root = Span("agent", start=start, took=50, resource=PROCESS)
    return [root, sdk_request("tools/call", request_id, start + 5, tool=tool, under=root)]


def graph_calling(*calls):
    """Each call is a tool, a start and a duration."""
    root = Span("graph", start=calls[0][1] - 1, took=10_000, resource=PROCESS, scope=LANGCHAIN)
    said = {"openinference.span.kind": "TOOL", "output.value": "done"}
    return [root, *(root.child(tool, said, start=start, took=took, scope=LANGCHAIN) for tool, start, took in calls)]


@pytest.mark.parametrize("framework", ["langchain-mcp", "llamaindex", "openai-agents", "strands"])
def test_the_run_is_the_same_for_every_arrival_order(new_local, framework):
    body, in_order = body_of(framework, "tool-error"), new_local()
    in_order.post(body, "protobuf")
    singles = [
        {"resource": resource.resource, "scope_spans": [{"scope": scope.scope, "spans": [span]}]}
        for resource in TracesData.FromString(body).resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    ]
    for seed in range(3):
        local = new_local()
        for batch in shuffled_batches(singles, Random(seed)):
            local.post(TracesData(resource_spans=batch).SerializeToString(), "protobuf")
        assert local.everything() == in_order.everything(), f"seed {seed}"


@pytest.mark.parametrize("order", [1, -1])
def test_the_first_agent_takes_the_setup_and_an_unused_server_is_no_alarm(local, order):
    first, second = agent_calling("count", 100), agent_calling("pay", 200)
    for batch in [[sdk_request("server/discover", 1, start) for start in (0, 10)], first, second][::order]:
        local.send(*batch)
    assert [(run.id, run.status) for run in local.runs()] == [(first[0].trace, "ok"), (second[0].trace, "ok")]
    assert local.steps(first[0].trace) == ["connect unknown", "connect ok", "call ok count"]


def test_a_failed_connect_and_another_process_stay_apart(local):
    local.send(sdk_request("initialize", 1, 0, status="ERROR"), sdk_request("initialize", 1, 10, process="other"))
    local.send(*agent_calling("count", 100))
    assert [run.status for run in local.runs()] == ["error", "incomplete", "ok"]


def test_two_graphs_at_once_each_get_their_own_requests(local):
    slow, quick = graph_calling(("count", 10, 90)), graph_calling(("count", 11, 20))
    refused = {"status": "ERROR", "attributes": {"error.type": "tool_error"}}
    local.send(sdk_request("tools/call", 1, 12, tool="count", took=85, **refused))
    local.send(sdk_request("tools/call", 2, 13, tool="count"), sdk_request("tools/call", 3, 14, tool="other"))
    local.send(*slow, *quick)
    assert (local.steps(slow[0].trace), local.steps(quick[0].trace)[0]) == (["call error count"], "call ok count")


def test_a_long_graph_keeps_each_call_as_one_step(local):
    root, *calls = graph_calling(*(("count", 10 + 20 * n, 10) for n in range(300)))
    requests = [sdk_request("tools/call", n + 1, 12 + 20 * n, tool="count") for n in range(300)]
    for first in range(0, 300, 50):
        local.send(*calls[first : first + 50])
        local.send(*requests[first : first + 50])
    local.send(root)
    local.pipeline.close()
    assert local.totals() == (1, 601)
    assert {step.is_mcp for step in local.run().steps} == {True}


def test_interleaved_connections_are_joined_by_their_session_ids(local):
    def request(method, start, session, **fields):
        attributes = {"mcp.session.id": session}
        return sdk_request(method, 1 if method == "initialize" else 2, start, attributes=attributes, **fields)

    local.send(request("initialize", 0, "a"), request("initialize", 10, "b"))
    local.send(request("tools/call", 20, "a", tool="count"), request("tools/call", 30, "b", tool="pay"))
    assert [local.steps(run.id) for run in local.runs()] == [
        ["connect ok", "call ok count"],
        ["connect ok", "call ok pay"],
    ]
