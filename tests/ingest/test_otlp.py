"""OTLP's two encodings, by the specification."""

import base64
import json

import pytest

from crux_local.ingest.formats.validation import BadRequest
from crux_local.privacy.settings import PrivacySettings
from crux_local.store import reports
from tests.support.outsized import attribute, field
from tests.support.spans import (
    CLIENT,
    Span,
    export_request,
    json_spans,
    nanoseconds,
    otlp_document,
    otlp_json,
    protobuf,
)

VALUES = {
    "word": "plain", "blank": "", "zero": 0, "big": 2**63 - 1, "small": -(2**63), "ratio": 0.25, "whole": 2.0,
    "yes": True, "no": False, "unset": None, "sizes": [1, 2], "none": [], "unicode": "naïve 日本",
}  # fmt: skip


def post_altered(local, spans, **fields):
    """Sends JSON, with these fields in the first span."""
    document = otlp_document(spans)
    json_spans(document)[0].update(fields)
    return local.post(json.dumps(document).encode())


def test_both_encodings_give_the_same_run(new_local):
    root = Span("root", VALUES, kind=CLIENT, events=[("retry", 3, {"attempt": 2})], links=[Span()])
    spans = [root, root.child("failing", {"blob": b"\x00" * 7, "nested": {"a": [1]}}, status="ERROR", message="no")]
    binary, text = new_local(), new_local()
    binary.pipeline.privacy = text.pipeline.privacy = PrivacySettings(keep=("*",))
    binary.post(protobuf(spans), "protobuf")
    text.post(otlp_json(spans))

    opened = binary.run(span=root.id).selected
    assert repr(opened.attributes) == repr(VALUES)
    assert (opened.kind, opened.scope, opened.resource) == ("client", "app", {"service.name": "shop"})
    assert [(event.name, event.offset_ms, event.attributes) for event in opened.events] == [
        ("retry", 3, {"attempt": 2})
    ]
    assert [(link.trace_id, link.span_id) for link in opened.links] == [(root.links[0].trace, root.links[0].id)]
    assert {each.key: each.shape for each in binary.run().selected.withheld}["blob"] == "bytes(7)"
    assert text.everything() == binary.everything()


def test_equal_values_of_different_types_stay_different(local):
    local.pipeline.privacy = PrivacySettings(keep=("n",))
    root = Span()
    spans = [root.child(attributes={"n": value}, start=n) for n, value in enumerate((1, True, 1.0, "1"))]
    local.send(root, *spans)
    assert [repr(local.run(span=span.id).selected.attributes["n"]) for span in spans] == ["1", "True", "1.0", "'1'"]


def test_upper_case_hex_names_the_same_trace(local):
    parent = Span("parent")
    child = parent.child("child")
    local.send(parent)
    ids = {"traceId": parent.trace.upper(), "spanId": parent.id.upper()}
    post_altered(local, [child], **ids | {"spanId": child.id.upper()}, parentSpanId=parent.id.upper(), links=[ids])

    run = local.run(parent.trace.upper(), child.id)
    assert [(span.span_id, span.parent_id) for span in run.spans] == [(parent.id, None), (child.id, parent.id)]
    assert run.selected.links[0].trace_id == parent.trace


def test_base64_ids_are_rejected_by_name(local):
    span = Span()
    receipt = post_altered(local, [span, Span()], traceId=base64.b64encode(bytes.fromhex(span.trace)).decode())
    assert receipt.spans == 1
    assert "1 rejected: the trace id is base64" in receipt.message()


@pytest.mark.parametrize("spell", [str, int])
def test_nanoseconds_are_exact_as_strings_or_numbers(local, spell):
    start = nanoseconds(0) + 123
    post_altered(local, [Span()], startTimeUnixNano=spell(start), endTimeUnixNano=spell(start + 1))
    [stored] = reports.spans_of_run(local.reader.db, 1)
    assert (stored.start, stored.end) == (start, start + 1)


@pytest.mark.parametrize(
    ("value", "kept"),
    [
        ({"intValue": 7}, 7), ({"intValue": "7"}, 7), ({"doubleValue": "1.5"}, 1.5), ({"doubleValue": 2}, 2.0),
        ({"doubleValue": "NaN"}, "NaN"), ({"doubleValue": "-Infinity"}, "-Infinity"), ({}, None), (None, None),
        ({"stringValue": None, "boolValue": False}, False), ({"futureValue": 1}, None), ({"arrayValue": {}}, []),
        ({"intValue": 10**20}, 10**20),
    ],
)  # fmt: skip
def test_json_spellings_of_a_value(local, value, kept):
    assert not post_altered(local, [Span()], attributes=[{"key": "size", "value": value}]).rejected
    assert repr(local.run().selected.attributes) == repr({"size": kept})


def test_unknown_fields_nulls_and_enum_names_are_accepted(local):
    fields = {"future": {"a": [1]}, "events": None, "parentSpanId": None, "flags": 256, "kind": "SPAN_KIND_SERVER"}
    post_altered(local, [Span()], **fields, status={"code": "STATUS_CODE_ERROR"})
    assert (local.run().status, local.run().selected.kind) == ("error", "server")


