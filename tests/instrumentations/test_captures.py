"""Spans recorded from real instrumentations of MCP clients and servers, against what really happened.

`python -m tests.instrumentations.recording` records them again.
"""

import json
import re
from random import Random

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

from tests.support.recordings import capture_names, exports
from tests.support.spans import shuffled_batches

CAPTURES = capture_names()
SESSIONS = [name for name in CAPTURES if not name.endswith(("confirm", "failed-connects"))]
CALLS = [("find_book", "ok"), ("borrow_book", "error"), ("no_such_tool", "error")]
# These frameworks refuse a call to an unknown tool themselves, so it never reaches the server.
REFUSE_UNKNOWN_TOOLS = ("openinference", "pydantic-ai")
# These do not report the name that a server gives itself, so it goes by its `service.name`.
NAME_NO_SERVER = ("sdk", "openinference")
# The attempts are a missing command, a refused port and a 401. Each that left a span has a status and a cause.
FAILED_CONNECTS = {
    "fastmcp": [("unknown", None), ("error", "unknown")],
    "logfire": [("error", "unknown"), ("error", "unknown")],
    "openinference": [("unknown", None), ("error", "unknown")],
    "pydantic-ai": [("error", "command_not_found"), ("error", "connection_refused"), ("error", "unknown")],
    "sdk": [("unknown", None), ("error", "unknown")],
    "traceloop": [("unknown", None), ("unknown", None)],
    "traceloop-node": [("error", "command_not_found"), ("error", "connection_refused"), ("error", "unauthorized")],
}


def replay(local, capture, with_server=True):
    for export in exports(capture, with_server):
        assert not local.post(export.body, export.encoding).rejected
    return local


def test_every_instrumentation_has_its_captures():
    scenes = ("stdio", "http", "failed-connects")
    assert {f"{name}/{scene}" for name in FAILED_CONNECTS for scene in scenes} <= set(CAPTURES)


@pytest.mark.parametrize("with_server", [True, False])
@pytest.mark.parametrize("capture", SESSIONS)
def test_a_session_is_one_run_with_one_step_a_call(local, capture, with_server):
    instrumentation = capture.partition("/")[0]
    # This client passes no trace context on, so nothing ties its server's spans to its own.
    is_joined = instrumentation != "traceloop-node"
    replay(local, capture, with_server)

    runs = [local.run(summary.id) for summary in local.runs()]
    [run] = [run for run in runs if run.steps and (is_joined or run.name == "mcp.client.session")]
    assert run.status == "error"
    assert [step.status for step in run.steps if step.phase == "connect"] == ["ok"]
    assert {step.status for step in run.steps if step.phase == "discover"} == {"ok"}
    calls = CALLS[:2] if instrumentation in REFUSE_UNKNOWN_TOOLS else CALLS
    assert [(step.tool, step.status) for step in run.steps if step.phase == "call"] == calls
    assert {step.diagnosis.cause for step in run.steps if step.diagnosis} == {"tool_error"}
    if with_server == is_joined:
        server = "library-service" if instrumentation in NAME_NO_SERVER else "library"
        assert {step.server for step in run.steps} == {server}
        assert list(local.servers()) == [server]


@pytest.mark.parametrize("instrumentation", FAILED_CONNECTS)
def test_failed_connects_stay_apart_and_none_is_ok(local, instrumentation):
    replay(local, f"{instrumentation}/failed-connects")
    runs = [local.run(summary.id) for summary in local.runs()]

    found = [(step.phase, step.status, step.diagnosis and step.diagnosis.cause) for run in runs for step in run.steps]
    assert found == [("connect", *outcome) for outcome in FAILED_CONNECTS[instrumentation]]
    assert len(runs) == len(found)
    assert "ok" not in {run.status for run in runs}
    assert local.servers() == {}


def test_a_confirmation_round_trip_shows_every_request(local):
    """Each of two calls is sent again with its answer. The first is accepted, and the second declined."""
    calls = [step.status for step in replay(local, "sdk/confirm").run().steps if step.phase == "call"]
    assert calls == ["ok", "ok", "ok", "error"]


def test_instrumentations_that_see_one_server_differently_show_no_drift(local):
    for capture in ("traceloop/stdio", "logfire/stdio", "traceloop-node/stdio", "traceloop-node/http"):
        replay(local, capture, with_server=False)
    assert local.tools("library") == dict.fromkeys(("find_book", "borrow_book", "list_loans"), "active")

    server = replay(local, "pydantic-ai/stdio").server("library")
    assert all(tool.has_schema for tool in server.tools)
    assert server.self_reported is False
    assert local.drift() == []


@pytest.mark.parametrize("capture", CAPTURES)
def test_arrival_order_and_repeats_change_nothing(new_local, capture):
    expected = replay(new_local(), capture).everything()
    requests = [(body, export.encoding) for export in exports(capture) for body in one_span_requests(export)]
    for seed in range(4):
        local = new_local()
        for batch in shuffled_batches(requests, Random(seed)):
            local.post(b"".join(body for body, encoding in batch if encoding == "protobuf"), "protobuf")
            resources = [resource for resource, encoding in batch if encoding == "json"]
            if resources:
                local.post(json.dumps({"resourceSpans": resources}).encode())
        assert local.everything() == expected, f"seed {seed}"


def one_span_requests(export):
    """Yields each span alone: as a protobuf request, or as one item of JSON's `resourceSpans`."""
    if export.encoding == "json":
        for resource in json.loads(export.body)["resourceSpans"]:
            for scope in resource["scopeSpans"]:
                for span in scope["spans"]:
                    yield resource | {"scopeSpans": [scope | {"spans": [span]}]}
        return
    for resource in TracesData.FromString(export.body).resource_spans:
        for scope in resource.scope_spans:
            for span in scope.spans:
                alone = {"resource": resource.resource, "scope_spans": [{"scope": scope.scope, "spans": [span]}]}
                yield TracesData(resource_spans=[alone]).SerializeToString()


def test_an_export_of_every_capture_imports_to_the_same(new_local):
    local, copy = new_local(), new_local()
    for capture in CAPTURES:
        replay(local, capture)
    for line in local.export():
        copy.post(line.encode())
    assert copy.everything() == local.everything()


def test_no_capture_names_the_machine_that_recorded_it():
    for capture in CAPTURES:
        for export in exports(capture):
            assert not re.search(rb"/(tmp|work|root|usr|opt|Users)/|/home/(?!example)|host\.name", export.body), capture
