"""Crux's URL exporter: a JSON array of spans, with times in milliseconds."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw, Struct

from crux_local.ingest.formats import validation
from crux_local.ingest.formats.validation import (
    BadSpan,
    Receipt,
    check_array_lengths,
    checked_time,
    decode_json,
    json_error,
    new_span,
)
from crux_local.limits import REQUEST_SPANS, TooDeep, check_nesting
from crux_local.runs.spans import Event, Origin, Report, SpanDetail, SpanStatus

# A root's id is not hex here, so ids are only required to be plain.
PlainId = Annotated[str, Meta(pattern=r"^[\w.:-]{1,128}\Z")]
_STATUSES: dict[str, SpanStatus] = {"UNSET": "unset", "OK": "ok", "ERROR": "error"}


class _Status(Struct):
    code: Literal["UNSET", "OK", "ERROR"] = "UNSET"
    message: str | None = None


class _Event(Struct):
    name: str
    time: float = 0
    attributes: dict[str, Any] | None = None


class _Span(Struct, rename="camel"):
    trace_id: PlainId
    span_id: PlainId
    name: str
    start_time: float
    end_time: float = 0
    parent_span_id: Annotated[str, Meta(pattern=r"^[\w.:-]{0,128}\Z")] | None = None
    status: _Status | None = None
    attributes: dict[str, Any] | None = None
    events: list[_Event] | None = None


_decode_span = msgspec.json.Decoder(_Span).decode


def _nanoseconds(milliseconds: float) -> int:
    # Through whole microseconds, as a float cannot hold today's nanoseconds.
    return checked_time(checked_time(milliseconds * 1000 + 0.5) * 1000)


def _report(encoded: Raw, origin: Origin) -> Report:
    validation.check_json(encoded)
    given = _decode_span(encoded)
    attributes, status = given.attributes or {}, given.status or _Status()
    events = [Event(event.name, _nanoseconds(event.time), event.attributes or {}) for event in given.events or ()]
    for each in (attributes, *(event.attributes for event in events)):
        check_nesting(each)
    span = new_span(
        trace_id=given.trace_id.lower(),
        span_id=given.span_id,
        parent_id=given.parent_span_id or None,
        name=given.name,
        start=_nanoseconds(given.start_time),
        end=_nanoseconds(given.end_time),
        status=_STATUSES[status.code],
        wire="array",
    )
    detail = SpanDetail(origin, attributes, message=status.message or "", events=events or None)
    return Report(span, detail, has_text_ids=True, weight=validation.weigh(detail, len(encoded)))


def decode(body: bytes, receipt: Receipt) -> Iterator[Report]:
    what = "a JSON array of Crux spans"
    check_array_lengths(body, what, [(None, "spans", REQUEST_SPANS)])
    origin = Origin()
    for encoded in decode_json(body, list[Raw], what):
        try:
            yield _report(encoded, origin)
        except (BadSpan, TooDeep, ValueError, RecursionError) as error:
            receipt.reject(json_error(error))
