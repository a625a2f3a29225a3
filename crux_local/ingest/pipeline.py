"""Takes each request through decoding, interpreting, redacting and writing.

All four run on the writer's thread, and only the last holds the write lock.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

from msgspec.structs import replace

from crux_local.ingest.catalog_updates import CatalogUpdates
from crux_local.ingest.formats import crux_array, crux_index, crux_records
from crux_local.ingest.formats.crux_records import CruxDisposition, CruxRecordBatch
from crux_local.ingest.formats.validation import BadSpan, Receipt
from crux_local.ingest.instrumentations import interpret
from crux_local.ingest.instrumentations.values import as_text
from crux_local.ingest.redaction import ReportRedactor
from crux_local.ingest.storing import catch_up, store_reports
from crux_local.limits import MIB, REQUEST_RUN_SPANS
from crux_local.paths import local_key
from crux_local.privacy.digests import value_digest
from crux_local.privacy.settings import DEFAULT_PRIVACY, NO_CAPTURE, Capture, PrivacySettings
from crux_local.runs.spans import Origin, Report, size_in_run
from crux_local.store.database import Connection
from crux_local.store.writer import Writer

Encoding = Literal["protobuf", "json"]
# Gives the reports of one request, and notes on the receipt any span that it rejects.
DecodeReports = Callable[[Receipt], Iterable[Report]]

# A large request is written in batches of about this size, so that its spans are never all in memory.
_BATCH_SPANS = 2000
_BATCH_BYTES = MIB
_HEAVY_BATCH_BYTES = 2 * MIB


class Pipeline:
    """Each method queues a request, and returns a future that is done once all of the request is committed.

    A pipeline that is `lazy` starts even if the database cannot be opened. Each write then tries again.
    """

    def __init__(self, path: Path, privacy: PrivacySettings = DEFAULT_PRIVACY, *, lazy: bool = False) -> None:
        # Any thread may assign other settings. They apply from the next request on.
        self.privacy = privacy
        self._redactor_for = cache(ReportRedactor)
        self.writer = Writer(path, catch_up, lazy=lazy)

    def close(self) -> None:
        self.writer.close()

    def traces(self, body: bytes, encoding: Encoding) -> Future[Receipt]:
        """Takes OTLP, or Crux's JSON array."""
        # Protobuf takes 4 MB of memory, which a process that records only its own spans can do without.
        from crux_local.ingest.formats import otlp_json, otlp_protobuf

        if encoding == "protobuf":
            decode = otlp_protobuf.decode
        elif body[:64].lstrip(b" \t\r\n\xef\xbb\xbf").startswith(b"["):
            decode = crux_array.decode
        else:
            decode = otlp_json.decode
        return self.reports(partial(decode, body), len(body))

    def reports(self, decode: DecodeReports, size: int = 0, also: Capture = NO_CAPTURE) -> Future[Receipt]:
        """`size` is that of the request, in bytes. `also` is captured on top of the pipeline's own setting."""
        request = _RequestBatcher(self._redactor_for(self.privacy.also_capturing(also)))
        return self.writer.submit_batches(request.batches(decode), request.receipt, size)

    def records(self, batch: CruxRecordBatch, size: int) -> Future[list[CruxDisposition]]:
        dispositions: list[CruxDisposition] = []
        request = _RequestBatcher(self._redactor_for(self.privacy))
        batches = request.batches(lambda _receipt: crux_records.decode_records(batch, dispositions))
        return self.writer.submit_batches(batches, dispositions, size)

    def index_update(self, body: bytes) -> Future[None]:
        batches = _index_update_batches(body, self._redactor_for(self.privacy))
        return self.writer.submit_batches(batches, None, len(body))


@dataclass
class _RedactedBatch:
    """All or part of a request, ready to be written."""

    reports: list[Report]
    catalog: CatalogUpdates

    def joined(self, others: list["_RedactedBatch"]) -> "_RedactedBatch":
        """Storing a batch has a fixed cost, which small requests that share a commit can share too."""
        whole = _RedactedBatch([], CatalogUpdates())
        for batch in (self, *others):
            whole.reports += batch.reports
            whole.catalog.extend(batch.catalog)
        return whole

    def write(self, db: Connection) -> None:
        self.catalog.save(db)
        if self.reports:
            store_reports(db, self.reports)


