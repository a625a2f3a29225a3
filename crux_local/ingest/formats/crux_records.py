"""Crux's devtools records. Each becomes a partial report of one span, in the attributes that OTel would use."""

from datetime import UTC, datetime, timedelta
from itertools import filterfalse
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct

from crux_local.ingest.formats import validation
from crux_local.ingest.formats.crux_array import PlainId
from crux_local.ingest.formats.validation import BadSpan, check_array_lengths, checked_time, decode_json, json_error
from crux_local.limits import NESTING, REQUEST_RECORDS, TooDeep, check_nesting
from crux_local.runs.spans import Event, Origin, Report, Span, SpanDetail, SpanStatus

OLDEST_VERSION = 2
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_LONGEST_ECHOED_ID = 256
_REMEMBERED_KEYS = 4096
_LONGEST_REMEMBERED_KEY = 128
_Time = Annotated[datetime, Meta(tz=True)] | None


class SourceHealth(Struct, rename="camel"):
    permanently_rejected: int = 0
    overflow_dropped: int = 0
    deadline_dropped: int = 0


class CruxRecordBatch(Struct, rename="camel"):
    records: list[Raw]
    source_health: SourceHealth | None = None


class _Error(Struct, rename="camel"):
    message: str = ""
    name: str | None = None
    category: str | None = None
    status_code: int | None = None


class _End(Struct):
    kind: str
    id: PlainId


class _Record(Struct, rename="camel", gc=False):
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
    error: _Error | None = None
    definition_refs: list[dict[str, Any]] | None = None
    to: _End | None = None
    from_: _End | None = msgspec.field(default=None, name="from")


class _Identified(Struct, rename="camel"):
    record_id: Raw


class RecordRejected(Exception):
    def __init__(self, record: Raw, code: str, message: str) -> None:
        self.record_id = _id_of(record)
        self.code = code
        self.message = message


def _id_of(record: Raw) -> str:
    """The sender matches a disposition to its record by this. The rest of the record may be too large to build."""
    try:
        record_id = msgspec.json.decode(record, type=_Identified).record_id
        return msgspec.json.decode(record_id, type=str) if len(record_id) <= _LONGEST_ECHOED_ID else ""
    except (ValueError, RecursionError):
        return ""


_READ_FIELDS = set(_Record.__struct_encode_fields__) | {"eventId", "edgeId", "artifactId", "hash", "durationMs"}
_REQUIRED = {
    "run:start": ("started_at",), "run:resume": ("resumed_at",), "run:end": ("ended_at", "status"),
    "run:suspend": ("suspended_at",), "span:start": ("span_id", "started_at"), "span": ("span_id", "started_at"),
    "span:end": ("span_id", "ended_at", "status"), "span:event": ("span_id", "timestamp"), "edge": ("to", "from_"),
}  # fmt: skip
_STATUSES: dict[str | None, SpanStatus] = {
    "ok": "ok", "skipped": "ok", "error": "error", "cancelled": "error", "blocked": "blocked",
    "suspended": "suspended", "running": "running",
}  # fmt: skip
_RENAMED = {
    "toolName": "crux.tool.name", "toolCallId": "crux.tool.call_id", "outputSize": "crux.tool.output.size",
    "modelOutputSize": "crux.tool.model_output.size", "modelOutputType": "crux.tool.model_output.type",
    "tokenSavingsEstimate": "crux.tool.token_savings_estimate", "promptId": "crux.prompt.id",
    "costUsd": "crux.cost", "provider": "gen_ai.provider.name", "model": "gen_ai.request.model",
    "actualModelId": "gen_ai.response.model", "inputTokens": "gen_ai.usage.input_tokens",
    "outputTokens": "gen_ai.usage.output_tokens", "primitive": "crux.primitive.name",
    "family": "crux.primitive.family", "rootPrimitive": "crux.run.root_primitive", "edgeType": "crux.edge.type",
}  # fmt: skip


class _OtelKeys(dict[str, str]):
    """Each key of a record as OTel spells it. `lru_cache` would also hold on to keys of many megabytes."""

    def __missing__(self, key: str) -> str:
        otel_key = _RENAMED.get(key) or (key if "." in key else f"crux.{key}")
        if len(self) < _REMEMBERED_KEYS and len(key) <= _LONGEST_REMEMBERED_KEY:
            self[key] = otel_key
        return otel_key


_OTEL_KEYS = _OtelKeys()


