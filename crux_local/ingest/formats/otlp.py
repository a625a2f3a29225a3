"""The part of decoding OTLP that is the same for protobuf and JSON.

A request is first split into resources, scopes and spans that are still encoded. Each is then decoded by itself, so
that a bad one costs only its own spans, and a large request is never all in memory as objects.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from msgspec import Struct

from crux_local import limits
from crux_local.ingest.formats.validation import BadRequest, Receipt, SpanTooLarge, check_size
from crux_local.limits import MIB
from crux_local.privacy.withheld import WithheldValue
from crux_local.runs.spans import Origin, Report, SpanStatus

# A message that is not yet decoded: `bytes` or a `memoryview` of protobuf, or a `msgspec.Raw` of JSON.
Encoded = Any

STATUSES: dict[int, SpanStatus] = {1: "ok", 2: "error"}
# These fields of OTLP are kept as attributes, and so are redacted, searched and shown like any other. The keys are
# those that OpenTelemetry gives them in formats that have no such fields.
TRACE_STATE = "w3c.tracestate"
DROPPED_ATTRIBUTES = "otel.dropped_attributes_count"
DROPPED_EVENTS = "otel.dropped_events_count"
DROPPED_LINKS = "otel.dropped_links_count"

# A span that is too large is kept without its attributes that are longer than this.
LONG_ATTRIBUTE_BYTES = 4096
LONGEST_KEY = 256
_EXPORT_PREFIX = "crux.local."


class EncodedScopeSpans(Struct):
    scope: Encoded
    spans: Sequence[Encoded]


class EncodedResourceSpans(Struct):
    resource: Encoded
    scopes: list[EncodedScopeSpans]


class OtlpDecoder(Struct, frozen=True, kw_only=True):
    """The functions that decode each part of a request in one encoding."""

    resource: Callable[[Encoded], dict[str, Any]]
    scope_name: Callable[[Encoded], str]
    span: Callable[[Encoded, Origin], Report]
    # What those three raise for a part that is unusable.
    errors: tuple[type[Exception], ...]
    describe_error: Callable[[Exception], str]

    def reports(self, request: list[EncodedResourceSpans], receipt: Receipt) -> Iterator[Report]:
        # Each scope gets its own copy of its resource.
        if sum(len(each.resource) * len(each.scopes) for each in request) > limits.REQUEST_BYTES:
            limit = limits.REQUEST_BYTES // MIB
            raise BadRequest(f"the resources, counted once for each of their scopes, pass the limit of {limit} MiB")
        for resource_spans in request:
            for origin, spans in self._origins(resource_spans, receipt):
                # The first span to be kept also carries the weight of this copy of the resource.
                origin_weight = len(resource_spans.resource)
                for encoded in spans:
                    try:
                        report = self.span(encoded, origin)
                    except self.errors as error:
                        receipt.reject(self.describe_error(error))
                        continue
                    report.weight += origin_weight
                    origin_weight = 0
                    yield report
                    # A report can be very large, and must be freed before the next is built.
                    del report

    def _origins(
        self, resource_spans: EncodedResourceSpans, receipt: Receipt
    ) -> Iterator[tuple[Origin, Sequence[Encoded]]]:
        """Yields each usable scope of a resource, with its spans."""
        scopes = [each for each in resource_spans.scopes if each.spans]
        if not scopes:
            return
        try:
            check_size(len(resource_spans.resource), limits.RESOURCE_BYTES)
            resource = self.resource(resource_spans.resource)
        except self.errors as error:
            span_count = sum(len(each.spans) for each in scopes)
            receipt.reject(f"its resource is unusable: {self.describe_error(error)}", span_count)
            return
        for scope_spans in scopes:
            try:
                check_size(len(scope_spans.scope), limits.RESOURCE_BYTES)
                scope_name = self.scope_name(scope_spans.scope)
            except self.errors as error:
                receipt.reject(f"its scope is unusable: {self.describe_error(error)}", len(scope_spans.spans))
                continue
            # The resource is copied because each origin is redacted in place.
            yield Origin(scope_name, dict(resource)), scope_spans.spans


def withhold_long_attributes(sizes: dict[str, int], error: SpanTooLarge) -> dict[str, WithheldValue]:
    """What is stored of the long attributes that were taken out of a span, given their sizes by key.

    Raises `error` again if the span cannot be kept without them.
    """
    # Without what `crux export` wrote into it, an exported span would be read as a different span.
    if not sizes or any(key.startswith(_EXPORT_PREFIX) for key in sizes):
        raise error
    return {key: WithheldValue("too_large", f"bytes({size})") for key, size in sizes.items()}


# The structs of OTLP JSON name their fields as protobuf's messages do, so these three functions take either.


def add_event_fields(attributes: dict[str, Any], event: Any) -> dict[str, Any]:
    if event.dropped_attributes_count:
        attributes[DROPPED_ATTRIBUTES] = event.dropped_attributes_count
    return attributes


def add_link_fields(attributes: dict[str, Any], link: Any) -> dict[str, Any]:
    if link.trace_state:
        attributes[TRACE_STATE] = link.trace_state
    return add_event_fields(attributes, link)


def add_span_fields(attributes: dict[str, Any], span: Any) -> dict[str, Any]:
    if span.trace_state:
        attributes[TRACE_STATE] = span.trace_state
    if span.dropped_attributes_count:
        attributes[DROPPED_ATTRIBUTES] = span.dropped_attributes_count
    if span.dropped_events_count:
        attributes[DROPPED_EVENTS] = span.dropped_events_count
    if span.dropped_links_count:
        attributes[DROPPED_LINKS] = span.dropped_links_count
    return attributes
