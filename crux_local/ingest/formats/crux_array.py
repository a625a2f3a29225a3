"""What Crux's URL exporter sends: a JSON array of spans, with times in milliseconds."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw, Struct

from crux_local.ingest.formats.validation import (
    JSON_SPAN_ERRORS,
    ArrayLimit,
    Receipt,
    check_array_lengths,
    check_json_size,
    checked_start_and_end,
    checked_time,
    checked_weight,
    decode_json,
    describe_json_error,
)
from crux_local.limits import REQUEST_SPANS, check_nesting
from crux_local.runs.spans import Event, Origin, Report, Span, SpanDetail, SpanStatus

# Crux does not give a root a hex id, so ids are only required to be plain.
PlainId = Annotated[str, Meta(pattern=r"^[\w.:-]{1,128}\Z")]
_PlainIdOrEmpty = Annotated[str, Meta(pattern=r"^[\w.:-]{0,128}\Z")]
_STATUSES: dict[str, SpanStatus] = {"UNSET": "unset", "OK": "ok", "ERROR": "error"}


class _CruxArrayStatus(Struct):
    code: Literal["UNSET", "OK", "ERROR"] = "UNSET"
    message: str | None = None


class _CruxArrayEvent(Struct):
    name: str
    time: float = 0
    attributes: dict[str, Any] | None = None


class _CruxArraySpan(Struct, rename="camel"):
    trace_id: PlainId
    span_id: PlainId
    name: str
    start_time: float
    end_time: float = 0
    parent_span_id: _PlainIdOrEmpty | None = None
    status: _CruxArrayStatus | None = None
    attributes: dict[str, Any] | None = None
    events: list[_CruxArrayEvent] | None = None


_parse_span = msgspec.json.Decoder(_CruxArraySpan).decode


def decode(body: bytes, receipt: Receipt) -> Iterator[Report]:
    what = "a JSON array of Crux spans"
    check_array_lengths(body, what, [ArrayLimit(None, "spans", REQUEST_SPANS)])
    origin = Origin()
    for encoded in decode_json(body, list[Raw], what):
        try:
            yield _decode_span(encoded, origin)
        except JSON_SPAN_ERRORS as error:
            receipt.reject(describe_json_error(error))


def _decode_span(encoded: Raw, origin: Origin) -> Report:
    check_json_size(encoded)
    sent = _parse_span(encoded)
    status = sent.status or _CruxArrayStatus()
    events = [Event(event.name, _nanoseconds(event.time), event.attributes or {}) for event in sent.events or ()]
    detail = SpanDetail(origin, sent.attributes or {}, message=status.message or "", events=events or None)
    check_nesting(detail.attributes)
    for event in events:
        check_nesting(event.attributes)
    start, end = checked_start_and_end(_nanoseconds(sent.start_time), _nanoseconds(sent.end_time))
    span = Span(
        trace_id=sent.trace_id.lower(),
        span_id=sent.span_id,
        parent_id=sent.parent_span_id or None,
        name=sent.name,
        start=start,
        end=end,
        status=_STATUSES[status.code],
        format="array",
    )
    return Report(span, detail, has_text_ids=True, weight=checked_weight(detail, len(encoded)))


def _nanoseconds(milliseconds: float) -> int:
    # A float cannot hold today's time in nanoseconds, so it is first rounded to whole microseconds.
    microseconds = checked_time(milliseconds * 1000 + 0.5)
    return checked_time(microseconds * 1000)
