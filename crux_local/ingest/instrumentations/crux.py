"""Spans in Crux's vocabulary, in any of its formats, with the attributes that our own runtime adds to it."""

from typing import Any

import msgspec

from crux_local.ingest.catalog_updates import CatalogUpdates
from crux_local.ingest.instrumentations.values import as_text, parse_json
from crux_local.runs import vocabulary
from crux_local.runs.diagnosis import Cause, Diagnosis, Phase
from crux_local.runs.spans import DETAIL_TYPES, Event, Fact, Report, SpanDetail, StepStatus

_MOST_CHANGED_FIELDS = 16
_LONGEST_CLEANUP_MS = 10**7

_PHASES: dict[object, Phase] = {
    vocabulary.CONNECT: "connect",
    vocabulary.DISCOVER: "discover",
    vocabulary.CALL: "call",
    vocabulary.APPROVAL: "approval",
    vocabulary.POLICY: "policy",
    vocabulary.CLEANUP: "cleanup",
}
_APPROVAL_STATUSES: dict[object, StepStatus] = {
    "request": "pending",
    "approved": "ok",
    "denied": "denied",
    "token-mismatch": "invalid",
}
_POLICY_STATUSES: dict[object, StepStatus] = {"block": "blocked", "request_approval": "pending"}
_CLEANUP_STATUSES: dict[object, StepStatus] = {"ok": "ok", "error": "error", "timeout": "error"}
STAGE_CAUSES: dict[object, Cause] = {"filter": "invalid_name", "schema": "invalid_schema", "timeout": "timeout"}

# For each phase: the attributes that are copied into the details of its fact, and the names that they have there.
_DETAIL_NAMES: dict[Phase | None, dict[str, str]] = {
    "connect": {
        "crux.transport": "transport",
        "crux.endpoint": "endpoint",
        "crux.protocolVersion": "protocol",
        "crux.serverName": "reported_name",
        "crux.serverVersion": "reported_version",
        "crux.failurePhase": "stage",
        "crux.implementation": "implementation",
        vocabulary.RUN_NAME: "run_name",
    },
    "discover": {
        "crux.toolListFingerprint": "list_fingerprint",
        "crux.discoveredToolCount": "discovered",
        "crux.exposedToolCount": "exposed",
        "crux.failurePhase": "stage",
        vocabulary.CLIENT_CAPABILITIES: "capabilities",
        vocabulary.CLIENT: "client",
    },
    "call": {
        "crux.toolListFingerprint": "list_fingerprint",
        "crux.inputSchemaFingerprint": "input_fingerprint",
        "crux.outputSchemaFingerprint": "output_fingerprint",
        "crux.errorKind": "stage",
        "crux.mocked": "mocked",
        vocabulary.DISCOVERY_RUN: "discovery_run",
    },
    "policy": {
        "crux.policyId": "policy",
        "crux.action": "action",
        "crux.boundary": "boundary",
        "crux.reason": "reason",
    },
    "approval": {
        "crux.reason": "reason",
        vocabulary.REQUEST_RUN: "request_run",
        vocabulary.CHANGED: "changed",
        vocabulary.RUN_NAME: "run_name",
        vocabulary.EXPIRES_AT: "expires_at",
    },
    "cleanup": {"crux.outcome": "outcome", vocabulary.CLEANUP_STEP: "ended_by"},
}
# A record that ends a span does not say which phase the span is, so the details of all of these are looked for.
_DETAIL_NAMES[None] = (
    _DETAIL_NAMES["connect"] | _DETAIL_NAMES["discover"] | _DETAIL_NAMES["call"] | _DETAIL_NAMES["approval"]
)
# A span with none of these keys has nothing for `_read_status` or `_read_runtime_attributes`.
_OUTCOME_KEYS = frozenset(
    (
        vocabulary.DIAGNOSIS,
        vocabulary.WARNINGS,
        vocabulary.AUTHORED,
        vocabulary.LISTING,
        "crux.approvalId",
        "crux.action",
        "crux.outcome",
        "crux.isError",
        "crux.mcpErrorState",
        "crux.tool.model_output.type",
    )
)


