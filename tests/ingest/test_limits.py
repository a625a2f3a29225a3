"""Each stated limit holds at its exact number, in each format, and input past a limit costs no more than it must."""

import json
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from crux_local import limits
from crux_local.ingest import pipeline
from crux_local.ingest.formats import crux_array, crux_records, otlp_json, otlp_protobuf
from crux_local.ingest.formats.validation import BadRequest, Receipt
from crux_local.limits import MIB
from crux_local.runs import vocabulary
from crux_local.surrogates import replace_lone_surrogates
from crux_local.views import otlp_export
from tests.support import outsized
from tests.support.crux_runs import CruxRun, index_update
from tests.support.damage import ROUNDS, damaged_bytes
from tests.support.outsized import attribute, field, items, json_request, json_span, numbered, request, span
from tests.support.spans import Span, protobuf
from tests.support.spans import otlp_json as as_otlp_json
from tests.support.traffic import TOOLS, spans_of_other_instrumentations


def decoded(decoder, body):
    receipt = Receipt()
    return list(decoder.decode(body, receipt)), receipt.message()


def json_pairs(number):
    return numbered(lambda key: b'{"key":"%s"}' % key, number, b",")


def protobuf_pairs(field_number, number):
    return numbered(lambda key: field(field_number, field(1, key)), number)


# For each format and limit: a function that makes the fields of a span with that many of what is limited.
COUNTED = [
    (otlp_protobuf, "attributes", lambda n: protobuf_pairs(9, n)),
    (otlp_protobuf, "attributes", lambda n: field(9, b"") + field(11, protobuf_pairs(3, n - 1))),
    (otlp_protobuf, "events", lambda n: field(11, b"") * n),
    (otlp_protobuf, "links", lambda n: field(13, b"") * n),
    (otlp_protobuf, "values", lambda n: field(11, field(3, attribute(b"a", field(5, field(1, b"") * (n - 1)))))),
    (otlp_json, "attributes", lambda n: b'"attributes":[%s]' % json_pairs(n)),
    (otlp_json, "events", lambda n: b'"events":[%s]' % items(b"{}", n)),
    (otlp_json, "links", lambda n: b'"links":[%s]' % items(b"{}", n)),
    (crux_array, "attributes", lambda n: b'"attributes":{%s}' % numbered(lambda key: b'"%s":1' % key, n, b",")),
    (crux_array, "events", lambda n: b'"events":[%s]' % items(b'{"name":""}', n)),
    (crux_array, "values", lambda n: b'"attributes":{"a":[%s]}' % items(b"0", n - 7)),
]
BESIDE_A_SMALL_SPAN = {
    otlp_protobuf: lambda fields: request(span(fields) + span()),
    otlp_json: lambda fields: json_request(json_span(fields) + b"," + json_span()),
    crux_array: lambda fields: b"[%s,%s]" % (outsized.array_span(fields), outsized.array_span()),
}


@pytest.mark.parametrize(("decoder", "what", "make"), COUNTED)
def test_one_too_many_costs_only_its_span(decoder, what, make):
    limit = getattr(limits, f"SPAN_{what.upper()}")
    reports, message = decoded(decoder, BESIDE_A_SMALL_SPAN[decoder](make(limit)))
    assert (len(reports), message) == (2, "")
    reports, message = decoded(decoder, BESIDE_A_SMALL_SPAN[decoder](make(limit + 1)))
    assert len(reports) == 1
    assert message.replace("JSON ", "") == f"1 rejected: it has more than the limit of {limit:,} {what}"


@pytest.mark.parametrize("encode", [protobuf, as_otlp_json])
def test_a_span_that_is_too_large_is_kept_without_its_long_attributes(local, encode):
    attributes = {"gen_ai.request.model": "model-a", "ai.prompt.messages": "A" * (17 * MIB)}
    receipt = local.post(
        encode([Span("chat", attributes, status="ERROR")]), "protobuf" if encode is protobuf else "json"
    )

    opened = local.run().selected
    assert (receipt.message(), opened.span.status, opened.span.model.model) == ("", "error", "model-a")
    [left_out] = opened.withheld
    assert (left_out.key, left_out.shape[:11]) == ("ai.prompt.messages", "bytes(17825")


