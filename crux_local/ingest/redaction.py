"""Applies the privacy rules to everything in a report, after it is interpreted and before it is written."""

from collections.abc import Callable
from functools import lru_cache
from itertools import islice
from typing import Any, TypeVar

from msgspec.structs import replace

from crux_local.catalog.discoveries import CalledTool, Discovery
from crux_local.paths import local_key
from crux_local.privacy import names
from crux_local.privacy.attributes import LONGEST_CAPTURED, AttributeRedactor, RedactedAttributes, is_kept_by_default
from crux_local.privacy.digests import keyed_digest
from crux_local.privacy.names import LONGEST_NAME
from crux_local.privacy.secrets import safe_url, scrub
from crux_local.privacy.settings import PrivacySettings
from crux_local.privacy.sql import query_summary
from crux_local.privacy.withheld import WithheldValue
from crux_local.runs import vocabulary
from crux_local.runs.captured import event_reason_needs_capture, set_reason_apart, span_reason_needs_capture
from crux_local.runs.diagnosis import Diagnosis
from crux_local.runs.spans import (
    STATUS_MESSAGE,
    ErrorInfo,
    Event,
    Fact,
    Link,
    Origin,
    Report,
    Span,
    SpanDetail,
    server_name,
)

T = TypeVar("T")

_LONGEST_SENTENCES = 2000
_MOST_EVIDENCE = 16
_LONGEST_EVIDENCE_NAME = 40
_REASON_KEYS = (vocabulary.REASON,)
_URL_KEYS = ("url.path", "url.full", "http.target", "http.url")
_TABLE_KEYS = ("db.query.summary", "db.collection.name", "db.sql.table")
# The attributes in which instrumentations other than Crux's give the name of a tool.
_TOOL_NAME_KEYS = ("gen_ai.tool.name", "tool.name", "ai.toolCall.name", "traceloop.entity.name")


def _cached_for_short_text(function: Callable[[str], T]) -> Callable[[str], T]:
    """The same few names come again and again. A plain `lru_cache` would also hold on to texts of many megabytes."""
    cached = lru_cache(maxsize=4096)(function)
    return lambda text: cached(text) if len(text) <= LONGEST_NAME else function(text)


_safe_span_name = _cached_for_short_text(names.safe_span_name)
_safe_event_name = _cached_for_short_text(names.safe_event_name)
_safe_label = _cached_for_short_text(names.safe_label)
_query_summary = _cached_for_short_text(query_summary)