class _RequestBatcher:
    """Turns the spans of one request into batches."""

    def __init__(self, redactor: ReportRedactor) -> None:
        self.receipt = Receipt()
        self._redactor = redactor
        self._catalog = CatalogUpdates()
        # How much of each run the request has brought, by the hash of the run's id. A request can have a million runs,
        # and a hash takes less memory than an id.
        self._run_sizes: dict[int, int] = {}
        # The origin of the latest report, which the next nearly always shares, and what was read from that origin.
        self._origin: Origin | None = None
        self._service: str | None = None
        self._process: str | None = None

    def batches(self, decode: DecodeReports) -> Iterator[_RedactedBatch]:
        decoded = iter(decode(self.receipt))
        while True:
            reports, weight = _decode_batch(decoded)
            is_last = len(reports) < _BATCH_SPANS and weight < _BATCH_BYTES
            reports = self._interpret(reports)
            self._redactor.redact_reports(reports)
            yield self._batch(reports)
            if is_last:
                return
            del reports
            if weight >= _HEAVY_BATCH_BYTES:
                # The writer holds each batch until it has the next. An empty batch lets it write and free this one.
                yield self._batch([])

    def _batch(self, reports: list[Report]) -> _RedactedBatch:
        return _RedactedBatch(reports, self._catalog.take_redacted(self._redactor))

    def _interpret(self, decoded: list[Report]) -> list[Report]:
        accepted: list[Report] = []
        on_conflict = partial(_reject_conflict, self.receipt)
        for report in decoded:
            if report.detail.origin is not self._origin:
                self._read_origin(report.detail.origin)
            report.span.service = self._service
            report.process = self._process
            if report.on_conflict is None:
                report.on_conflict = on_conflict
            try:
                interpreted = interpret(report, self._catalog)
                for each in interpreted:
                    self._count_towards_run(each)
            except BadSpan as error:
                self.receipt.reject(error)
                continue
            if interpreted:
                accepted += interpreted
                self.receipt.spans += 1
        return accepted

    def _read_origin(self, origin: Origin) -> None:
        process = _identify_process(origin.resource)
        self._redactor.redact_origin(origin)
        self._origin = origin
        self._service = as_text(origin.resource.get("service.name"))
        self._process = self._redactor.safe_id(process) if process else None

    def _count_towards_run(self, report: Report) -> None:
        """Raises `BadSpan` once the request has brought too much of one run."""
        run = hash(report.run_id or report.span.trace_id)
        size = self._run_sizes.get(run, 0) + size_in_run(report.span)
        self._run_sizes[run] = size
        if size > REQUEST_RUN_SPANS:
            raise BadSpan(
                f"the request has more than the limit of {REQUEST_RUN_SPANS:,} spans of one run, or half as many steps"
            )


def _decode_batch(decoded: Iterator[Report]) -> tuple[list[Report], int]:
    """Takes reports until they fill a batch. Returns them and their weight."""
    reports = []
    weight = 0
    for report in decoded:
        reports.append(report)
        weight += report.weight
        if len(reports) == _BATCH_SPANS or weight >= _BATCH_BYTES:
            break
    return reports, weight


def _reject_conflict(receipt: Receipt) -> None:
    receipt.spans -= 1
    receipt.reject("a different span with the same id was stored before")


def _identify_process(resource: dict[str, Any]) -> str | None:
    """An id for the sending process. It takes two parts, as forked workers share an instance and containers a pid."""
    instance = as_text(resource.get("service.instance.id"))
    pid = resource.get("process.pid")
    if instance is None:
        if pid is None:
            return None
        host = resource.get("container.id") or resource.get("host.name") or ""
        # A host's name is not stored, since a laptop is named after its owner.
        instance = value_digest(local_key(), f"{resource.get('service.name')} {host}")
    return f"{instance}:{pid or ''}"


def _index_update_batches(body: bytes, redactor: ReportRedactor) -> Iterator[_RedactedBatch]:
    update = crux_index.decode_update(body)
    catalog = CatalogUpdates()
    discovery = update.discovery
    discovery.outcome = replace(discovery.outcome, listing=catalog.add_listing(update.listing))
    if update.is_by_safe_id:
        catalog.discoveries_by_safe_id.append(discovery)
    else:
        catalog.discoveries.append(discovery)
    yield _RedactedBatch([], catalog.take_redacted(redactor))
