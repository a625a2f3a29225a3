"""The TypeScript Crux runtime, on each of its paths and on several at once."""

import json
from datetime import UTC, datetime, timedelta
from itertools import permutations

import pytest

from crux_local.ingest.formats.crux_index import check_snapshot
from crux_local.ingest.formats.validation import BadRequest
from tests.support.crux_runs import CruxRun, index_update, tool
from tests.support.spans import BEGINNING, crux_array, iso, new_id, otlp_json

TOOLS = [tool("search", q="string"), tool("update", id="integer")]
SENDERS = {
    "protobuf": lambda local, run: local.send(*run.otel()),
    "json": lambda local, run: local.post(otlp_json(run.otel())),
    "array": lambda local, run: [local.post(crux_array([span])) for span in run.array()],
    "records": lambda local, run: local.send_records(run.records()),
}
OPENED = ["connect ok crm", "discover ok crm"]


@pytest.fixture(params=[*SENDERS, "records+protobuf", "array+records", "protobuf+array+records"])
def send(request, local):
    def send(run):
        for format_name in request.param.split("+"):
            SENDERS[format_name](local, run)
        return local.run(run.id)

    return send


def opened(**options):
    run = CruxRun(**options)
    run.discover("crm", TOOLS, "crm_")
    return run


def good_run(**options):
    run = opened(**options)
    run.chat(120, 30)
    run.call("crm", "search").decide("reads-v1", "allow")
    run.cleanup("crm")
    return run


def test_a_good_run_has_each_step_once(local, send):
    shown = send(run := good_run())

    assert (shown.name, shown.status, shown.span_count) == ("support", "ok", 5)
    assert local.steps() == [*OPENED, "call ok crm crm_search", "policy ok crm crm_search", "cleanup ok crm"]
    assert [span.depth for span in shown.spans] == [0, 1, 1, 1, 1]
    assert (shown.tokens.model_calls, shown.tokens.input, shown.tokens.output) == (1, 120, 30)
    assert local.run(run.trace).id == run.id
    assert local.totals() == (1, 5)
    assert local.tools("crm") == {"search": "active"}


def test_the_order_of_the_paths_does_not_matter(new_local):
    run, seen = good_run(), []
    for order in permutations(("protobuf", "array", "records")):
        local = new_local()
        for format_name in order:
            SENDERS[format_name](local, run)
        seen.append(local.everything())
    assert all(each == seen[0] for each in seen)


def test_a_failed_connect_is_a_run_though_its_root_says_ok(local, send):
    run = CruxRun()
    run.connect("crm", error="MCP source crm failed: connect ECONNREFUSED 127.0.0.1:9")

    shown = send(run)
    assert (shown.status, local.steps()) == ("error", ["connect error crm"])
    assert shown.steps[0].diagnosis.cause == "connection_refused"
    assert [event.name for event in shown.selected.events] == ["exception"]
    assert local.servers() == {"crm": "failed"}


@pytest.mark.parametrize(("stage", "cause"), [("filter", "invalid_name"), ("schema", "invalid_schema")])
def test_the_stage_of_a_failed_discovery_gives_its_cause(send, stage, cause):
    run = CruxRun()
    facts = {"serverId": "crm", "connectSpanId": run.connect("crm").id, "failurePhase": stage}
    run.add("mcp.discover", "crm", facts, status="error", error="MCP source crm failed")
    assert send(run).steps[1].diagnosis.cause == cause


def test_a_tool_error_that_ends_as_an_ok_span_is_a_failure(send):
    run = opened()
    run.call("crm", "update", {"modelOutputType": "error-text", "mcpErrorState": "none"})

    shown = send(run)
    assert (shown.status, shown.steps[-1].status, shown.steps[-1].diagnosis.cause) == ("error", "error", "tool_error")


def test_a_tool_error_is_found_in_a_records_preview(local):
    run = opened()
    run.call("crm", "update").artifacts.append(("tool.result", {"resultKind": "raw"}, {"isError": True}))
    local.send_records(run.records())
    assert local.steps()[-1] == "call error crm crm_update"


def test_a_call_to_a_tool_that_was_not_offered_proves_nothing(local, send):
    run = opened()
    facts = {"toolName": "crm_guess", "isError": True, "phase": "tool.lookup", "errorKind": "tool_not_found"}
    run.add("tool.call", "crm_guess", facts, status="error", error="no such tool")

    assert "not offered" in send(run).steps[-1].diagnosis.summary
    assert local.tools("crm") == {}