def test_a_batch_of_embeddings_is_kept_without_its_vectors():
    vector = field(5, field(1, b"\x21" + bytes(8)) * 1536)
    vectors = numbered(lambda n: field(9, attribute(b"embedding.embeddings.%s.embedding.vector" % n, vector)), 200)
    [report], message = decoded(otlp_protobuf, request(span(outsized.text_attribute(b"model", b"a") + vectors)))
    assert (report.detail.attributes, len(report.detail.withheld), message) == ({"model": "a"}, 200, "")


def test_an_exported_span_is_never_kept_without_its_meaning():
    body = request(span(outsized.text_attribute(b"crux.local.export", b" " * (17 * MIB))))
    assert decoded(otlp_protobuf, body) == ([], "1 rejected: it is larger than the limit of 16 MiB")


def test_a_long_conversation_is_kept_whole():
    """OpenInference and Traceloop give each part of each message an attribute of its own."""
    parts = {"role": "user", "content": "Some words. " * 100, "tool_call_id": "call-1", "name": "search"}
    attributes = {f"llm.input_messages.{n}.message.{key}": text for n in range(3000) for key, text in parts.items()}
    [report], _ = decoded(otlp_protobuf, protobuf([Span("chat", attributes)]))
    assert report.detail.attributes == attributes


@pytest.mark.parametrize(
    ("decoder", "shapes", "name", "words"),
    [
        (decoder, shapes, name, words)
        for decoder, shapes in ((otlp_protobuf, outsized.PROTOBUF), (otlp_json, outsized.JSON))
        for name, words in (("resource attributes", "its resource"), ("scope name", "its scope"))
    ],
)
def test_a_resource_or_scope_that_is_too_large_costs_its_spans(decoder, shapes, name, words):
    _, message = decoded(decoder, shapes[name](3 * MIB))
    assert message == f"1 rejected: {words} is unusable: it is larger than the limit of 2 MiB"


@pytest.mark.parametrize(
    ("decoder", "shapes", "name", "words"),
    [
        (otlp_protobuf, outsized.PROTOBUF, "resources", "100,000 resources"),
        (otlp_protobuf, outsized.PROTOBUF, "scopes", "100,000 scopes"),
        (otlp_protobuf, outsized.PROTOBUF, "empty spans", "1,000,000 spans"),
        (otlp_protobuf, outsized.PROTOBUF, "one resource, many scopes", "once for each of their scopes"),
        (otlp_json, outsized.JSON, "resources", "100,000 resources"),
        (otlp_json, outsized.JSON, "scopes", "100,000 scopes"),
        (otlp_json, outsized.JSON, "empty spans", "1,000,000 spans"),
        (crux_array, outsized.ARRAY, "empty spans", "1,000,000 spans"),
    ],
)
def test_a_request_with_too_many_parts_is_refused_before_its_first_span(decoder, shapes, name, words):
    with pytest.raises(BadRequest, match=words):
        next(decoder.decode(shapes[name](3 * MIB), Receipt()))


def test_the_limit_on_spans_of_one_run_costs_only_those_past_it(local, monkeypatch):
    monkeypatch.setattr(pipeline, "REQUEST_RUN_SPANS", 3)
    root = Span("long")
    receipt = local.post(protobuf([root, *(root.child() for _ in range(4)), Span("other")]), "protobuf")
    assert (
        receipt.message()
        == "2 rejected: the request has more than the limit of 3 spans of one run, or half as many steps"
    )
    assert local.totals() == (2, 4)


def test_warnings_count_towards_the_limit_on_one_run(local, monkeypatch):
    monkeypatch.setattr(pipeline, "REQUEST_RUN_SPANS", 20)
    run = CruxRun()
    warning = {"phase": "discover", "cause": "invalid_schema", "summary": "a tool is invalid", "fix": "Correct it."}
    run.discover("crm", TOOLS).attributes[vocabulary.WARNINGS] = json.dumps([warning] * 100)
    assert "more than the limit of 20 spans" in local.post(protobuf(run.otel()), "protobuf").message()