def test_an_unknown_protobuf_field_is_ignored(local):
    assert local.post(protobuf([Span()]) + b"\xf8\x07\x01", "protobuf").spans == 1


@pytest.mark.parametrize(("body", "encoding"), [(b"", "protobuf"), (b"{}", "json"), (b"\xef\xbb\xbf []", "json")])
def test_an_empty_request_succeeds(local, body, encoding):
    receipt = local.post(body, encoding)
    assert (receipt.spans, receipt.message()) == (0, "")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"trace_id": bytes(16)}, "trace id"), ({"trace_id": b"short"}, "trace id"), ({"span_id": b""}, "span id"),
        ({"parent_span_id": b"abc"}, "parent span id"), ({"end_time_unix_nano": 2**64 - 1}, "time is out of range"),
    ],
)  # fmt: skip
def test_a_bad_protobuf_span_is_named_and_the_rest_kept(local, fields, words):
    request = export_request([Span("bad"), Span("good")])
    for name, value in fields.items():
        setattr(request.resource_spans[0].scope_spans[0].spans[0], name, value)

    receipt = local.post(request.SerializeToString(), "protobuf")
    assert (receipt.spans, receipt.rejected.total(), local.run().name) == (1, 1, "good")
    assert words in receipt.message()


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"traceId": "0" * 32}, "all zero"), ({"spanId": "xyz"}, "span id must be 16 hex"), ({"name": 5}, "name"),
        ({"spanId": "ab cd ef 01 23 4"}, "span id must be 16 hex"), ({"startTimeUnixNano": "soon"}, "startTime"),
        ({"startTimeUnixNano": -1}, "out of range"), ({"attributes": {"a": 1}}, "attributes"),
        ({"status": {"code": "failed"}}, "status.code"),
    ],
)  # fmt: skip
def test_a_bad_json_span_is_named_and_the_rest_kept(local, fields, words):
    receipt = post_altered(local, [Span("bad"), Span("good")], **fields)
    assert (receipt.spans, receipt.rejected.total(), local.run().name) == (1, 1, "good")
    assert words in receipt.message()


@pytest.mark.parametrize(
    ("body", "encoding", "words"),
    [
        (b'{"resourceSpans": []}', "protobuf", "looks like JSON"),
        (protobuf([Span()])[:-3], "protobuf", "not an OTLP protobuf"),
        (protobuf([Span()]), "json", "not an OTLP JSON"),
        (b'{"resourceSpans": 5}', "json", "resourceSpans"),
        (b'{"resource_spans": [{}]}', "json", "lowerCamelCase"),
        (b'{"resourceSpans": [{"scope_spans": [{}]}]}', "json", "lowerCamelCase"),
        (b'{"resourceSpans": [{"instrumentationLibrarySpans": [{}]}]}', "json", "scopeSpans"),
        (b"[1, 2", "json", "array of Crux spans"),
    ],
)
def test_an_unusable_body_is_refused_by_name(local, body, encoding, words):
    with pytest.raises(BadRequest, match=words):
        local.post(body, encoding)
    assert local.totals() == (0, 0)


def test_an_end_before_the_start_gives_no_negative_duration(local):
    local.send(Span(took=-5))
    assert local.run().duration_ms == 0


def test_the_fields_of_a_request_may_come_in_any_order(local):
    [whole] = export_request([Span("late", scope="last", resource={"service.name": "app"})]).resource_spans
    [scope_spans] = whole.scope_spans
    spans_first = field(2, scope_spans.spans[0].SerializeToString()) + field(1, scope_spans.scope.SerializeToString())
    unknown = b"\x78\x96\x01" + b"\x79" + bytes(8) + b"\x7d" + bytes(4) + field(1000, b"later")
    resource_twice = field(1, whole.resource.SerializeToString()) + field(1, field(1, attribute(b"n", b"\x18\x01")))
    local.post(unknown + field(1, field(2, spans_first + unknown) + unknown + resource_twice), "protobuf")

    opened = local.run().selected
    assert (opened.span.name, opened.scope, opened.resource) == ("late", "last", {"service.name": "app", "n": 1})


def test_a_request_that_is_cut_short_stores_nothing(local):
    body = protobuf([Span(resource={"service.name": f"app {n}"}) for n in range(3)])
    with pytest.raises(BadRequest, match="not an OTLP protobuf"):
        local.post(body[:-3], "protobuf")
    assert local.totals() == (0, 0)


def test_json_numbers_may_have_an_exponent_and_arrays_a_null(local):
    document = otlp_document([Span()])
    values = {"arrayValue": {"values": [{"intValue": 1e21}, None]}}
    times = {"startTimeUnixNano": 1.784e18, "endTimeUnixNano": "1.784000001e18"}
    json_spans(document)[0] |= times | {"attributes": [{"key": "sizes", "value": values}]}
    local.post(json.dumps(document).encode())
    assert (local.run().duration_ms, local.run().selected.attributes) == (1000, {"sizes": [1e21, None]})
