"""Crux's vocabulary, on any of its wires, and what our own runtime adds to it."""

from typing import Any

import msgspec

from crux_local.ingest.instrumentations.reading import Findings, parsed, text
from crux_local.runs import vocabulary
from crux_local.runs.diagnosis import Cause, Diagnosis, Phase
from crux_local.runs.spans import DETAIL_TYPES, Event, Fact, Report, StepStatus

Attributes = dict[str, Any]

_PHASES: dict[object, Phase] = {
    vocabulary.CONNECT: "connect", vocabulary.DISCOVER: "discover", vocabulary.CALL: "call",
    vocabulary.APPROVAL: "approval", vocabulary.POLICY: "policy", vocabulary.CLEANUP: "cleanup",
}  # fmt: skip
_APPROVALS: dict[object, StepStatus] = {
    "request": "pending",
    "approved": "ok",
    "denied": "denied",
    "token-mismatch": "invalid",
}
_ACTIONS: dict[object, StepStatus] = {"block": "blocked", "request_approval": "pending"}
STAGE_CAUSES: dict[object, Cause] = {"filter": "invalid_name", "schema": "invalid_schema", "timeout": "timeout"}

_CALL = {
    "crux.toolListFingerprint": "list_fingerprint", "crux.inputSchemaFingerprint": "input_fingerprint",
    "crux.outputSchemaFingerprint": "output_fingerprint", "crux.errorKind": "stage", "crux.mocked": "mocked",
    vocabulary.DISCOVERY_RUN: "discovery_run",
}  # fmt: skip
_CONNECT = {
    "crux.transport": "transport", "crux.endpoint": "endpoint", "crux.protocolVersion": "protocol",
    "crux.serverName": "reported_name", "crux.serverVersion": "reported_version", "crux.failurePhase": "stage",
    "crux.implementation": "implementation", vocabulary.RUN_NAME: "run_name",
}  # fmt: skip
_DISCOVER = {
    "crux.toolListFingerprint": "list_fingerprint", "crux.discoveredToolCount": "discovered",
    "crux.exposedToolCount": "exposed", "crux.failurePhase": "stage", vocabulary.CLIENT_CAPABILITIES: "capabilities",
}  # fmt: skip
_POLICY = {"crux.policyId": "policy", "crux.action": "action", "crux.boundary": "boundary", "crux.reason": "reason"}
_APPROVAL = {
    "crux.reason": "reason",
    vocabulary.REQUEST_RUN: "request_run",
    vocabulary.CHANGED: "changed",
    vocabulary.RUN_NAME: "run_name",
    vocabulary.EXPIRES_AT: "expires_at",
}
_CLEANUP = {"crux.outcome": "outcome", vocabulary.CLEANUP_STEP: "ended_by"}
_DETAILS: dict[Phase | None, dict[str, str]] = {
    "connect": _CONNECT, "discover": _DISCOVER, "call": _CALL, "policy": _POLICY, "approval": _APPROVAL,
    "cleanup": _CLEANUP,
    # A record that ends a span does not repeat its primitive.
    None: _CONNECT | _DISCOVER | _CALL | _APPROVAL,
}  # fmt: skip
_RARE = frozenset({
    vocabulary.DIAGNOSIS, vocabulary.WARNINGS, vocabulary.AUTHORED, vocabulary.LISTING, "crux.approvalId",
    "crux.action", "crux.outcome", "crux.isError", "crux.mcpErrorState", "crux.tool.model_output.type",
})  # fmt: skip


def read(report: Report, findings: Findings) -> None:
    span, attributes = report.span, report.detail.attributes
    if span.wire != "records":
        _read_identity(report)
    primitive = attributes.get("crux.primitive.name")
    phase = _PHASES.get(primitive) if type(primitive) is str else None
    if "crux.prompt.id" in attributes:
        span.prompt = text(attributes["crux.prompt.id"])
    facts = []
    if phase or (primitive is None and span.wire == "records" and not span.is_root and attributes):
        facts.append(_own_fact(report, phase, findings))
    for event in report.detail.events or ():
        if fact := _event_fact(event):
            facts.append(fact)
        elif event.name == "usage.observed":
            attributes |= {
                k: v for k, v in event.attributes.items() if k.startswith("gen_ai.usage.") and k not in attributes
            }
    span.facts = facts or None


def _read_identity(report: Report) -> None:
    span, attributes = report.span, report.detail.attributes
    report.run_id = run_id = text(attributes.get("crux.run.id"))
    if run_id and (key := text(attributes.get("crux.span.id"))):
        span.key = key
        if span.wire != "otlp":
            span.part = span.wire
        elif key != span.span_id and span.status != "running":
            span.part = span.span_id
    elif "crux.run.root_primitive" in attributes or "crux.run.resumed" in attributes:
        span.is_root = True  # even with the made-up parent that newer versions give it
    if span.status == "error":
        if report.detail.message == "blocked":
            span.status, report.detail.message = "blocked", ""
    elif "crux.expired" in attributes:
        span.status = "expired" if attributes["crux.expired"] is True else span.status
    elif span.is_root and attributes.get("crux.run.suspended") is True:
        span.status = "suspended"


