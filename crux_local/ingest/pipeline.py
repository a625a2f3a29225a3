"""Decode, interpret, redact, write. All of it runs on the writer's thread, inside the transaction."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from crux_local.ingest.dialects import interpret
from crux_local.ingest.dialects.reading import Findings, text
from crux_local.ingest.filing import catch_up, file_reports
from crux_local.ingest.redaction import ReportRedactor
from crux_local.ingest.wires import crux_array, crux_index, crux_records, otlp_json, otlp_protobuf
from crux_local.ingest.wires.common import BadSpan, Receipt, refusing
from crux_local.privacy.capture import NO_CAPTURE, Capture
from crux_local.privacy.settings import DEFAULT_PRIVACY, PrivacySettings
from crux_local.runs.spans import Origin, Report
from crux_local.store import evidence, listings
from crux_local.store.database import Connection
from crux_local.store.writer import Writer

Encoding = Literal["protobuf", "json"]
# A large request is worked through in pieces, so that its spans are never all in memory.
_SPANS_AT_ONCE = 2000
# One stage over some spans, then the next, keeps both the stage's code and the spans in the processor's caches.
_SPANS_A_PASS = 100


class Disposition(Struct, rename="camel", omit_defaults=True):
    index: int
    record_id: str
    outcome: Literal["accepted", "rejected"]
    code: str
    retryable: bool
    message: str | None = None

    def conflict(self) -> None:
        self.outcome, self.code = "rejected", "record_id_conflict"
        self.message = "a different record with this id was stored before"


def _process_of(resource: dict[str, Any]) -> str | None:
    instance, pid = text(resource.get("service.instance.id")), resource.get("process.pid")
    if instance is None and pid is None:
        return None
    # Forked workers share an instance id, and containers share pids.
    host = resource.get("container.id") or resource.get("host.name") or ""
    return f"{instance or (resource.get('service.name'), host)}:{pid or ''}"


class _Sender:
    """The origin of the latest report, which the next one nearly always shares."""

    def __init__(self, redactor: ReportRedactor) -> None:
        self._redactor = redactor
        self.origin: Origin | None = None
        self.service: str | None = None
        self.process: str | None = None

    def change_to(self, origin: Origin) -> None:
        process = _process_of(origin.resource)
        self._redactor.origin(origin)
        self.origin, self.process = origin, process and self._redactor.identifier(process)
        self.service = text(origin.resource.get("service.name"))


def _interpreted(reports: list[Report], sender: _Sender, findings: Findings, receipt: Receipt) -> list[Report]:
    understood: list[Report] = []
    for report in reports:
        if report.detail.origin is not sender.origin:
            sender.change_to(report.detail.origin)
        report.span.service, report.process = sender.service, sender.process
        try:
            if read := interpret(report, findings):
                understood += read
                receipt.spans += 1
        except BadSpan as why:
            receipt.reject(why)
    return understood


class Pipeline:
    def __init__(self, path: Path, privacy: PrivacySettings = DEFAULT_PRIVACY) -> None:
        # Any thread may assign other settings. They apply from the next request on.
        self.privacy = privacy
        self._redactor = cache(ReportRedactor)
        # Redacted and yet to be filed. Only the writer's thread touches it.
        self._ready: list[Report] = []
        self.writer = Writer(path, catch_up, self._filing_together)

    def close(self) -> None:
        self.writer.close()

    def traces(self, body: bytes, encoding: Encoding) -> Future[Receipt]:
        """OTLP, or Crux's JSON array."""
        is_array = body[:64].lstrip(b" \t\r\n\xef\xbb\xbf").startswith(b"[")
        wire = otlp_protobuf if encoding == "protobuf" else crux_array if is_array else otlp_json
        return self.reports(lambda receipt: wire.decode(body, receipt), len(body))

    def reports(
        self, make: Callable[[Receipt], Iterable[Report]], size: int = 0, also: Capture = NO_CAPTURE
    ) -> Future[Receipt]:
        """`make` may be called twice. `also` is captured on top of the pipeline's own setting."""

        def work(db: Connection) -> Receipt:
            receipt = Receipt()
            self._take(db, make(receipt), receipt, self._redactor(self.privacy.also_capturing(also)))
            return receipt

        return self.writer.submit(work, size)

    def records(self, batch: crux_records.Batch, size: int) -> Future[list[Disposition]]:
        def work(db: Connection) -> list[Disposition]:
            origin, dispositions = Origin(), []

            def accepted() -> Iterable[Report]:
                for index, encoded in enumerate(batch.records):
                    try:
                        report = crux_records.report_of(encoded, origin)
                    except crux_records.Rejected as why:
                        dispositions.append(Disposition(index, why.record_id, "rejected", why.code, False, why.message))
                    else:
                        dispositions.append(Disposition(index, report.span.part, "accepted", "accepted", False))
                        report.on_conflict = dispositions[-1].conflict
                        yield report

            self._take(db, accepted(), Receipt(), self._redactor(self.privacy))
            return dispositions

        return self.writer.submit(work, size)

    def index_update(self, body: bytes) -> Future[None]:
        def work(db: Connection) -> None:
            update, findings = crux_index.decode_update(body), Findings()
            server = update.authored_id or evidence.server_for_safe_id(db, update.safe_id)
            with refusing("the update"):
                listing = crux_index.listing_of(update)
                discovery = crux_index.discovery_of(update, server, listing)
            discovery.outcome = replace(discovery.outcome, listing=findings.add_listing(listing))
            findings.discoveries.append(discovery)
            _keep(db, findings, self._redactor(self.privacy))

        return self.writer.submit(work, len(body))

    def _take(self, db: Connection, reports: Iterable[Report], receipt: Receipt, redactor: ReportRedactor) -> None:
        findings, sender, remaining = Findings(), _Sender(redactor), iter(reports)
        while piece := list(islice(remaining, _SPANS_A_PASS)):
            understood = _interpreted(piece, sender, findings, receipt)
            for report in understood:
                redactor.report(report)
            self._ready += understood
            if len(self._ready) >= _SPANS_AT_ONCE:
                _keep(db, findings, redactor)
                self._file(db)
                self.writer.give_way()
        _keep(db, findings, redactor)

    def _file(self, db: Connection) -> None:
        if self._ready:
            file_reports(db, self._ready)
            self._ready.clear()

    @contextmanager
    def _filing_together(self, db: Connection) -> Iterator[None]:
        """Filing has a fixed cost, which small requests that share a commit can share too."""
        try:
            yield
            self._file(db)
        finally:
            self._ready.clear()


def _keep(db: Connection, findings: Findings, redactor: ReportRedactor) -> None:
    """Moves what was found into the database."""
    for packed in findings.listings.values():
        listings.save(db, packed)
    discoveries = [(evidence.NO_RUN, redactor.discovery(each)) for each in findings.discoveries]
    proofs = {(evidence.NO_RUN, redactor.proof(proof)): at for proof, at in findings.proofs.items()}
    evidence.save(db, discoveries, proofs)
    findings.listings, findings.discoveries, findings.proofs = {}, [], {}
