"""Damaged and outsized input is refused by name, or costs only its own span. Whatever is kept can be shown."""

import json
from contextlib import suppress
from random import Random

import pytest

from crux_local.ingest.formats import crux_records
from crux_local.ingest.formats.validation import BadRequest
from crux_local.limits import LISTING_TOOLS, NESTING, REJECTED_SPANS
from crux_local.runs import vocabulary
from tests.support.crux_runs import CruxRun, index_update, record_batch, tool
from tests.support.damage import ROUNDS, damaged_bytes, damaged_json
from tests.support.spans import Span, crux_array, json_spans, otlp_document, protobuf
from tests.support.traffic import TOOLS, crux_run, spans_of_other_instrumentations


def post_records(local, body):
    local.pipeline.records(crux_records.decode_batch(body), len(body)).result()


def post_json(local, body):
    local.post(body)


def post_update(local, body):
    local.pipeline.index_update(body).result()


JSON_FORMATS = {
    "crux otlp": (lambda: otlp_document(crux_run().otel()), post_json),
    "other otlp": (lambda: otlp_document(spans_of_other_instrumentations()), post_json),
    "crux array": (lambda: json.loads(crux_array(crux_run().array())), post_json),
    "records": (lambda: json.loads(record_batch(crux_run().records())), post_records),
    "update": (lambda: index_update("crm", TOOLS, 0), post_update),
}


@pytest.mark.parametrize("format_name", JSON_FORMATS)
def test_damaged_json(local, format_name):
    (make, post), random = JSON_FORMATS[format_name], Random(1)
    for _ in range(ROUNDS):
        document = make()
        for body in (damaged_json(document, random), damaged_bytes(json.dumps(document).encode(), random)):
            with suppress(BadRequest):
                post(local, body)
    shown = local.everything()
    assert shown["servers"]


def test_damaged_protobuf(local):
    random = Random(1)
    for _ in range(ROUNDS):
        body = protobuf(crux_run().otel() + spans_of_other_instrumentations())
        with suppress(BadRequest):
            local.post(damaged_bytes(body, random), "protobuf")
    assert local.everything()["runs"]


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def nested_value(depth):
    return b'{"arrayValue":{"values":[' * depth + b"]}}" * depth


def with_value(value, holder):
    document = otlp_document([Span("deep"), Span("flat")])
    holder(document)["attributes"] = [{"key": "deep", "value": "HERE"}]
    return json.dumps(document).encode().replace(b'"HERE"', value)


@pytest.mark.parametrize(("depth", "kept"), [(NESTING, 2), (NESTING + 1, 1)])
def test_nesting_in_a_json_span(local, depth, kept):
    receipt = local.post(with_value(nested_value(depth), lambda document: json_spans(document)[0]))
    assert (receipt.spans, "128 levels" in receipt.message()) == (kept, kept == 1)


def test_nesting_in_a_resource(local):
    def nested_resource(depth):
        return with_value(nested_value(depth), lambda document: document["resourceSpans"][0]["resource"])

    message = local.post(nested_resource(NESTING + 1)).message()
    assert message == "2 rejected: its resource is unusable: nested deeper than the limit of 128 levels"
    with pytest.raises(BadRequest, match="128 levels"):
        local.post(nested_resource(100_000))


def test_nesting_in_cruxs_formats(local):
    run = CruxRun()
    run.chat().attributes["deep"] = nested(200)
    assert "128 levels" in local.post(crux_array(run.array())).message()
    assert "128 levels" in local.send_records(run.records())[1].message
    with pytest.raises(BadRequest, match="128 levels"):
        local.send_updates(index_update("crm", [{"name": "a", "inputSchema": nested(200)}], 0))
    assert local.totals() == (1, 1)


def test_nesting_inside_an_attributes_text_costs_nothing(local):
    deep = "[" * 100_000 + "]" * 100_000
    local.send(Span(attributes={"crux.primitive.name": "mcp.discover", vocabulary.LISTING: deep, "input.value": deep}))
    assert [each.shape for each in local.run().selected.withheld] == ["string(200000)"]


def test_the_limit_on_tools_in_a_listing(local):
    update = index_update("crm", [tool("a")], 0)
    with pytest.raises(BadRequest, match="limit of 10,000 tools"):
        local.send_updates(update | {"definitions": update["definitions"] * (LISTING_TOOLS + 1)})


def test_a_request_of_countless_unusable_spans_is_refused(local):
    with pytest.raises(BadRequest, match="limit of 100,000 spans"):
        local.post(json.dumps([0] * (REJECTED_SPANS + 1)).encode())


def test_a_long_name_is_cut_and_long_ids_stay_distinct(local):
    local.send(*(Span("n " * 100_000, {"crux.run.id": "r" * 1000 + end}) for end in "ab"))
    assert [len(run.name) for run in local.runs()] == [256, 256]


def test_a_refused_request_stores_none_of_its_spans_and_harms_no_other(local):
    document = otlp_document([Span() for _ in range(2500)])
    document["resourceSpans"].append({"scope_spans": [{}]})
    bodies = [crux_array([Span("before")]), json.dumps(document).encode(), crux_array([Span("after")])]
    futures = [local.pipeline.traces(body, "json") for body in bodies]
    assert [type(future.exception()) for future in futures] == [type(None), BadRequest, type(None)]
    assert {run.name for run in local.runs()} == {"before", "after"}
