"""Decode, interpret, redact, write. All of it runs on the writer's thread, and only the last holds the write lock."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from crux_local.catalog.discoveries import CalledTool, Discovery
from crux_local.ingest.formats import crux_array, crux_index, crux_records
from crux_local.ingest.formats.validation import BadSpan, Receipt, refusing
from crux_local.ingest.instrumentations import interpret
from crux_local.ingest.instrumentations.reading import Findings, text
from crux_local.ingest.redaction import ReportRedactor
from crux_local.ingest.storing import catch_up, file_reports
from crux_local.limits import MIB, REQUEST_RUN_SPANS
from crux_local.paths import local_key
from crux_local.privacy.digests import value_digest
from crux_local.privacy.settings import DEFAULT_PRIVACY, NO_CAPTURE, Capture, PrivacySettings
from crux_local.runs.spans import Origin, Report
from crux_local.store import inference, listings
from crux_local.store.database import Connection
from crux_local.store.discoveries import NO_RUN, save, server_for_safe_id
from crux_local.store.listings import PackedListing
from crux_local.store.writer import Writer

Encoding = Literal["protobuf", "json"]
MakeReports = Callable[[Receipt], Iterable[Report]]
# A large request is written in batches of about this size, so that its spans are never all in memory.
_BATCH_SPANS = 2000
_BATCH_BYTES = MIB
_HEAVY_BATCH_BYTES = 2 * MIB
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
    # A host's name is not stored, since a laptop is named after its owner.
    place = value_digest(local_key(), f"{resource.get('service.name')} {host}")
    return f"{instance or place}:{pid or ''}"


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


@dataclass
class _Batch:
    """Redacted, and ready to be written."""

    reports: list[Report] = field(default_factory=list)
    listings: dict[str, PackedListing] = field(default_factory=dict)
    discoveries: list[Discovery] = field(default_factory=list)
    # Those whose server is known only as Crux's Project Index spells it.
    discoveries_by_safe_id: list[Discovery] = field(default_factory=list)
    called_tools: dict[CalledTool, int] = field(default_factory=dict)

    def take(self, findings: Findings, redactor: ReportRedactor) -> "_Batch":
        self.listings |= findings.listings
        self.discoveries += map(redactor.discovery, findings.discoveries)
        self.called_tools |= {redactor.called(called): at for called, at in findings.called_tools.items()}
        findings.listings, findings.discoveries, findings.called_tools = {}, [], {}
        return self

    def joined(self, others: list["_Batch"]) -> "_Batch":
        """Filing has a fixed cost, which small requests that share a commit can share too."""
        whole = _Batch()
        for batch in (self, *others):
            whole.reports += batch.reports
            whole.listings |= batch.listings
            whole.discoveries += batch.discoveries
            whole.discoveries_by_safe_id += batch.discoveries_by_safe_id
            whole.called_tools |= {
                called: max(at, whole.called_tools.get(called, 0)) for called, at in batch.called_tools.items()
            }
        return whole

    def write(self, db: Connection) -> None:
        for packed in self.listings.values():
            listings.save(db, packed)
        named = [replace(each, server=server_for_safe_id(db, each.server)) for each in self.discoveries_by_safe_id]
        discoveries = [(NO_RUN, each) for each in (*self.discoveries, *named)]
        save(db, discoveries, {(NO_RUN, called): at for called, at in self.called_tools.items()})
        if discoveries or self.called_tools:
            inference.infer_servers(db)
        if self.reports:
            file_reports(db, self.reports)


def _next_pass(reports: Iterator[Report]) -> tuple[list[Report], int]:
    """Some of the reports, and their weight."""
    taken, weight = [], 0
    for report in reports:
        taken.append(report)
        weight += report.weight
        if len(taken) == _SPANS_A_PASS or weight >= _BATCH_BYTES:
            break
    return taken, weight


def _note_conflict(receipt: Receipt) -> None:
    receipt.spans -= 1
    receipt.reject("a different span with the same id was stored before")


def _count_towards_run(reports: list[Report], run_sizes: dict[int, int]) -> None:
    """Raises `BadSpan` once a request has brought too much of one run."""
    for report in reports:
        # A hash takes less memory than an id, and a request can have a million.
        run = hash(report.run_id or report.span.trace_id)
        size = run_sizes[run] = run_sizes.get(run, 0) + (2 * len(report.span.facts or ()) or 1)
        if size > REQUEST_RUN_SPANS:
            raise BadSpan(
                f"the request has more than the limit of {REQUEST_RUN_SPANS:,} spans of one run, or half as many steps"
            )


def _interpreted(
    reports: list[Report], sender: _Sender, findings: Findings, receipt: Receipt, run_sizes: dict[int, int]
) -> list[Report]:
    understood: list[Report] = []
    on_conflict = partial(_note_conflict, receipt)
    for report in reports:
        if report.detail.origin is not sender.origin:
            sender.change_to(report.detail.origin)
        report.span.service, report.process = sender.service, sender.process
        report.on_conflict = report.on_conflict or on_conflict
        try:
            read = interpret(report, findings)
            _count_towards_run(read, run_sizes)
        except BadSpan as why:
            receipt.reject(why)
        else:
            understood += read
            receipt.spans += bool(read)
    return understood


def _redact(reports: list[Report], redactor: ReportRedactor) -> None:
    for report in reports:
        redactor.report(report)


def _batches(make: MakeReports, receipt: Receipt, redactor: ReportRedactor) -> Iterator[_Batch]:
    reports = iter(make(receipt))
    findings, sender = Findings(), _Sender(redactor)
    run_sizes: dict[int, int] = {}
    batch, batch_weight = _Batch(), 0
    while True:
        taken, weight = _next_pass(reports)
        if not taken:
            yield batch.take(findings, redactor)
            return
        taken = _interpreted(taken, sender, findings, receipt, run_sizes)
        _redact(taken, redactor)
        batch.reports += taken
        batch_weight += weight
        if len(batch.reports) >= _BATCH_SPANS or batch_weight >= _BATCH_BYTES:
            yield batch.take(findings, redactor)
            is_heavy = batch_weight >= _HEAVY_BATCH_BYTES
            batch, batch_weight = _Batch(), 0
            if is_heavy:
                # The writer holds each batch until it has the next. An empty one lets this one be written and freed.
                taken.clear()
                yield _Batch()


def _update_batch(body: bytes, redactor: ReportRedactor) -> Iterator[_Batch]:
    update, findings = crux_index.decode_update(body), Findings()
    with refusing("the update"):
        listing = crux_index.listing_of(update)
        discovery = crux_index.discovery_of(update, update.authored_id or update.safe_id, listing)
    discovery.outcome = replace(discovery.outcome, listing=findings.add_listing(listing))
    findings.discoveries.append(discovery)
    batch = _Batch().take(findings, redactor)
    if not update.authored_id:
        batch.discoveries_by_safe_id, batch.discoveries = batch.discoveries, []
    yield batch


class Pipeline:
    """One that is `lazy` starts even if the database cannot be opened. Each write then tries again."""

    def __init__(self, path: Path, privacy: PrivacySettings = DEFAULT_PRIVACY, *, lazy: bool = False) -> None:
        # Any thread may assign other settings. They apply from the next request on.
        self.privacy = privacy
        self._redactor = cache(ReportRedactor)
        self.writer = Writer(path, catch_up, lazy=lazy)

    def close(self) -> None:
        self.writer.close()

    def traces(self, body: bytes, encoding: Encoding) -> Future[Receipt]:
        """OTLP, or Crux's JSON array."""
        # Protobuf takes 4 MB of memory, which a process that records only its own spans can do without.
        from crux_local.ingest.formats import otlp_json, otlp_protobuf

        is_array = body[:64].lstrip(b" \t\r\n\xef\xbb\xbf").startswith(b"[")
        wire = otlp_protobuf if encoding == "protobuf" else crux_array if is_array else otlp_json
        return self.reports(lambda receipt: wire.decode(body, receipt), len(body))

    def reports(self, make: MakeReports, size: int = 0, also: Capture = NO_CAPTURE) -> Future[Receipt]:
        """`also` is captured on top of the pipeline's own setting."""
        receipt, redactor = Receipt(), self._redactor(self.privacy.also_capturing(also))
        return self.writer.submit_batches(_batches(make, receipt, redactor), receipt, size)

    def records(self, batch: crux_records.CruxRecordBatch, size: int) -> Future[list[Disposition]]:
        dispositions: list[Disposition] = []

        def accepted(_receipt: Receipt) -> Iterator[Report]:
            origin = Origin()
            for index, encoded in enumerate(batch.records):
                try:
                    report = crux_records.decode_record(encoded, origin)
                except crux_records.RecordRejected as why:
                    dispositions.append(Disposition(index, why.record_id, "rejected", why.code, False, why.message))
                else:
                    dispositions.append(Disposition(index, report.span.part, "accepted", "accepted", False))
                    report.on_conflict = dispositions[-1].conflict
                    yield report

        batches = _batches(accepted, Receipt(), self._redactor(self.privacy))
        return self.writer.submit_batches(batches, dispositions, size)

    def index_update(self, body: bytes) -> Future[None]:
        return self.writer.submit_batches(_update_batch(body, self._redactor(self.privacy)), None, len(body))