def test_a_call_to_a_removed_tool_counts_against_its_removal(local):
    before, after = opened(), CruxRun(start=1000)
    after.discover("crm", TOOLS[:1], "crm_")
    after.call("crm", "search")
    facts = {"toolName": "crm_update", "isError": True, "errorKind": "tool_not_found"}
    after.add("tool.call", "crm_update", facts, status="error", error="no such tool")
    local.send(*before.otel(), *after.otel())
    local.send_updates(*before.updates, *after.updates)

    [removal] = local.drift()[0].tools
    assert (removal.kind, [call.run.id for call in removal.impact.latest_failed]) == ("removed", [after.id])


def test_a_later_success_is_a_recovery(send):
    run = opened()
    run.call("crm", "search", {"isError": True, "errorKind": "timeout"}, status="error", error="gave up")
    run.call("crm", "search")

    shown = send(run)
    assert (shown.status, shown.steps[2].diagnosis.cause) == ("error", "timeout")
    assert "recovered" in shown.headline


def test_a_policy_block_is_not_an_error(local, send):
    run = opened()
    call = run.call("crm", "update", {"isError": True, "errorKind": "execute_error"}, status="error", error="blocked")
    call.decide("no-writes-v1", "block", reason="Writes are off.")

    shown = send(run)
    assert (shown.status, local.steps()[2:]) == (
        "blocked",
        ["call blocked crm crm_update", "policy blocked crm crm_update"],
    )
    assert shown.headline == "crm_update was blocked by no-writes-v1: Writes are off"


def test_a_blocked_call_whose_span_never_ends_is_not_running(local):
    run = opened()
    run.call("crm", "update", status="running").decide("no-writes-v1", "block")
    local.send_records(run.records())
    assert (local.run().status, local.steps()[2]) == ("blocked", "call blocked crm crm_update")


def asking():
    run = opened()
    call = run.call("crm", "update", {"approvalRequired": True, "approvalId": "approval_c1"}, status="suspended")
    run.approval("crm_update", "request", parent=call).decide("writes-v1", "request_approval", "approval.request")
    return run


def test_a_request_for_approval_is_no_denial_and_links_to_its_answer(local, send):
    first, second = asking(), opened(start=60_000)
    second.approval("crm_update", "approved")
    second.call("crm", "update")

    assert send(first).status == "suspended"
    assert [step.split()[:2] for step in local.steps()[2:]] == [[p, "pending"] for p in ("call", "approval", "policy")]
    resumed = send(second)
    assert (resumed.status, resumed.steps[2].other_run.id) == ("ok", first.id)
    assert local.run(first.id).steps[3].other_run.id == second.id


def test_a_denial_blocks_the_run(local, send):
    run = opened()
    run.approval("crm_update", "denied")
    assert (send(run).status, local.run().steps[-1].status) == ("blocked", "denied")


@pytest.mark.parametrize(
    ("message", "words"), [("approval request changed", "request changed"), ("invalid token", "token does not match")]
)
def test_an_invalid_approval_says_which_kind(send, message, words):
    run = opened()
    run.approval("crm_update", "token-mismatch", status="error", error=message).attributes["isError"] = True

    shown = send(run)
    assert (shown.status, shown.steps[-1].status) == ("error", "invalid")
    assert words in shown.headline


def test_cleanup_shows_its_outcome_or_nothing(local, send):
    run = opened()
    run.discover("files", [tool("read")])
    run.cleanup("files", "timeout")

    cells = {row.server: row.phases[-1].step for row in send(run).phases}
    assert cells["crm"] is None
    assert (cells["files"].status, cells["files"].diagnosis.cause) == ("error", "timeout")


def test_the_placeholder_for_an_endpoint_is_not_shown_as_one(send):
    run = CruxRun()
    run.connect("crm", endpoint="[url]")
    run.connect("files", endpoint="https://files.example/v1")
    assert [step.details.get("endpoint") for step in send(run).steps] == [None, "https://files.example/v1"]


def test_an_expired_span_is_not_a_success(local):
    run = opened()
    run.call("crm", "search", {"expired": True})
    spans = run.otel()
    spans[2].status = "UNSET"
    local.send(*spans)
    assert (local.run().status, local.steps()[2]) == ("incomplete", "call unknown crm crm_search")


def test_a_run_is_running_until_its_last_record(local):
    now = (datetime.now(UTC) - BEGINNING) / timedelta(milliseconds=1)
    *early, end = good_run(start=now).records()
    local.send_records(early)
    assert local.run().status == "running"
    local.send_records([end])
    assert local.run().status == "ok"


def test_a_resumed_run_is_one_run_with_a_root_for_each_segment(local, send):
    run = opened(status="suspended")
    assert send(run).status == "suspended"

    later = CruxRun("run.resume approved", start=90_000)
    later.id, later.trace = run.id, run.trace
    later.chat()
    records = [record | {"recordId": f"rec_{new_id()}"} for record in later.records()]
    records[0] = records[0] | {"type": "run:resume", "resumedAt": iso(90_000), "reason": "approved"}
    later.records = lambda: records

    shown = send(later)
    assert (shown.name, shown.status) == ("support", "ok")
    assert [span.name for span in shown.spans if span.depth == 0] == ["support", "run.resume approved"]