class ReportRedactor:
    """The `redact_` methods change what they are given. The `safe_` methods return a redacted copy."""

    def __init__(self, settings: PrivacySettings) -> None:
        self._captures_payloads = "payloads" in settings.capture
        self._attributes = AttributeRedactor(settings, local_key())
        self._is_plain = self._attributes.is_plain
        # Looking in this set first saves a call for most names and ids, since they were in the attributes too.
        self._plain_words = self._attributes.plain_words

    def redact_reports(self, reports: list[Report]) -> None:
        plain_words = self._plain_words
        for report in reports:
            span = report.span
            detail = report.detail
            sent_attributes = detail.attributes
            self._redact_detail(detail)
            for fact in span.facts or ():
                self._redact_fact(fact, sent_attributes)
            safe_name = _safe_span_name(span.name)
            if safe_name != span.name:
                span.name = _name_with_route(span.name, detail) or safe_name
            if report.run_id and not (report.run_id in plain_words and span.key in plain_words):
                report.run_id = self.safe_id(report.run_id)
                span.key = self.safe_id(span.key)
            if report.has_text_ids:
                self._redact_text_ids(span)
            if span.model and span.model.model not in plain_words:
                span.model.model = _safe_label(span.model.model or "")
            if span.prompt:
                span.prompt = _safe_label(span.prompt)
            if span.error and span.error.evidence:
                span.error = ErrorInfo(span.error.cause, _safe_evidence(span.error.evidence))

    def redact_origin(self, origin: Origin) -> None:
        redacted = self._attributes.redact(origin.resource, _REASON_KEYS)
        origin.scope = _safe_label(origin.scope)
        origin.resource = redacted.kept
        origin.captured = redacted.captured
        origin.withheld = _add_withheld(_with_safe_keys(origin.withheld), redacted)
        if "service.name" in origin.captured:
            # The name is copied to every span of the run, where nothing would mark it as captured.
            origin.resource["service.name"] = _safe_label(str(origin.resource["service.name"]))

    def safe_discovery(self, discovery: Discovery) -> Discovery:
        outcome = discovery.outcome
        outcome = replace(
            outcome,
            fingerprint=outcome.fingerprint and self.safe_id(outcome.fingerprint),
            diagnosis=outcome.diagnosis and safe_diagnosis(outcome.diagnosis),
            warnings=tuple(map(safe_diagnosis, outcome.warnings)),
            connection=self._safe_details(outcome.connection),
            prompt=outcome.prompt and _safe_label(outcome.prompt),
        )
        return Discovery(self._safe_server(discovery.server), discovery.at, self.safe_id(discovery.attempt), outcome)

    def safe_called_tool(self, called: CalledTool) -> CalledTool:
        return CalledTool(
            server=self._safe_server(called.server),
            remote=_safe_label(called.remote),
            tool=_safe_label(called.tool),
            list_fingerprint=_safe_label(called.list_fingerprint),
            input_fingerprint=_safe_label(called.input_fingerprint),
            output_fingerprint=_safe_label(called.output_fingerprint),
        )

    def safe_id(self, text: str) -> str:
        """Masking would make different ids equal, so an id that holds a secret or an address becomes a digest."""
        if self._is_plain(text) or _safe_label(text) == text:
            return text
        return "withheld-" + keyed_digest(local_key(), text.encode(errors="replace")).partition(":")[2]

    def _redact_detail(self, detail: SpanDetail) -> None:
        attributes = detail.attributes
        if detail.withheld:
            detail.withheld = _with_safe_keys(detail.withheld)
        keys = self._attributes.keys_to_check(attributes)
        if keys:
            if "http.route" in attributes:
                _mask_route_parameters(attributes)
            if _add_query_summary(attributes):
                keys.add("db.query.summary")
            needs_capture = vocabulary.REASON in keys and span_reason_needs_capture(attributes)
            redacted = self._attributes.redact_keys(
                attributes,
                keys,
                payload_keys=_REASON_KEYS if needs_capture else (),
                trust_shapes=attributes.get(vocabulary.SHAPES_NAME_FIELDS) is True,
            )
            detail.attributes = redacted.kept
            detail.captured = redacted.captured
            detail.withheld = _add_withheld(detail.withheld, redacted)
        if detail.message:
            redacted = self._attributes.redact({STATUS_MESSAGE: detail.message})
            detail.message = redacted.kept.get(STATUS_MESSAGE, "")
            detail.captured += redacted.captured
            detail.withheld = _add_withheld(detail.withheld, redacted)
        for event in detail.events or ():
            event.name = _safe_event_name(event.name)
            self._redact_event_or_link(event)
        for link in detail.links or ():
            self._redact_event_or_link(link)

    def _redact_event_or_link(self, part: Event | Link) -> None:
        if part.withheld:
            part.withheld = _with_safe_keys(part.withheld)
        keys = self._attributes.keys_to_check(part.attributes)
        if keys:
            needs_capture = isinstance(part, Link) or event_reason_needs_capture(part)
            redacted = self._attributes.redact_keys(part.attributes, keys, _REASON_KEYS if needs_capture else ())
            part.attributes = redacted.kept
            part.captured = redacted.captured
            part.withheld = _add_withheld(part.withheld, redacted)

    def _redact_text_ids(self, span: Span) -> None:
        span.trace_id = self.safe_id(span.trace_id)
        span.span_id = self.safe_id(span.span_id)
        span.part = self.safe_id(span.part)
        if span.parent_id:
            span.parent_id = self.safe_id(span.parent_id)
        if span.service:
            span.service = _safe_label(span.service)

    def _redact_fact(self, fact: Fact, sent_attributes: dict[str, Any]) -> None:
        if not self._plain_words.issuperset((fact.server, fact.tool, fact.remote, fact.ref)):
            if fact.server:
                fact.server = self._safe_server(fact.server)
            if fact.ref:
                fact.ref = self.safe_id(fact.ref)
            if fact.tool:
                fact.tool = _safe_tool_name(fact.tool, fact, sent_attributes)
            if fact.remote:
                fact.remote = _safe_tool_name(fact.remote, fact, sent_attributes)
        if fact.details:
            if "reason" in fact.details and fact.at is None and span_reason_needs_capture(sent_attributes):
                set_reason_apart(fact)
            fact.details = self._safe_details(fact.details)
        if fact.captured_reason:
            is_wanted = self._captures_payloads
            fact.captured_reason = scrub(fact.captured_reason[:_LONGEST_SENTENCES]) if is_wanted else None
        if fact.diagnosis:
            fact.diagnosis = safe_diagnosis(fact.diagnosis)
        if fact.warnings:
            fact.warnings = tuple(map(safe_diagnosis, fact.warnings))
        if fact.names:
            fact.names = tuple(map(_safe_label, fact.names))

    def _safe_server(self, server: str) -> str:
        name = server_name(server)
        if name != server:
            # The server gave itself this name.
            return server.removesuffix(name) + self.safe_id(name)
        # The app's author chose this id, and the Catalog finds the server's config by it, so an address in it stays.
        return server if self._is_plain(server) or names.without_secrets(server) == server else self.safe_id(server)

    def _safe_details(self, details: dict[str, Any]) -> dict[str, Any]:
        safe = {}
        for name, value in details.items():
            is_plain = type(value) is str and value in self._plain_words and name != "run_name"
            safe[name] = value if is_plain else self._safe_detail(name, value)
        return safe

    def _safe_detail(self, name: str, value: Any) -> Any:
        if type(value) is dict:
            return self._safe_details(value)
        if type(value) is list or type(value) is tuple:
            return [self._safe_detail(name, item) for item in value]
        if type(value) is not str:
            return value
        if name == "run_name":
            return _safe_span_name(value)
        if self._is_plain(value):
            return value
        if name == "endpoint" and "://" not in value:
            # `safe_label` takes text for a URL only if it has a scheme.
            value = safe_url(value)
        return _safe_label(value)


