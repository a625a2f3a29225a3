"""Crux's records of a model call, with every kind of record that goes with one; and records from a later Crux."""

import json

import pytest

from tests.support.crux_runs import CruxRun
from tests.support.spans import iso


def model_call_records():
    run = CruxRun("support reply")
    chat = run.chat(input_tokens=120)
    chat.artifacts += [
        ("input", {}, {"question": "CANARY_question"}),
        ("messages", {}, [{"role": "user", "content": "CANARY_message"}]),
        ("output", {}, "CANARY_output"),
    ]
    records = run.records()
    shared = {key: records[0][key] for key in ("schemaVersion", "runId", "segmentId", "traceId")}
    span = {"kind": "span", "id": chat.id}
    extras = [{"type": "span:event", "spanId": chat.id, "eventId": "event_1", "name": "token", "timestamp": iso(25)}]
    for n, artifact in enumerate(record for record in records if record["type"] == "artifact"):
        artifact |= {"artifactId": f"artifact_{n}", "createdAt": iso(21 + n)}
        ends = {"from": span, "to": {"kind": "artifact", "id": artifact["artifactId"]}}
        extras.append({"type": "edge", "edgeId": f"edge_{n}", "edgeType": "produced", "createdAt": iso(26 + n), **ends})
    records[-2:-2] = [shared | extra | {"recordId": f"rec_extra_{n}"} for n, extra in enumerate(extras)]
    return [record | {"segmentSeq": n + 1} for n, record in enumerate(records)]


def test_a_model_call_is_read_in_any_order_and_its_previews_are_not_stored(new_local):
    records = model_call_records()
    local, backwards = new_local(), new_local()
    assert {receipt.outcome for receipt in local.send_records(records)} == {"accepted"}
    for record in reversed(records):
        backwards.send_records([record])

    run = local.run()
    assert (run.name, run.status) == ("support reply", "ok")
    assert [span.depth for span in run.spans] == [0, 1]
    assert (run.tokens.model_calls, run.tokens.input) == (1, 120)
    assert b"artifact_2" in local.stored_bytes()
    assert b"CANARY" not in local.stored_bytes()
    assert backwards.everything() == local.everything()


@pytest.mark.parametrize(("kind", "version"), [("run:start", 4), ("run:teleport", 5)])
def test_a_lone_record_with_an_unknown_field_or_type_is_kept(local, kind, version):
    start = CruxRun().records()[0]
    if kind != "run:start":
        start = {key: start[key] for key in ("recordId", "runId", "segmentId", "segmentSeq", "traceId")}
    record = start | {"type": kind, "schemaVersion": version, "destination": {"is_far": True}}

    assert [receipt.outcome for receipt in local.send_records([record])] == ["accepted"]
    assert "crux.destination" in json.dumps(local.everything())