def test_runs_that_share_a_trace_stay_apart(local, send):
    first, second = good_run(), good_run()
    second.trace = first.trace
    send(first)
    assert [link.id for link in send(second).related] == [first.id]
    assert local.totals() == (2, 10)


def test_each_record_gets_its_own_receipt(local):
    start, connect, *_ = good_run().records()
    old = connect | {"schemaVersion": 1, "recordId": "rec_old"}
    timeless = {key: value for key, value in connect.items() if key != "startedAt"} | {"recordId": "rec_timeless"}

    receipts = local.send_records([start, old, timeless, 7, start, connect])
    assert [(each.index, each.record_id, each.code) for each in receipts] == [
        (0, start["recordId"], "accepted"), (1, "rec_old", "unsupported_schema_version"),
        (2, "rec_timeless", "invalid_record"), (3, "", "invalid_record"), (4, start["recordId"], "accepted"),
        (5, connect["recordId"], "accepted"),
    ]  # fmt: skip
    assert "startedAt" in receipts[2].message
    assert not any(each.retryable for each in receipts)
    assert local.totals() == (1, 2)


@pytest.mark.parametrize("chats", [0, 200])
def test_a_record_id_used_again_for_other_content_is_refused(local, chats):
    run = good_run()
    for _ in range(chats):
        run.chat()
    start, *between, end = run.records()
    assert local.send_records([start, *between, start | {"name": "other"}])[-1].code == "record_id_conflict"
    local.send_records([end])
    assert [each.code for each in local.send_records([end | {"status": "error"}])] == ["record_id_conflict"]
    assert [each.code for each in local.send_records([start])] == ["accepted"]
    assert [each.code for each in local.send_records([start | {"name": "other"}])] == ["record_id_conflict"]
    assert local.run().name == "support"


def test_unknown_records_and_fields_are_kept(new_local):
    local = new_local("payloads")
    start, connect, *_ = good_run().records()
    local.send_records([start | {"region": "north"}, connect | {"type": "span:weather", "sky": "clear"}])
    shown = json.dumps(local.everything())
    assert '"crux.region": "north"' in shown and '"crux.sky": "clear"' in shown


def test_half_a_surrogate_pair_does_not_cost_the_record(local):
    [receipt] = local.send_records([good_run().records()[0] | {"name": "cut \ud83d"}])
    assert (receipt.outcome, local.run().name) == ("accepted", "cut \ufffd")


def test_an_update_brings_the_schemas_and_joins_its_run(local, send):
    send(run := good_run())
    local.send_updates(*run.updates, *run.updates)

    server = local.server("crm")
    assert [(each.name, each.availability, each.has_schema) for each in server.tools] == [
        ("crm_search", "active", True),
        ("crm_update", "active", True),
    ]
    assert [attempt.run.id for attempt in server.attempts] == [run.id]


@pytest.mark.parametrize(("server", "safe_id"), [("billing/catalog", "billing-catalog"), ("日本", "ac3da3e9f3bcd6e9")])
@pytest.mark.parametrize("order", [1, -1])
def test_a_failed_update_finds_its_server_by_the_safe_id(local, server, safe_id, order):
    updates = [index_update(server, TOOLS, 0, safe_id=safe_id), index_update(server, None, 1000, safe_id=safe_id)]
    local.send_updates(*updates[::order])
    assert local.servers() == {server: "failed"}
    assert set(local.tools(server).values()) == {"stale"}


@pytest.mark.parametrize("order", [1, -1])
def test_an_empty_update_finds_its_server_by_the_safe_id(local, order):
    updates = [index_update("a/b", tools, at, safe_id="a-b") for at, tools in enumerate((TOOLS, []))]
    local.send_updates(*updates[::order])
    assert list(local.servers()) == ["a/b"]
    assert set(local.tools("a/b").values()) == {"removed"}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"operation": "merge"}, "operation"),
        ({"definitions": None}, "needs definitions"),
        ({"observedAt": "yesterday"}, "observedAt"),
        ({"observedAt": "1901-01-01T00:00:00Z"}, "out of range"),
        ({"owner": {"definitionId": "prompt:support"}}, "definitionId"),
    ],
)
def test_a_bad_update_is_refused_by_name(local, change, words):
    with pytest.raises(BadRequest, match=words):
        local.send_updates(index_update("crm", TOOLS, 0) | change)
    assert local.servers() == {}


def test_a_snapshot_must_be_a_json_object():
    check_snapshot(b'{"schemaVersion":1,"prompts":[{"template":"Hello"}],"contexts":[]}')
    with pytest.raises(BadRequest, match="snapshot"):
        check_snapshot(b"[1]")