def safe_diagnosis(diagnosis: Diagnosis) -> Diagnosis:
    return replace(
        diagnosis,
        summary=names.safe_sentences(diagnosis.summary[:_LONGEST_SENTENCES]),
        fix=names.safe_sentences(diagnosis.fix[:_LONGEST_SENTENCES]),
        evidence=_safe_evidence(diagnosis.evidence),
    )


def _safe_evidence(evidence: dict[str, str | int]) -> dict[str, str | int]:
    return {
        _safe_label(name[:_LONGEST_EVIDENCE_NAME]): _safe_label(value) if isinstance(value, str) else value
        for name, value in islice(evidence.items(), _MOST_EVIDENCE)
    }


def _safe_tool_name(name: str, fact: Fact, sent_attributes: dict[str, Any]) -> str:
    """Some instrumentations give a tool's name only as part of the span's, with whatever else is in that.

    So a name that looks like a sentence or a path is masked as a span's name is. That is not done if the name came
    from an attribute that is stored anyway, as masking would then only part the call from its tool in the Catalog.
    """
    if " " not in name and not name.startswith("/"):
        return _safe_label(name)
    is_from_attribute = fact.layer == "runtime" or any(sent_attributes.get(key) == name for key in _TOOL_NAME_KEYS)
    if is_from_attribute and is_kept_by_default("tool.name", name):
        return name
    return _safe_span_name(name)


def _name_with_route(name: str, detail: SpanDetail) -> str | None:
    """A web server names its span after the route. The app's author wrote that, so `/users/invite` names nobody."""
    method, _, path = name.partition(" ")
    is_route = path == detail.attributes.get("http.route") and "http.route" not in detail.captured
    return f"{_safe_span_name(method)} {path}" if is_route else None


def _mask_route_parameters(attributes: dict[str, Any]) -> None:
    """A web server's route says which segments of the path are data."""
    route = attributes["http.route"]
    for key in _URL_KEYS:
        address = attributes.get(key)
        if type(route) is str and type(address) is str:
            attributes[key] = names.without_parameters(address[:LONGEST_CAPTURED], route[:LONGEST_NAME])


def _add_query_summary(attributes: dict[str, Any]) -> bool:
    """Many instrumentations name the table only in the SQL, which is withheld. Returns whether a summary was added."""
    statement = attributes.get("db.query.text") or attributes.get("db.statement")
    if type(statement) is not str or not attributes.keys().isdisjoint(_TABLE_KEYS):
        return False
    summary = _query_summary(statement)
    if summary:
        attributes["db.query.summary"] = summary
    return bool(summary)


def _with_safe_keys(withheld: dict[str, WithheldValue] | None) -> dict[str, WithheldValue] | None:
    """For values that were withheld before redaction: by an export, or for their size."""
    if not withheld:
        return withheld
    return {names.safe_key(key): value for key, value in withheld.items()}


def _add_withheld(
    withheld: dict[str, WithheldValue] | None, redacted: RedactedAttributes
) -> dict[str, WithheldValue] | None:
    if not redacted.withheld:
        return withheld
    return withheld | redacted.withheld if withheld else redacted.withheld