def test_an_export_keeps_within_the_limits(new_local, monkeypatch):
    monkeypatch.setattr(otlp_export, "_LINE_SPANS", 4)
    monkeypatch.setattr(otlp_export, "_LISTING_BYTES_A_SPAN", 100)
    local, copy = new_local(), new_local()
    root = Span("long")
    local.send(root, *(root.child() for _ in range(20)), *spans_of_other_instrumentations())
    local.send_updates(index_update("crm", TOOLS, 0), index_update("crm", TOOLS[:1], 10))
    monkeypatch.setattr(pipeline, "REQUEST_RUN_SPANS", 10)
    lines = local.export()
    assert [copy.post(line.encode()).message() for line in lines] == [""] * len(lines)
    assert "crux.catalog" in "".join(lines)
    assert copy.everything() == local.everything()


def test_the_limits_on_records():
    with pytest.raises(BadRequest, match="100,000 records"):
        crux_records.decode_batch(outsized.RECORDS["empty records"](MIB))
    batch = crux_records.decode_batch(outsized.RECORDS["array items"](MIB))
    dispositions = []
    assert list(crux_records.decode_records(batch, dispositions)) == []
    [rejected] = dispositions
    assert rejected.record_id == json.loads(bytes(batch.records[0]))["recordId"]
    assert rejected.message == "it has more than the limit of 120,000 JSON values"


def test_the_limits_on_json_that_is_read_whole(local):
    with pytest.raises(BadRequest, match="500,000 JSON values"):
        local.pipeline.index_update(outsized.UPDATE["array items"](2 * MIB)).result()
    assert "200,000 JSON values" in local.post(outsized.PROTOBUF["JSON in an export"](MIB), "protobuf").message()
    local.post(outsized.PROTOBUF["JSON in a listing"](MIB), "protobuf")
    assert [each.key for each in local.run().selected.withheld] == ["crux.mcp.listing"]


def test_a_report_weighs_at_least_what_was_sent():
    spans = [Span("first", {"note": "a" * 5000}, resource={"host.name": "b" * 3000})] * 2
    for decoder, encode in ((otlp_protobuf, protobuf), (otlp_json, as_otlp_json)):
        (first, second), _ = decoded(decoder, encode(spans))
        assert 5000 < second.weight < 5500 and 3000 < first.weight - second.weight < 3200


def test_a_request_is_split_in_place_as_the_official_parser_splits_it(monkeypatch):
    def spans_of(body, small_request_bytes):
        monkeypatch.setattr(otlp_protobuf, "_SMALL_REQUEST_BYTES", small_request_bytes)
        try:
            reports, message = decoded(otlp_protobuf, body)
        except BadRequest:
            return None
        return [(each.span.span_id, each.detail.origin.scope, each.detail.origin.resource) for each in reports], message

    random, whole = Random(1), protobuf(spans_of_other_instrumentations())
    assert len(spans_of(whole, 0)[0]) == len(spans_of_other_instrumentations())
    for body in [whole, *(damaged_bytes(whole, random) for _ in range(10 * ROUNDS))]:
        # Only the official parser takes protobuf's groups, which OTLP does not have.
        assert spans_of(body, 0) in (None, spans_of(body, MIB))


def count_values(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + sum(map(count_values, inner))


_TEXT = st.text('a,"[]{}\\ ', max_size=6)
_JSON = st.recursive(_TEXT | st.none(), lambda inner: st.lists(inner) | st.dictionaries(_TEXT, inner), max_leaves=12)


@given(st.lists(_JSON, min_size=1, max_size=4), st.sampled_from([None, 1]), st.integers(1, 9))
def test_json_values_are_counted_exactly(value, indent, scanned_bytes):
    text, number = json.dumps(value, indent=indent), count_values(value)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "_SCANNED_BYTES", scanned_bytes)
        assert limits.has_too_many_values(text, number - 1)
        assert not limits.has_too_many_values(text, number)


def test_only_half_an_emoji_is_mended():
    whole = rb'"\ud83d\ude00 \\ud83d"'
    assert replace_lone_surrogates(whole) is whole
    assert replace_lone_surrogates(rb'"\ud83d, \ud83d\ude00 and \ude00."') == rb'"?, \ud83d\ude00 and ?."'
