"""Applies the privacy rules to everything in a report, after it is interpreted and before it is written."""

from functools import lru_cache
from typing import Any

from msgspec.structs import replace

from crux_local.catalog.discoveries import CalledTool, Discovery
from crux_local.paths import local_key
from crux_local.privacy import names
from crux_local.privacy.attributes import LONGEST_CAPTURED, Redacted, Redactor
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

_LONGEST_ADVICE = 2000
_REASON = (vocabulary.REASON,)
_REQUEST_ADDRESSES = ("url.path", "url.full", "http.target", "http.url")
_NAMING_A_TABLE = ("db.query.summary", "db.collection.name", "db.sql.table")
# The same few names come again and again.
_remembered_span_name = lru_cache(maxsize=4096)(names.safe_span_name)
_remembered_event_name = lru_cache(maxsize=4096)(names.safe_event_name)
_remembered_summary = lru_cache(maxsize=1024)(query_summary)
_remembered_label = lru_cache(maxsize=4096)(names.safe_label)


def _span_name(text: str) -> str:
    return _remembered_span_name(text) if len(text) <= LONGEST_NAME else names.safe_span_name(text)


def _event_name(text: str) -> str:
    return _remembered_event_name(text) if len(text) <= LONGEST_NAME else names.safe_event_name(text)


def _name_of_span(name: str, detail: SpanDetail) -> str:
    """A server names its span after the route. The route's author wrote it, so `/users/invite` names nobody."""
    safe = _span_name(name)
    if safe == name:
        return safe
    method, _, path = name.partition(" ")
    is_route = path == detail.attributes.get("http.route") and "http.route" not in detail.captured
    return f"{_span_name(method)} {path}" if is_route else safe


def _label(text: str) -> str:
    return _remembered_label(text) if len(text) <= LONGEST_NAME else names.safe_label(text)


def _tool_name(text: str) -> str:
    """Some instrumentations give a tool's name only as part of the span's, with whatever else is in that."""
    return _span_name(text) if " " in text or text.startswith("/") else _label(text)


def _safe_evidence(evidence: dict[str, str | int]) -> dict[str, str | int]:
    first = list(evidence.items())[:16]
    return {_label(name[:40]): _label(value) if isinstance(value, str) else value for name, value in first}


def safe_diagnosis(diagnosis: Diagnosis) -> Diagnosis:
    return replace(
        diagnosis,
        summary=names.safe_sentences(diagnosis.summary[:_LONGEST_ADVICE]),
        fix=names.safe_sentences(diagnosis.fix[:_LONGEST_ADVICE]),
        evidence=_safe_evidence(diagnosis.evidence),
    )


def _withheld(already: dict[str, WithheldValue] | None, redacted: Redacted) -> dict[str, WithheldValue] | None:
    if not redacted.withheld:
        return already
    withheld = {key: WithheldValue(*each) for key, each in redacted.withheld.items()}
    return already | withheld if already else withheld


def _with_safe_keys(withheld: dict[str, WithheldValue]) -> dict[str, WithheldValue]:
    """For values that were withheld before they came here: by an export, or for their size."""
    return {names.safe_key(key): each for key, each in withheld.items()}


def _mask_route_parameters(attributes: dict[str, Any]) -> None:
    """A server's route says which segments of the path are data."""
    route = attributes["http.route"]
    for key in _REQUEST_ADDRESSES:
        address = attributes.get(key)
        if type(route) is str and type(address) is str:
            attributes[key] = names.without_parameters(address[:LONGEST_CAPTURED], route[:LONGEST_NAME])


def _add_query_summary(attributes: dict[str, Any]) -> None:
    """Many instrumentations name the table only in the SQL, which is withheld."""
    statement = attributes.get("db.query.text") or attributes.get("db.statement")
    if type(statement) is not str or not attributes.keys().isdisjoint(_NAMING_A_TABLE):
        return
    summary = _remembered_summary(statement) if len(statement) <= LONGEST_NAME else query_summary(statement)
    if summary:
        attributes["db.query.summary"] = summary