def _nanoseconds(moment: datetime | None) -> int | None:
    return None if moment is None else checked_time((moment - _EPOCH) // _MICROSECOND * 1000)


def decode_batch(body: bytes) -> CruxRecordBatch:
    what = "a batch of Crux records"
    check_array_lengths(body, what, [("records", "records", REQUEST_RECORDS)])
    return decode_json(body, CruxRecordBatch, what)


def decode_record(encoded: Raw, origin: Origin) -> Report:
    try:
        validation.check_json(encoded)
        fields = msgspec.json.decode(encoded)
        text = bytes(encoded)
        if text.count(b"{") + text.count(b"[") > NESTING:
            check_nesting(fields)
        version = fields.get("schemaVersion") if isinstance(fields, dict) else None
        if isinstance(version, int) and version < OLDEST_VERSION:
            message = f"record version {version} is older than {OLDEST_VERSION}; upgrade Crux"
            raise RecordRejected(encoded, "unsupported_schema_version", message)
        report = _report(msgspec.convert(fields, _Record), fields, origin)
        report.weight = validation.weigh(report.detail, len(encoded))
        return report
    except (BadSpan, TooDeep, ValueError, RecursionError) as error:
        raise RecordRejected(encoded, "invalid_record", json_error(error)) from None


def _report(record: _Record, fields: dict[str, Any], origin: Origin) -> Report:
    for name in _REQUIRED.get(record.type, ()):
        if getattr(record, name) is None:
            wire_name = _Record.__struct_encode_fields__[_Record.__struct_fields__.index(name)]
            raise BadSpan(f"a {record.type} record needs {wire_name}")
    # Fields of a later version are kept like attributes.
    given = {key: fields[key] for key in filterfalse(_READ_FIELDS.__contains__, fields)}
    given.update(record.attributes or ())
    given.update(record.metrics or ())
    attributes = {_OTEL_KEYS[key]: value for key, value in given.items() if value is not None}
    root = record.segment_id or record.run_id
    span = Span(record.trace_id or "", record.span_id or root, None, "", None, None, "unset", wire="records")
    detail = SpanDetail(origin, {})
    if record.type.startswith("run:") and record.type in _REQUIRED:
        span.span_id, span.is_root = root, True
        _read_extent(record, span, detail, attributes)
    elif record.type in ("span", "span:start", "span:end"):
        span.parent_id = None if record.type == "span:end" else record.parent_span_id or root
        _read_extent(record, span, detail, attributes)
    else:
        _read_event(record, span, detail, attributes)
    span.key, span.part, span.trace_id = span.span_id, record.record_id, span.trace_id.lower()
    return Report(span, detail, record.run_id, has_text_ids=True)


def _read_extent(record: _Record, span: Span, detail: SpanDetail, attributes: dict[str, Any]) -> None:
    span.name = f"run.resume {attributes.get('crux.reason', '')}" if record.resumed_at else record.name
    span.start = _nanoseconds(record.started_at or record.resumed_at)
    span.end = _nanoseconds(record.ended_at or record.suspended_at)
    span.status = (
        "suspended" if record.suspended_at else _STATUSES.get(record.status, "unset" if span.end else "running")
    )
    if record.type == "span" and span.end is None and span.status != "running":
        span.end = span.start
    detail.attributes = attributes
    at = span.end or span.start or 0
    events = []
    validation.check_count("events", len(record.definition_refs or ()))
    for ref in record.definition_refs or ():
        named = {f"crux.definition.{key}": ref[key] for key in ("id", "kind", "role") if key in ref}
        events.append(Event("crux.definition.ref", at, named))
    if error := record.error:
        facts = {
            "exception.type": error.name,
            "error.kind": error.category,
            "http.response.status_code": error.status_code,
        }
        events.append(
            Event("exception", at, {"exception.message": error.message} | {k: v for k, v in facts.items() if v})
        )
        span.status = "blocked" if span.status == "blocked" else "error"
    elif record.status == "cancelled":
        detail.message = "cancelled"
    detail.events = events or None


def _read_event(record: _Record, span: Span, detail: SpanDetail, attributes: dict[str, Any]) -> None:
    name = record.name if record.type == "span:event" else f"crux.{record.type}"
    if record.type == "artifact":
        attributes["crux.artifact.kind"] = kind = attributes.pop("crux.kind", None)
        if kind in ("error.stack", "error.raw") and "crux.preview" in attributes:
            # Under this key it is captured with errors, and not with payloads.
            attributes[f"crux.{kind}"] = attributes.pop("crux.preview")
    if record.to and record.from_:
        ends = {"crux.edge.from": record.from_, "crux.edge.to": record.to}
        attributes |= {key: f"{end.kind}:{end.id}" for key, end in ends.items()}
        span.span_id = next((end.id for end in (record.to, record.from_) if end.kind == "span"), span.span_id)
    detail.events = [Event(name, _nanoseconds(record.timestamp or record.created_at) or 0, attributes)]
