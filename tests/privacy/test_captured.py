"""Captured text stays captured: it is stored only where asked for, and never leaves in a headline or a shared run."""

import json

import pytest
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

from crux_local.errors import CruxError
from crux_local.runs.captured import mark_format_1, without_captured
from crux_local.runs.spans import Event, Fact, Origin, Span, SpanDetail
from crux_local.runtime import ApprovalRequired, Block, mcp_source, prompt, tool_middleware, tool_policy
from crux_local.views.run_detail import shared_run
from crux_local.views.run_markdown import run_markdown
from tests.support import spans
from tests.support.crux_runs import CruxRun
from tests.support.mock_server import tool
from tests.support.recorded import Recorded
from tests.support.servers import Mock

pytestmark = pytest.mark.anyio

SAID = "Not for tulip of Oslo."
AUTHORED = "Changes a customer."


def shared(local, run_id):
    """All that Export HTML and Copy as Markdown are made from, and the headline."""
    return repr(local.view(shared_run, run_id)) + run_markdown(local.run(run_id)) + repr(local.runs())


async def refusals(folder):
    """An OTLP request with a call that middleware blocked, and one that a person denied."""
    recorded, crm = Recorded(), Mock(folder, tools=[tool("search"), tool("update")])
    rules = [
        tool_middleware(id="guard", match="search", before=lambda _call: Block(SAID)),
        tool_policy(id="ask", match="update", action="request_approval", reason=AUTHORED),
    ]
    source = mcp_source(id="crm", transport=crm.transport())
    support = prompt(id="support", use=[source], middleware=rules, tracer_provider=recorded.provider)
    async with support.open() as tools:
        await tools.call("search", {})
    async with support.open() as tools:
        with pytest.raises(ApprovalRequired) as asked:
            await tools.call("update", {}, call_id="1")
        await tools.call("update", {}, call_id="1", approval=asked.value.request.deny(SAID))
    return encode_spans(recorded.spans).SerializeToString()


async def test_what_a_hook_or_a_person_said_is_a_payload(tmp_path, new_local, monkeypatch):
    monkeypatch.setenv("CRUX_CAPTURE", "payloads")
    body = await refusals(tmp_path)
    plain, capturing, importing = new_local(), new_local("payloads"), new_local()
    plain.post(body, "protobuf")
    capturing.post(body, "protobuf")
    importing.post(capturing.export()[0].encode())

    for local in (plain, importing):
        assert b"tulip" not in local.stored_bytes()
        assert AUTHORED in json.dumps(local.everything())
    assert [capturing.run(run.id).verdict.captured_reason for run in capturing.runs()] == [SAID, SAID]
    assert [run.id for run in capturing.runs() if "tulip" in shared(capturing, run.id)] == []


def test_a_mistake_in_the_variable_is_named(monkeypatch):
    monkeypatch.setenv("CRUX_CAPTURE", "everything")
    with pytest.raises(CruxError, match="CRUX_CAPTURE: cannot capture 'everything'"):
        prompt(id="support", use=[])


def test_a_denial_from_crux_is_a_payload_in_every_format(local):
    run = CruxRun()
    run.approval("update", "denied").attributes["reason"] = SAID
    local.send(*run.otel())
    local.post(spans.crux_array(run.array()))
    local.send_records(run.records())
    assert b"tulip" not in local.stored_bytes()


def test_a_shared_run_has_what_is_kept_and_nothing_that_was_captured(new_local):
    local = new_local("errors,payloads")
    local.pipeline.privacy = local.pipeline.privacy._replace(keep=("tenant", "db.statement"))
    given = {
        "tenant": "acme",
        "note": "tulip",
        "db.statement": "tulip",
        "error.message": "tulip",
        "http.route": "a tulip",
    }
    resource = given | {"service.name": "tulip@a.example"}
    span = spans.Span("work", given, status="ERROR", message="tulip", events=[("seen", 1, given)], resource=resource)
    local.send(span)

    assert local.run().selected.attributes == given
    assert "tulip" not in shared(local, span.trace)
    assert local.view(shared_run, span.trace).spans[0].attributes == {"tenant": "acme"}


def test_a_paging_cursor_is_no_credential(new_local):
    cursor = "Q2g0S0hEb1JjR0ZuWlY4eU1qTTBOVFkzT0Rrd01USXo9"
    sent = {"page_token": cursor, "nextCursor": cursor, "access_token": cursor, "cursor": "ghp_" + "Zq7" * 12}
    local = new_local("payloads")
    local.send(spans.Span(attributes={"input.value": json.dumps(sent)}))
    assert json.loads(local.run().selected.attributes["input.value"]) == sent | {"access_token": "•••", "cursor": "•••"}


def test_a_report_of_format_1_gets_its_marks():
    fact = Fact("policy", "blocked", details={"policy": "guard", "reason": SAID})
    span = Span("t", "s", None, "crux.tool.policy", 1, 2, "ok", facts=[fact])
    given = {"crux.capture": "payloads", "crux.reason": SAID, "input.value": SAID, "note": SAID, "http.route": "/a"}
    detail = SpanDetail(Origin("", dict(given)), dict(given), message=SAID, events=[Event("seen", 1, dict(given))])
    mark_format_1(span, detail)

    assert (fact.details, fact.captured_reason) == ({"policy": "guard"}, SAID)
    assert "tulip" not in repr(without_captured(detail))
    assert without_captured(detail).attributes == {"crux.capture": "payloads", "http.route": "/a"}