class ReportRedactor(Redactor):
    def __init__(self, settings: PrivacySettings) -> None:
        super().__init__(settings, local_key())

    def report(self, report: Report) -> None:
        span, detail, plain = report.span, report.detail, self.plain_words
        if span.facts:
            self._facts(span.facts, detail.attributes)
        self._detail(detail)
        span.name = _name_of_span(span.name, detail)
        if report.run_id and not (report.run_id in plain and span.key in plain):
            report.run_id, span.key = self.identifier(report.run_id), self.identifier(span.key)
        if report.has_text_ids:
            self._text_ids(span)
        if span.model and span.model.model not in plain:
            span.model.model = _label(span.model.model or "")
        if span.prompt:
            span.prompt = _label(span.prompt)
        if span.clue and span.clue.evidence:
            span.clue = ErrorInfo(span.clue.cause, _safe_evidence(span.clue.evidence))

    def origin(self, origin: Origin) -> None:
        redacted = self.attributes(origin.resource, _REASON)
        origin.scope = _label(origin.scope)
        origin.withheld = _withheld(origin.withheld and _with_safe_keys(origin.withheld), redacted)
        origin.resource, origin.captured = redacted.kept, redacted.captured
        if "service.name" in origin.captured:
            # It is copied to every span of the run, where it would lose its mark.
            origin.resource["service.name"] = _label(str(origin.resource["service.name"]))

    def discovery(self, discovery: Discovery) -> Discovery:
        outcome = discovery.outcome
        outcome = replace(
            outcome,
            fingerprint=outcome.fingerprint and self.identifier(outcome.fingerprint),
            diagnosis=outcome.diagnosis and safe_diagnosis(outcome.diagnosis),
            warnings=tuple(map(safe_diagnosis, outcome.warnings)),
            connection=self._details(outcome.connection),
            prompt=outcome.prompt and _label(outcome.prompt),
        )
        return Discovery(self._server(discovery.server), discovery.at, self.identifier(discovery.attempt), outcome)

    def called(self, called: CalledTool) -> CalledTool:
        texts = (
            called.remote,
            called.tool,
            called.list_fingerprint,
            called.input_fingerprint,
            called.output_fingerprint,
        )
        return CalledTool(self._server(called.server), *map(_label, texts))

    def identifier(self, text: str) -> str:
        """Masking would make different ids equal, so one that holds a secret or an address becomes a digest."""
        if self.is_plain(text) or _label(text) == text:
            return text
        return "withheld-" + keyed_digest(local_key(), text.encode(errors="replace")).partition(":")[2]

    def _detail(self, detail: SpanDetail) -> None:
        attributes = detail.attributes
        if detail.withheld:
            detail.withheld = _with_safe_keys(detail.withheld)
        if not self.keeps_all(attributes):
            if "http.route" in attributes:
                _mask_route_parameters(attributes)
            _add_query_summary(attributes)
            needs_capture = vocabulary.REASON in attributes and span_reason_needs_capture(attributes)
            trust_shapes = attributes.get(vocabulary.SHAPES_NAME_FIELDS) is True
            redacted = self.attributes(attributes, _REASON if needs_capture else (), trust_shapes=trust_shapes)
            detail.attributes, detail.captured = redacted.kept, redacted.captured
            detail.withheld = _withheld(detail.withheld, redacted)
        if detail.message:
            redacted = self.attributes({STATUS_MESSAGE: detail.message})
            detail.message = redacted.kept.get(STATUS_MESSAGE, "")
            detail.captured += redacted.captured
            detail.withheld = _withheld(detail.withheld, redacted)
        for event in detail.events or ():
            event.name = _event_name(event.name)
            self._event_or_link(event)
        for link in detail.links or ():
            self._event_or_link(link)

    def _event_or_link(self, part: Event | Link) -> None:
        if part.withheld:
            part.withheld = _with_safe_keys(part.withheld)
        if not self.keeps_all(part.attributes):
            needs_capture = isinstance(part, Link) or event_reason_needs_capture(part)
            redacted = self.attributes(part.attributes, _REASON if needs_capture else ())
            part.attributes, part.captured = redacted.kept, redacted.captured
            part.withheld = _withheld(part.withheld, redacted)

    def _text_ids(self, span: Span) -> None:
        safe = self.identifier
        span.trace_id, span.span_id, span.part = safe(span.trace_id), safe(span.span_id), safe(span.part)
        span.parent_id, span.service = span.parent_id and safe(span.parent_id), span.service and _label(span.service)

    def _server(self, server: str) -> str:
        name = server_name(server)
        if name != server:
            return server.removesuffix(name) + self.identifier(name)
        # The author chose this id, and the Catalog finds the server's config by it, so an address in it stays.
        return server if self.is_plain(server) or names.without_secrets(server) == server else self.identifier(server)

    def _facts(self, facts: list[Fact], attributes: dict[str, Any]) -> None:
        for fact in facts:
            if not self.plain_words.issuperset((fact.server, fact.tool, fact.remote, fact.ref)):
                fact.server = fact.server and self._server(fact.server)
                fact.ref = fact.ref and self.identifier(fact.ref)
                fact.tool = fact.tool and _tool_name(fact.tool)
                fact.remote = fact.remote and _tool_name(fact.remote)
            if fact.details:
                if "reason" in fact.details and fact.at is None and span_reason_needs_capture(attributes):
                    set_reason_apart(fact)
                fact.details = self._details(fact.details)
            if fact.captured_reason:
                is_wanted = "payloads" in self.settings.capture
                fact.captured_reason = scrub(fact.captured_reason[:_LONGEST_ADVICE]) if is_wanted else None
            if fact.diagnosis:
                fact.diagnosis = safe_diagnosis(fact.diagnosis)
            if fact.warnings or fact.names:
                fact.warnings = tuple(map(safe_diagnosis, fact.warnings))
                fact.names = tuple(map(_label, fact.names))

    def _details(self, details: dict[str, Any]) -> dict[str, Any]:
        plain = self.plain_words
        return {
            key: value if type(value) is str and value in plain and key != "run_name" else self._safe_detail(key, value)
            for key, value in details.items()
        }

    def _safe_detail(self, key: str, value: Any) -> Any:
        if type(value) is str:
            if key == "run_name":
                return _span_name(value)
            if self.is_plain(value):
                return value
            return _label(value if key != "endpoint" or "://" in value else safe_url(value))
        if type(value) is list or type(value) is tuple:
            return [self._safe_detail(key, each) for each in value]
        return self._details(value) if type(value) is dict else value
