"""Link attributes, trace state and dropped counts, as the official SDK sends them."""

import json

import pytest
from google.protobuf.json_format import MessageToDict
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.trace import Link, NonRecordingSpan, SpanContext, TraceFlags, TraceState, set_span_in_context

from crux_local.privacy.settings import PrivacySettings
from crux_local.views.run_detail import shared_run
from tests.support.spans import json_spans

MARKER = "tulipzq"
DROPPED = {"otel.dropped_attributes_count": 1, "otel.dropped_events_count": 2, "otel.dropped_links_count": 3}


def context(number):
    return SpanContext(number, number, True, TraceFlags(TraceFlags.SAMPLED), TraceState([("vendor", MARKER)]))


def sdk_request():
    limits = SpanLimits(max_span_attributes=1, max_events=1, max_links=1, max_event_attributes=1)
    tracer = TracerProvider(span_limits=limits, shutdown_on_exit=False).get_tracer("app")
    link = Link(context(2), {"messaging.system": "kafka", "order.note": MARKER})
    parent = set_span_in_context(NonRecordingSpan(context(1)))
    span = tracer.start_span("consume", parent, attributes={"a": 1, "b": 2}, links=[link] * 4)
    for _ in range(3):
        span.add_event("retry", {"a": 1, "b": 2})
    span.end()
    request = encode_spans([span])
    # The Python exporter leaves out a link's trace state, which those of other languages send.
    [sent_link] = request.resource_spans[0].scope_spans[0].spans[0].links
    sent_link.trace_state, sent_link.dropped_attributes_count = f"vendor={MARKER}", 1
    return request


def as_json(request):
    document = MessageToDict(request)
    [span], [given] = json_spans(document), request.resource_spans[0].scope_spans[0].spans
    for sent, each in ((span, given), (span["links"][0], given.links[0])):
        sent |= {"traceId": each.trace_id.hex(), "spanId": each.span_id.hex()}
    span["parentSpanId"] = given.parent_span_id.hex()
    return json.dumps(document).encode()


@pytest.mark.parametrize("encoding", ["protobuf", "json"])
def test_links_trace_state_and_dropped_counts_are_kept_and_redacted(local, encoding):
    request = sdk_request()
    local.post(request.SerializeToString() if encoding == "protobuf" else as_json(request), encoding)

    opened = local.run().selected
    [event], [link] = opened.events, opened.links
    assert opened.attributes in ({"a": 1} | DROPPED, {"b": 2} | DROPPED)
    assert [each.keep for each in opened.withheld] == ["w3c.tracestate"]
    assert (len(event.attributes), event.attributes["otel.dropped_attributes_count"]) == (2, 1)
    assert link.attributes == {"messaging.system": "kafka", "otel.dropped_attributes_count": 1}
    assert [each.key for each in link.withheld] == ["order.note", "w3c.tracestate"]
    assert not any(MARKER.encode() in file.read_bytes() for file in local.path.parent.glob(f"{local.path.name}*"))


@pytest.mark.parametrize("keep", [(), ("w3c.tracestate", "order.*")])
def test_links_trace_state_and_dropped_counts_survive_export_and_import(new_local, keep):
    local, copy = new_local(), new_local()
    local.pipeline.privacy = copy.pipeline.privacy = PrivacySettings(keep=keep)
    local.post(sdk_request().SerializeToString(), "protobuf")
    [line] = local.export()
    copy.post(line.encode())
    assert copy.everything() == local.everything()

    [span] = json_spans(json.loads(line))
    assert [span[f"dropped{kind}Count"] for kind in ("Attributes", "Events", "Links")] == [1, 2, 3]
    assert [each.get("traceState") for each in (span, *span["links"])] == [f"vendor={MARKER}" if keep else None] * 2


def test_what_was_captured_in_a_link_is_not_shared(new_local):
    local = new_local("payloads")
    local.post(sdk_request().SerializeToString(), "protobuf")
    run = local.run()
    assert run.selected.links[0].attributes["order.note"] == MARKER
    assert MARKER not in repr(local.view(shared_run, run.id))