def _details(attributes: Attributes, phase: Phase | None) -> dict[str, Any]:
    names = _DETAILS[phase]
    details: dict[str, Any] = {}
    for key in filter(attributes.__contains__, names):
        name, value = names[key], attributes[key]
        if name == "changed":
            details[name] = [each for each in value if text(each)][:16] if isinstance(value, list) else []
        elif type(value) is DETAIL_TYPES.get(name, str) and value != "[url]":
            details[name] = value
    if details and (cause := STAGE_CAUSES.get(details.get("stage") or details.get("outcome"))):
        details["cause"] = cause
    return details


def _own_fact(report: Report, phase: Phase | None, findings: Findings) -> Fact:
    attributes = report.detail.attributes
    get = attributes.get
    fact = Fact(phase, None, text(get("crux.serverId") or get("crux.sourceId")))
    if phase == "connect":
        fact.ref = report.span.key or None
    elif phase == "discover" or phase == "cleanup":
        fact.ref = text(get("crux.connectSpanId"))
    else:
        fact.tool = text(get("crux.tool.name") or get("crux.exposedName"))
        fact.remote = text(get("crux.remoteName"))
    details = _details(attributes, phase)
    if not _RARE.isdisjoint(attributes):
        _read_outcome(report, fact, details)
        _read_runtime_facts(attributes, fact, details, findings)
    if phase == "approval" and fact.status is None:
        fact.status = "unknown"
    fact.details = details or None
    return fact


def _read_outcome(report: Report, fact: Fact, details: dict[str, Any]) -> None:
    get = report.detail.attributes.get
    if fact.phase == "policy":
        fact.status = _ACTIONS.get(details.get("action"), "ok")
    elif fact.phase == "cleanup":
        fact.status = _cleanup_status(details)
    elif get("crux.approvalRequired") is True:
        fact.status, fact.ref = "pending", text(get("crux.approvalId"))
    elif fact.phase != "call" and (status := _APPROVALS.get(text(get("crux.phase")))):
        # `crux.approved` is false on a request too, so only the phase tells a denial.
        fact.status, fact.ref = status, text(get("crux.approvalId"))
        if status == "invalid":
            said = [
                report.detail.message,
                *(str(e.attributes.get("exception.message")) for e in report.detail.events or ()),
            ]
            changed = details.get("changed") or any("request changed" in each for each in said)
            details["stage"] = "request changed" if changed else "invalid token"
    elif get("crux.isError") is True or get("crux.mcpErrorState") == "error":
        fact.status = "error"
    elif get("crux.tool.model_output.type") == "error-text":
        # A result with `isError` ends as a successful span.
        fact.status, details["tool_answered"] = "error", True


def _cleanup_status(details: dict[str, Any]) -> StepStatus:
    outcome = details.get("outcome")
    return "ok" if outcome == "ok" else "error" if outcome in ("error", "timeout") else "unknown"


def _read_runtime_facts(attributes: Attributes, fact: Fact, details: dict[str, Any], findings: Findings) -> None:
    if vocabulary.DIAGNOSIS in attributes:
        fact.diagnosis = parsed(attributes.pop(vocabulary.DIAGNOSIS), Diagnosis)
    if vocabulary.WARNINGS in attributes:
        fact.warnings = tuple((parsed(attributes.pop(vocabulary.WARNINGS), list[Diagnosis]) or [])[:100])
    if vocabulary.LISTING in attributes:
        fact.listing = findings.add_listing(attributes.pop(vocabulary.LISTING))
    if vocabulary.AUTHORED in attributes and (
        authored := parsed(attributes.pop(vocabulary.AUTHORED), vocabulary.AuthoredSettings)
    ):
        details["authored"] = msgspec.to_builtins(authored)


def _event_fact(event: Event) -> Fact | None:
    get = event.attributes.get
    if event.name == "mcp.cleanup":
        details = _details(event.attributes, "cleanup")
        if isinstance(took := get("crux.durationMs"), int | float) and 0 < took < 10**7:
            details["took"] = min(round(took * 10**6), event.at)
        server, attempt = text(get("crux.serverId") or get("crux.sourceId")), text(get("crux.connectSpanId"))
        return Fact("cleanup", _cleanup_status(details), server, ref=attempt, at=event.at, details=details)
    if event.name != "crux.artifact":
        return None
    if get("crux.artifact.kind") == "security.report" and "crux.policyId" in event.attributes:
        details = _details(event.attributes, "policy")
        decision = " ".join(details.get(name, "") for name in ("policy", "boundary", "action"))
        return Fact("policy", _ACTIONS.get(details.get("action"), "ok"), ref=decision, at=event.at, details=details)
    preview = get("crux.preview")
    if get("crux.artifact.kind") == "tool.result" and isinstance(preview, dict) and preview.get("isError") is True:
        # With the AI SDK's client, the only sign of a tool error.
        return Fact(None, "error", details={"tool_answered": True})
    return None
