"""Requests captured from real emitters, and what really happened in each."""

import gzip
import json
import re
from random import Random

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

from tests.support.corpus import CORPUS, needs_corpus
from tests.support.spans import shuffled_batches

pytestmark = needs_corpus

CALLS = [("search_customer", "ok"), ("update_customer", "error"), ("no_such_tool", "error")]
TOOLS = dict.fromkeys(("search_customer", "update_customer", "list_orders"), "active")
# The name that the spans give the server, and how many calls reached it.
STANDARD = {
    "fastmcp-http": ("crm", 3), "fastmcp-stdio": ("crm", 3), "logfire-stdio": ("crm", 3),
    "mcpsdk-http-legacy": ("crm-svc", 3), "mcpsdk-http-rooted": ("crm-svc", 3), "mcpsdk-stdio": ("crm-svc", 3),
    "node-http": ("crm", 3), "node-stdio": ("crm", 3), "openinference-http": (None, 2),
    "openinference-stdio": ("crm-svc", 2), "pydanticai-stdio": ("crm", 2), "traceloop-stdio": ("crm", 3),
}  # fmt: skip
# For each attempt that left a span: the status of its connect, and the cause.
FAILED_CONNECTS = {
    "fastmcp-connectfail": [("unknown", None), ("error", "unknown")],
    "logfire-connectfail": [("error", "unknown"), ("error", "unknown")],
    "mcpsdk-connectfail": [("unknown", None), ("error", "unknown")],
    "node-connectfail": [("error", "command_not_found"), ("error", "connection_refused"), ("error", "unauthorized")],
    "openinference-connectfail": [("unknown", None), ("error", "unknown")],
    "pydanticai-connectfail": [("error", "command_not_found"), ("error", "connection_refused"), ("error", "unknown")],
    "traceloop-connectfail": [("unknown", None), ("unknown", None)],
}
CAPTURES = [*STANDARD, *FAILED_CONNECTS, "mcpsdk-elicit"]


def bodies(capture, with_server=True):
    folder = CORPUS / "otlp"
    for file in [*folder.glob(f"{capture}.*"), *(folder.glob(f"{capture}-server.*") if with_server else ())]:
        body = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        yield body, "protobuf" if file.suffix == ".pb" else "json"


def one_span_each(body, encoding):
    if encoding == "json":
        for resource in json.loads(body)["resourceSpans"]:
            for scope in resource["scopeSpans"]:
                for span in scope["spans"]:
                    yield resource | {"scopeSpans": [scope | {"spans": [span]}]}
        return
    for resource in TracesData.FromString(body).resource_spans:
        for scope in resource.scope_spans:
            for span in scope.spans:
                yield {"resource": resource.resource, "scope_spans": [{"scope": scope.scope, "spans": [span]}]}


def replay(local, capture, **options):
    for body, encoding in bodies(capture, **options):
        assert not local.post(body, encoding).rejected
    return local


@pytest.mark.parametrize("with_server", [True, False])
@pytest.mark.parametrize("capture", STANDARD)
def test_a_session_is_one_run_with_one_step_a_call(local, capture, with_server):
    server, calls = STANDARD[capture]
    replay(local, capture, with_server=with_server)

    [run] = [detail for summary in local.runs() if (detail := local.run(summary.id)).steps]
    assert run.status == "error"
    assert [step.status for step in run.steps if step.phase == "connect"] == ["ok"]
    assert {step.status for step in run.steps if step.phase == "discover"} == {"ok"}
    assert [(step.tool, step.status) for step in run.steps if step.phase == "call"] == CALLS[:calls]
    assert {step.diagnosis.cause for step in run.steps if step.diagnosis} == {"tool_error"}
    if with_server:
        assert {step.server for step in run.steps} == {server}
        assert list(local.servers()) == ([server] if server else [])


@pytest.mark.parametrize("capture", FAILED_CONNECTS)
def test_failed_connects_stay_apart_and_none_is_ok(local, capture):
    runs = [local.run(summary.id) for summary in replay(local, capture).runs()]

    found = [(step.phase, step.status, step.diagnosis and step.diagnosis.cause) for run in runs for step in run.steps]
    assert found == [("connect", *outcome) for outcome in FAILED_CONNECTS[capture]]
    assert len(runs) == len(found)
    assert "ok" not in {run.status for run in runs}
    assert local.servers() == {}


def test_a_confirmation_round_trip_shows_every_request(local):
    calls = [step.status for step in replay(local, "mcpsdk-elicit").run().steps if step.phase == "call"]
    assert calls == ["ok", "ok", "ok", "error"]


def test_emitters_that_see_one_server_differently_show_no_drift(local):
    for capture in ("traceloop-stdio", "logfire-stdio", "node-stdio", "node-http"):
        replay(local, capture)
    assert local.tools("crm") == TOOLS
    assert all(tool.has_schema for tool in replay(local, "pydanticai-stdio").server("crm").tools)
    assert local.server("crm").self_reported is False
    assert local.drift() == []


@pytest.mark.parametrize("capture", CAPTURES)
def test_arrival_order_and_repeats_change_nothing(new_local, capture):
    expected = replay(new_local(), capture).everything()
    singles = [(single, encoding) for body, encoding in bodies(capture) for single in one_span_each(body, encoding)]
    encoding = singles[0][1]
    for seed in range(6):
        local = new_local()
        for batch in shuffled_batches([single for single, _ in singles], Random(seed)):
            if encoding == "json":
                local.post(json.dumps({"resourceSpans": batch}).encode())
            else:
                local.post(TracesData(resource_spans=batch).SerializeToString(), encoding)
        assert local.everything() == expected, f"seed {seed}"


def test_an_export_of_every_capture_imports_to_the_same(new_local):
    local, copy = new_local(), new_local()
    for capture in CAPTURES:
        replay(local, capture)
    for line in local.export():
        copy.post(line.encode())
    assert copy.everything() == local.everything()


def test_no_canary_is_stored(local):
    for capture in CAPTURES:
        replay(local, capture)
    assert b"search_customer" in local.stored_bytes()
    assert b"CANARY" not in local.stored_bytes()


def test_capture_keeps_error_text_and_still_no_credential(new_local):
    local = new_local("errors,payloads")
    for capture in CAPTURES:
        replay(local, capture)
    stored = local.stored_bytes()
    assert b"CANARY_err" in stored
    assert b"CANARY_qry" not in stored
    assert b"CANARY_arg" not in stored


def fixture_records(name):
    return json.loads((CORPUS / "crux" / f"{name}.json").read_text())["records"]


def test_cruxs_own_run_is_read_in_any_order(new_local):
    records, local, backwards = fixture_records("generation-run"), new_local(), new_local()
    assert {each.outcome for each in local.send_records(records)} == {"accepted"}
    for record in reversed(records):
        backwards.send_records([record])

    run = local.run()
    assert (run.name, run.status, [span.depth for span in run.spans]) == ("support reply", "ok", [0, 1])
    assert run.tokens.model_calls == 1 and run.tokens.input > 0
    assert not re.search(rb"a refund|Refunds are|refundable", local.stored_bytes())
    assert backwards.everything() == local.everything()


@pytest.mark.parametrize("name", ["forward-unknown-record", "forward-extra-fields"])
def test_records_from_a_later_crux_are_kept(local, name):
    assert [each.outcome for each in local.send_records(fixture_records(name))] == ["accepted"]
    assert "crux.futureField" in json.dumps(local.everything())
