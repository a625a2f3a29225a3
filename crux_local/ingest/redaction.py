"""Applies the privacy rules to everything in a report, after it is interpreted and before it is written."""

from typing import Any

from msgspec.structs import replace

from crux_local.catalog.evidence import Discovery, Proof
from crux_local.home import local_key
from crux_local.privacy.attributes import LONGEST_PLAIN, Redactor
from crux_local.privacy.digests import keyed_digest
from crux_local.privacy.secrets import safe_url, scrub
from crux_local.privacy.settings import PrivacySettings
from crux_local.runs.diagnosis import Diagnosis
from crux_local.runs.spans import Clue, Fact, Origin, Report, Span, Withheld, server_name

_LONGEST_ADVICE = 2000


def _safe_evidence(evidence: dict[str, str | int]) -> dict[str, str | int]:
    return {
        scrub(name[:40]): scrub(v[:LONGEST_PLAIN]) if isinstance(v, str) else v
        for name, v in list(evidence.items())[:16]
    }


def safe_diagnosis(diagnosis: Diagnosis) -> Diagnosis:
    summary, fix = (scrub(text[:_LONGEST_ADVICE]) for text in (diagnosis.summary, diagnosis.fix))
    return replace(diagnosis, summary=summary, fix=fix, evidence=_safe_evidence(diagnosis.evidence))


class ReportRedactor(Redactor):
    def __init__(self, settings: PrivacySettings) -> None:
        super().__init__(settings.capture)

    def report(self, report: Report) -> None:
        span, detail, clean = report.span, report.detail, self._clean
        if not self.keeps_all(detail.attributes):
            detail.attributes, detail.withheld = self._kept(detail.attributes, detail.withheld)
        if detail.message:
            kept, detail.withheld = self._kept({"status.message": detail.message}, detail.withheld)
            detail.message = kept.get("status.message", "")
        for event in detail.events or ():
            event.name = self.name(event.name)
            if not self.keeps_all(event.attributes):
                event.attributes, event.withheld = self._kept(event.attributes, event.withheld)
        if span.name not in clean:
            span.name = self.name(span.name)
        if report.run_id and not (report.run_id in clean and span.key in clean):
            report.run_id, span.key = self.identifier(report.run_id), self.identifier(span.key)
        if report.has_text_ids:
            self._text_ids(span)
        for fact in span.facts or ():
            self._fact(fact)
        if span.model and span.model.model not in clean:
            span.model.model = self.name(span.model.model or "")
        if span.prompt:
            span.prompt = self.name(span.prompt)
        if span.clue and span.clue.evidence:
            span.clue = Clue(span.clue.cause, _safe_evidence(span.clue.evidence))

    def origin(self, origin: Origin) -> None:
        origin.scope = self.name(origin.scope)
        origin.resource, origin.withheld = self._kept(origin.resource, origin.withheld)

    def discovery(self, discovery: Discovery) -> Discovery:
        outcome = discovery.outcome
        outcome = replace(
            outcome,
            fingerprint=outcome.fingerprint and self.identifier(outcome.fingerprint),
            diagnosis=outcome.diagnosis and safe_diagnosis(outcome.diagnosis),
            warnings=tuple(map(safe_diagnosis, outcome.warnings)),
            connection=self._details(outcome.connection),
            prompt=outcome.prompt and self.name(outcome.prompt),
        )
        return Discovery(self._server(discovery.server), discovery.at, self.identifier(discovery.attempt), outcome)

    def proof(self, proof: Proof) -> Proof:
        names = (proof.remote, proof.tool, proof.list_fingerprint, proof.input_fingerprint, proof.output_fingerprint)
        return Proof(self._server(proof.server), *map(self.name, names))

    def identifier(self, text: str) -> str:
        """Masking would make different ids equal, so one that looks like a secret is replaced by a digest."""
        if text in self._clean or self.name(text) == text:
            return text
        return "withheld-" + keyed_digest(local_key(), text.encode(errors="replace")).partition(":")[2]

    def _kept(
        self, attributes: dict[str, Any], already: dict[str, Withheld] | None
    ) -> tuple[dict[str, Any], dict[str, Withheld] | None]:
        kept, withheld = self.attributes(attributes)
        if withheld is None:
            return kept, already
        return kept, (already or {}) | {key: Withheld(*why) for key, why in withheld.items()}

    def _text_ids(self, span: Span) -> None:
        safe = self.identifier
        span.trace_id, span.span_id, span.part = safe(span.trace_id), safe(span.span_id), safe(span.part)
        span.parent_id, span.service = span.parent_id and safe(span.parent_id), span.service and self.name(span.service)

    def _server(self, server: str) -> str:
        plain = server_name(server)
        return self.identifier(server) if plain is server else server.removesuffix(plain) + self.identifier(plain)

    def _fact(self, fact: Fact) -> None:
        name = self.name
        if not self._clean.issuperset((fact.server, fact.tool, fact.remote, fact.ref)):
            fact.server, fact.ref = fact.server and self._server(fact.server), fact.ref and self.identifier(fact.ref)
            fact.tool, fact.remote = fact.tool and name(fact.tool), fact.remote and name(fact.remote)
        if fact.details:
            fact.details = self._details(fact.details)
        if fact.diagnosis:
            fact.diagnosis = safe_diagnosis(fact.diagnosis)
        if fact.warnings or fact.names:
            fact.warnings, fact.names = (tuple(map(safe_diagnosis, fact.warnings)), tuple(map(name, fact.names)))

    def _details(self, details: dict[str, Any]) -> dict[str, Any]:
        return {key: self._detail(key, value) for key, value in details.items()}

    def _detail(self, key: str, value: Any) -> Any:
        if type(value) is str:
            return self.name(value if key != "endpoint" or "://" in value else safe_url(value))
        if type(value) is list or type(value) is tuple:
            return [self._detail(key, each) for each in value]
        return self._details(value) if type(value) is dict else value