def read(report: Report, catalog: CatalogUpdates) -> None:
    span = report.span
    attributes = report.detail.attributes
    is_record = span.format == "records"
    if not is_record:
        _read_ids_and_status(report)
    if "crux.prompt.id" in attributes:
        span.prompt = as_text(attributes["crux.prompt.id"])
    primitive = attributes.get("crux.primitive.name")
    phase = _PHASES.get(primitive) if type(primitive) is str else None
    may_end_a_step = is_record and primitive is None and not span.is_root and attributes
    facts = [_span_fact(report, phase, catalog)] if phase or may_end_a_step else []
    for event in report.detail.events or ():
        fact = _event_fact(event)
        if fact:
            facts.append(fact)
        elif event.name == "usage.observed":
            for key, value in event.attributes.items():
                if key.startswith("gen_ai.usage."):
                    attributes.setdefault(key, value)
    span.facts = facts or None


def _read_ids_and_status(report: Report) -> None:
    """A record has fields for these. The other formats have them in attributes."""
    span = report.span
    attributes = report.detail.attributes
    report.run_id = as_text(attributes.get("crux.run.id"))
    crux_span_id = as_text(attributes.get("crux.span.id"))
    if report.run_id and crux_span_id:
        span.key = crux_span_id
        if span.format != "otlp":
            span.part = span.format
        elif crux_span_id != span.span_id and span.status != "running":
            span.part = span.span_id
    elif "crux.run.root_primitive" in attributes or "crux.run.resumed" in attributes:
        # Newer versions of Crux give a root a made-up parent.
        span.is_root = True

    if span.status == "error":
        if report.detail.message == "blocked":
            span.status = "blocked"
            report.detail.message = ""
    elif "crux.expired" in attributes:
        if attributes["crux.expired"] is True:
            span.status = "expired"
    elif span.is_root and attributes.get("crux.run.suspended") is True:
        span.status = "suspended"


def _span_fact(report: Report, phase: Phase | None, catalog: CatalogUpdates) -> Fact:
    attributes = report.detail.attributes
    get = attributes.get
    fact = Fact(phase, server=_server_id(attributes))
    if phase == "connect":
        fact.ref = report.span.key or None
    elif phase == "discover" or phase == "cleanup":
        fact.ref = as_text(get("crux.connectSpanId"))
    else:
        fact.tool = as_text(get("crux.tool.name") or get("crux.exposedName"))
        fact.remote = as_text(get("crux.remoteName"))
    details = _find_details(attributes, phase)
    if not _OUTCOME_KEYS.isdisjoint(attributes):
        _read_status(report.detail, fact, details)
        _read_runtime_attributes(attributes, fact, details, catalog)
    if phase == "approval" and fact.status is None:
        fact.status = "unknown"
    fact.details = details or None
    return fact


def _server_id(attributes: dict[str, Any]) -> str | None:
    return as_text(attributes.get("crux.serverId") or attributes.get("crux.sourceId"))


def _find_details(attributes: dict[str, Any], phase: Phase | None) -> dict[str, Any]:
    details: dict[str, Any] = {}
    for key, name in _DETAIL_NAMES[phase].items():
        if key not in attributes:
            continue
        value = attributes[key]
        if name == "changed":
            fields = value if isinstance(value, list) else []
            details[name] = [field for field in fields if as_text(field)][:_MOST_CHANGED_FIELDS]
        # Crux writes `[url]` in place of every URL.
        elif type(value) is DETAIL_TYPES.get(name, str) and value != "[url]":
            details[name] = value
    stage = details.get("stage") or details.get("outcome")
    if stage in STAGE_CAUSES:
        details["cause"] = STAGE_CAUSES[stage]
    return details


