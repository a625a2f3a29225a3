"""Crux's devtools records. Each becomes a partial report of one span, in the attributes that OTLP would have."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw, Struct

from crux_local.ingest.formats.crux_array import PlainId
from crux_local.ingest.formats.validation import (
    JSON_SPAN_ERRORS,
    ArrayLimit,
    BadSpan,
    check_array_lengths,
    check_count,
    check_json_size,
    checked_time,
    checked_weight,
    decode_json,
    describe_json_error,
)
from crux_local.limits import NESTING, REQUEST_RECORDS, check_nesting
from crux_local.runs.spans import Event, Origin, Report, Span, SpanDetail, SpanStatus

_OLDEST_VERSION = 2
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_LONGEST_ECHOED_ID = 256
_RUN_TYPES = ("run:start", "run:resume", "run:end", "run:suspend")
_SPAN_TYPES = ("span", "span:start", "span:end")
_REQUIRED_FIELDS = {
    "run:start": ("startedAt",),
    "run:resume": ("resumedAt",),
    "run:end": ("endedAt", "status"),
    "run:suspend": ("suspendedAt",),
    "span": ("spanId", "startedAt"),
    "span:start": ("spanId", "startedAt"),
    "span:end": ("spanId", "endedAt", "status"),
    "span:event": ("spanId", "timestamp"),
    "edge": ("to", "from"),
}
_STATUSES: dict[str | None, SpanStatus] = {
    "ok": "ok",
    "skipped": "ok",
    "error": "error",
    "cancelled": "error",
    "blocked": "blocked",
    "suspended": "suspended",
    "running": "running",
}
# The attribute keys that Crux's OpenTelemetry exporter gives to these. It puts `crux.` before any other plain key.
_RENAMED_KEYS = {
    "actualModelId": "gen_ai.response.model",
    "costUsd": "crux.cost",
    "edgeType": "crux.edge.type",
    "family": "crux.primitive.family",
    "inputTokens": "gen_ai.usage.input_tokens",
    "model": "gen_ai.request.model",
    "modelOutputSize": "crux.tool.model_output.size",
    "modelOutputType": "crux.tool.model_output.type",
    "outputSize": "crux.tool.output.size",
    "outputTokens": "gen_ai.usage.output_tokens",
    "primitive": "crux.primitive.name",
    "promptId": "crux.prompt.id",
    "provider": "gen_ai.provider.name",
    "rootPrimitive": "crux.run.root_primitive",
    "tokenSavingsEstimate": "crux.tool.token_savings_estimate",
    "toolCallId": "crux.tool.call_id",
    "toolName": "crux.tool.name",
}
_Time = Annotated[datetime, Meta(tz=True)] | None


class CruxSourceHealth(Struct, rename="camel"):
    """How many records the sender has given up on."""

    permanently_rejected: int = 0
    overflow_dropped: int = 0
    deadline_dropped: int = 0


class CruxRecordBatch(Struct, rename="camel"):
    records: list[Raw]
    source_health: CruxSourceHealth | None = None


class CruxDisposition(Struct, rename="camel", omit_defaults=True):
    """What the reply tells the sender about one record."""

    index: int
    record_id: str
    outcome: Literal["accepted", "rejected"]
    code: str
    retryable: bool
    message: str | None = None

    def reject(self, code: str, message: str) -> None:
        self.outcome = "rejected"
        self.code = code
        self.message = message

    def reject_as_conflict(self) -> None:
        self.reject("record_id_conflict", "a different record with this id was stored before")


class _CruxRecordError(Struct, rename="camel"):
    message: str = ""
    name: str | None = None
    category: str | None = None
    status_code: int | None = None


class _CruxEdgeEnd(Struct):
    kind: str
    id: PlainId


class _CruxRecord(Struct, rename="camel", gc=False):
    schema_version: int
    type: str
    record_id: PlainId
    run_id: Annotated[str, Meta(min_length=1)]
    segment_id: PlainId | None = None
    segment_seq: int = 0
    trace_id: PlainId | None = None
    span_id: PlainId | None = None
    parent_span_id: PlainId | None = None
    name: str = ""
    status: str | None = None
    started_at: _Time = None
    resumed_at: _Time = None
    ended_at: _Time = None
    suspended_at: _Time = None
    timestamp: _Time = None
    created_at: _Time = None
    attributes: dict[str, Any] | None = None
    metrics: dict[str, Any] | None = None
    error: _CruxRecordError | None = None
    definition_refs: list[dict[str, Any]] | None = None
    to: _CruxEdgeEnd | None = None
    from_: _CruxEdgeEnd | None = msgspec.field(default=None, name="from")


class _CruxRecordId(Struct, rename="camel"):
    record_id: Raw


# Any other field of a record, such as one that a later version adds, is kept like an attribute.
_KNOWN_FIELDS = {*_CruxRecord.__struct_encode_fields__, "eventId", "edgeId", "artifactId", "hash", "durationMs"}


class _RecordTooOld(BadSpan):
    pass


def decode_batch(body: bytes) -> CruxRecordBatch:
    """The records in the batch are still encoded."""
    what = "a batch of Crux records"
    check_array_lengths(body, what, [ArrayLimit("records", "records", REQUEST_RECORDS)])
    return decode_json(body, CruxRecordBatch, what)


def decode_records(batch: CruxRecordBatch, dispositions: list[CruxDisposition]) -> Iterator[Report]:
    """Yields the report of each usable record, and adds a disposition for every record."""
    origin = Origin()
    for index, encoded in enumerate(batch.records):
        disposition = CruxDisposition(index, record_id="", outcome="accepted", code="accepted", retryable=False)
        dispositions.append(disposition)
        try:
            report = _decode_record(encoded, origin)
        except JSON_SPAN_ERRORS as error:
            disposition.record_id = _find_record_id(encoded)
            code = "unsupported_schema_version" if isinstance(error, _RecordTooOld) else "invalid_record"
            disposition.reject(code, describe_json_error(error))
        else:
            disposition.record_id = report.span.part
            report.on_conflict = disposition.reject_as_conflict
            yield report


def _find_record_id(encoded: Raw) -> str:
    """The sender matches a disposition to its record by this id. The rest of the record may be too large to build."""
    try:
        record_id = msgspec.json.decode(encoded, type=_CruxRecordId).record_id
        return msgspec.json.decode(record_id, type=str) if len(record_id) <= _LONGEST_ECHOED_ID else ""
    except (ValueError, RecursionError):
        return ""


def _decode_record(encoded: Raw, origin: Origin) -> Report:
    fields = _parse_fields(encoded)
    record = msgspec.convert(fields, _CruxRecord)
    for name in _REQUIRED_FIELDS.get(record.type, ()):
        if fields.get(name) is None:
            raise BadSpan(f"a {record.type} record needs {name}")
    attributes = _attributes(record, fields)
    root_id = record.segment_id or record.run_id
    span = Span(
        trace_id=(record.trace_id or "").lower(),
        span_id=record.span_id or root_id,
        parent_id=None,
        name="",
        start=None,
        end=None,
        status="unset",
        format="records",
        part=record.record_id,
    )
    if record.type in _RUN_TYPES:
        span.span_id = root_id
        span.is_root = True
        detail = _read_start_or_end(record, span, SpanDetail(origin, attributes))
    elif record.type in _SPAN_TYPES:
        if record.type != "span:end":
            span.parent_id = record.parent_span_id or root_id
        detail = _read_start_or_end(record, span, SpanDetail(origin, attributes))
    else:
        detail = SpanDetail(origin, {}, events=[_read_event(record, span, attributes)])
    span.key = span.span_id
    return Report(span, detail, record.run_id, has_text_ids=True, weight=checked_weight(detail, len(encoded)))


def _parse_fields(encoded: Raw) -> Any:
    check_json_size(encoded)
    fields = msgspec.json.decode(encoded)
    # Counting brackets is far quicker than walking the value.
    json = bytes(encoded)
    if json.count(b"{") + json.count(b"[") > NESTING:
        check_nesting(fields)
    version = fields.get("schemaVersion") if isinstance(fields, dict) else None
    if isinstance(version, int) and version < _OLDEST_VERSION:
        raise _RecordTooOld(f"record version {version} is older than {_OLDEST_VERSION}; upgrade Crux")
    return fields


def _attributes(record: _CruxRecord, fields: dict[str, Any]) -> dict[str, Any]:
    values = {key: value for key, value in fields.items() if key not in _KNOWN_FIELDS}
    values.update(record.attributes or ())
    values.update(record.metrics or ())
    attributes = {}
    for key, value in values.items():
        if value is not None:
            otlp_key = key if "." in key else _RENAMED_KEYS.get(key) or f"crux.{key}"
            attributes[otlp_key] = value
    return attributes


def _read_start_or_end(record: _CruxRecord, span: Span, detail: SpanDetail) -> SpanDetail:
    """Fills in the span and its detail from a record that starts or ends a span or a run, or does both."""
    span.name = f"run.resume {detail.attributes.get('crux.reason', '')}" if record.resumed_at else record.name
    span.start = _nanoseconds(record.started_at or record.resumed_at)
    span.end = _nanoseconds(record.ended_at or record.suspended_at)
    if record.suspended_at:
        span.status = "suspended"
    else:
        span.status = _STATUSES.get(record.status, "unset" if span.end else "running")
    if record.type == "span" and span.end is None and span.status != "running":
        span.end = span.start

    at = span.end or span.start or 0
    events = []
    if record.definition_refs:
        check_count("events", len(record.definition_refs))
        events = [_definition_event(ref, at) for ref in record.definition_refs]
    if record.error:
        events.append(_exception_event(record.error, at))
        if span.status != "blocked":
            span.status = "error"
    elif record.status == "cancelled":
        detail.message = "cancelled"
    detail.events = events or None
    return detail


def _definition_event(ref: dict[str, Any], at: int) -> Event:
    attributes = {f"crux.definition.{key}": ref[key] for key in ("id", "kind", "role") if key in ref}
    return Event("crux.definition.ref", at, attributes)


def _exception_event(error: _CruxRecordError, at: int) -> Event:
    optional = {
        "exception.type": error.name,
        "error.kind": error.category,
        "http.response.status_code": error.status_code,
    }
    given = {key: value for key, value in optional.items() if value}
    return Event("exception", at, {"exception.message": error.message, **given})


def _read_event(record: _CruxRecord, span: Span, attributes: dict[str, Any]) -> Event:
    """Any other record is an event of a span. For an edge, the span is whichever of its ends is one."""
    name = record.name if record.type == "span:event" else f"crux.{record.type}"
    if record.type == "artifact":
        kind = attributes.pop("crux.kind", None)
        attributes["crux.artifact.kind"] = kind
        if kind in ("error.stack", "error.raw") and "crux.preview" in attributes:
            # Under this key the preview is captured with errors, and not with payloads.
            attributes[f"crux.{kind}"] = attributes.pop("crux.preview")
    if record.to and record.from_:
        attributes["crux.edge.from"] = f"{record.from_.kind}:{record.from_.id}"
        attributes["crux.edge.to"] = f"{record.to.kind}:{record.to.id}"
        span.span_id = next((end.id for end in (record.to, record.from_) if end.kind == "span"), span.span_id)
    return Event(name, _nanoseconds(record.timestamp or record.created_at) or 0, attributes)


def _nanoseconds(moment: datetime | None) -> int | None:
    return None if moment is None else checked_time((moment - _EPOCH) // _MICROSECOND * 1000)