def _read_status(detail: SpanDetail, fact: Fact, details: dict[str, Any]) -> None:
    get = detail.attributes.get
    # `crux.approved` is false on a request too, so only `crux.phase` tells a denial.
    approval_status = None if fact.phase == "call" else _APPROVAL_STATUSES.get(as_text(get("crux.phase")))
    if fact.phase == "policy":
        fact.status = _POLICY_STATUSES.get(details.get("action"), "ok")
    elif fact.phase == "cleanup":
        fact.status = _CLEANUP_STATUSES.get(details.get("outcome"), "unknown")
    elif get("crux.approvalRequired") is True:
        fact.status = "pending"
        fact.ref = as_text(get("crux.approvalId"))
    elif approval_status:
        fact.status = approval_status
        fact.ref = as_text(get("crux.approvalId"))
        if approval_status == "invalid":
            is_changed = details.get("changed") or _says_request_changed(detail)
            details["stage"] = "request changed" if is_changed else "invalid token"
    elif get("crux.isError") is True or get("crux.mcpErrorState") == "error":
        fact.status = "error"
    elif get("crux.tool.model_output.type") == "error-text":
        # A result with `isError` ends as a successful span.
        fact.status = "error"
        details["tool_answered"] = True


def _says_request_changed(detail: SpanDetail) -> bool:
    messages = [detail.message, *(str(event.attributes.get("exception.message")) for event in detail.events or ())]
    return any("request changed" in message for message in messages)


def _read_runtime_attributes(
    attributes: dict[str, Any], fact: Fact, details: dict[str, Any], catalog: CatalogUpdates
) -> None:
    """Our runtime sends these as JSON. They move into the fact, and are not stored as attributes."""
    if vocabulary.DIAGNOSIS in attributes:
        fact.diagnosis = parse_json(attributes.pop(vocabulary.DIAGNOSIS), Diagnosis)
    if vocabulary.WARNINGS in attributes:
        fact.warnings = tuple(parse_json(attributes.pop(vocabulary.WARNINGS), list[Diagnosis]) or ())
    if vocabulary.LISTING in attributes:
        fact.listing = catalog.add_listing(attributes.pop(vocabulary.LISTING))
    if vocabulary.AUTHORED in attributes:
        authored = parse_json(attributes.pop(vocabulary.AUTHORED), vocabulary.AuthoredSettings)
        if authored:
            details["authored"] = msgspec.to_builtins(authored)


def _event_fact(event: Event) -> Fact | None:
    if event.name == "mcp.cleanup":
        return _cleanup_fact(event)
    if event.name != "crux.artifact":
        return None
    kind = event.attributes.get("crux.artifact.kind")
    if kind == "security.report" and "crux.policyId" in event.attributes:
        return _policy_fact(event)
    preview = event.attributes.get("crux.preview")
    if kind == "tool.result" and isinstance(preview, dict) and preview.get("isError") is True:
        # With the AI SDK's client, this is the only sign of a tool error.
        return Fact(None, "error", details={"tool_answered": True})
    return None


def _cleanup_fact(event: Event) -> Fact:
    details = _find_details(event.attributes, "cleanup")
    milliseconds = event.attributes.get("crux.durationMs")
    if isinstance(milliseconds, int | float) and 0 < milliseconds < _LONGEST_CLEANUP_MS:
        details["took"] = min(round(milliseconds * 10**6), event.at)
    return Fact(
        phase="cleanup",
        status=_CLEANUP_STATUSES.get(details.get("outcome"), "unknown"),
        server=_server_id(event.attributes),
        ref=as_text(event.attributes.get("crux.connectSpanId")),
        at=event.at,
        details=details,
    )


def _policy_fact(event: Event) -> Fact:
    details = _find_details(event.attributes, "policy")
    decision = " ".join(details.get(name, "") for name in ("policy", "boundary", "action"))
    status = _POLICY_STATUSES.get(details.get("action"), "ok")
    return Fact("policy", status, ref=decision, at=event.at, details=details)
