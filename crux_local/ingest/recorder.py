"""Hands this process's own spans to the pipeline, whether or not `crux local` is running."""

import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanLimits, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_ON
from opentelemetry.trace import StatusCode
from opentelemetry.util.types import Attributes

from crux_local.errors import CruxError
from crux_local.ingest.formats.validation import Receipt, new_span
from crux_local.ingest.pipeline import Pipeline
from crux_local.privacy.settings import PrivacySettings, parse_capture
from crux_local.runs.run import SILENCE_NS
from crux_local.runs.spans import Event, Origin, Report, SpanDetail, SpanStatus
from crux_local.runs.vocabulary import CAPTURE, SESSION
from crux_local.store.database import StoreLocked, StoreUnavailable

logger = logging.getLogger(__name__)

BUFFERED_SPANS = 10_000
_FLUSH_SECONDS = 0.2
_SPANS_AT_ONCE = 500
_CLOSING_SECONDS = 10
# Most calls end sooner than this, and are then written only once.
_RUNNING_AFTER_NS = 300_000_000
_STATUSES: dict[StatusCode, SpanStatus] = {StatusCode.UNSET: "unset", StatusCode.OK: "ok", StatusCode.ERROR: "error"}


def _encodable(value: Any) -> Any:
    """A Python string can hold half a surrogate pair, which UTF-8 cannot."""
    if isinstance(value, str):
        return value if type(value) is str and value.isascii() else value.encode(errors="replace").decode()
    return [_encodable(each) for each in value] if isinstance(value, tuple) else value


def _plain(attributes: Attributes) -> dict[str, Any]:
    return {_encodable(key): _encodable(value) for key, value in (attributes or {}).items()}


def _reports(spans: list[ReadableSpan], _receipt: Receipt) -> Iterator[Report]:
    origin = Origin("crux-local", _plain(spans[0].resource.attributes))
    for span in spans:
        assert span.context is not None
        parent_id = f"{span.parent.span_id:016x}" if span.parent else None
        head = new_span(
            f"{span.context.trace_id:032x}", f"{span.context.span_id:016x}", parent_id, _encodable(span.name),
            span.start_time or 0, span.end_time or 0, _STATUSES[span.status.status_code],
        )  # fmt: skip
        if span.end_time is None:
            now = time.time_ns()
            head.status, head.part = "running", f"running-{now}"
            # A root's end says when its run was last known to be alive.
            head.end = now if SESSION in (span.attributes or {}) else None
        events = [Event(_encodable(event.name), event.timestamp, _plain(event.attributes)) for event in span.events]
        message = _encodable(span.status.description or "")
        yield Report(head, SpanDetail(origin, _plain(span.attributes), span.kind.value + 1, message, events or None))


@dataclass(slots=True)
class _OpenSpan:
    """A span of a client's session that has not ended."""

    span: Span
    root_id: int
    # When it is next reported as running, in Unix nanoseconds. None for never.
    due: int | None
    reported_name: str | None = None


def _snapshot(span: Span) -> ReadableSpan:
    return ReadableSpan(
        name=span.name,
        context=span.context,
        parent=span.parent,
        resource=span.resource,
        attributes=dict(span.attributes or {}),
        kind=span.kind,
        start_time=span.start_time,
    )


class Recorder(SpanProcessor):
    """Ending a span never waits for the database. While that is locked or full, spans wait in a bounded buffer.

    The spans of a client's session are also reported while they run, so that a call that hangs can be seen.
    """

    def __init__(self, pipeline: Pipeline, service: str = "crux") -> None:
        self.dropped = 0
        # Why the latest write failed, until one succeeds.
        self._failure: StoreUnavailable | None = None
        self.pipeline = pipeline
        self._buffer: deque[ReadableSpan] = deque()
        self._open: dict[int, _OpenSpan] = {}
        self._flushing = threading.Lock()
        self._closing = threading.Event()
        # The OTEL_ variables of the user's own app must not sample our evidence away, or cut a tool list short.
        unset = SpanLimits.UNSET
        limits = SpanLimits(max_span_attributes=unset, max_attribute_length=unset, max_span_attribute_length=unset)
        self.provider = TracerProvider(ALWAYS_ON, Resource({"service.name": service}), False, span_limits=limits)
        self.provider.add_span_processor(self)
        self._thread = threading.Thread(target=self._run, name="crux-recorder", daemon=True)
        self._thread.start()

    @property
    def trouble(self) -> str | None:
        failure = self._failure
        return str(failure) if failure else None

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        span_id = span.get_span_context().span_id
        parent = self._open.get(span.parent.span_id) if span.parent else None
        if parent is not None or SESSION in (span.attributes or {}):
            root_id = parent.root_id if parent else span_id
            self._open[span_id] = _OpenSpan(span, root_id, due=time.time_ns() + _RUNNING_AFTER_NS)

    def on_end(self, span: ReadableSpan) -> None:
        if span.context is not None:
            self._open.pop(span.context.span_id, None)
        self._keep(span)

    def _keep(self, span: ReadableSpan) -> None:
        if len(self._buffer) < BUFFERED_SPANS:
            self._buffer.append(span)
        else:
            self.dropped += 1

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        with self._flushing:
            try:
                while self._buffer:
                    self._write([self._buffer[n] for n in range(min(len(self._buffer), _SPANS_AT_ONCE))])
            except StoreUnavailable as error:
                self._failure = error
            else:
                self._failure = None
        return self._failure is None

    def close(self) -> None:
        """Raises `CruxError` if some spans could not be written."""
        self._closing.set()
        self._thread.join()
        self.drain()

    def drain(self) -> None:
        """Writes what is buffered, waiting a while for a lock. Raises `CruxError` if that cannot be done."""
        deadline = time.monotonic() + _CLOSING_SECONDS
        while not self.force_flush():
            if time.monotonic() > deadline or not isinstance(self._failure, StoreLocked):
                raise CruxError(f"{len(self._buffer)} spans were not recorded: {self.trouble}")

    def _run(self) -> None:
        while not self._closing.wait(_FLUSH_SECONDS):
            self._report_running()
            self.force_flush()

    def _report_running(self) -> None:
        now = time.time_ns()
        for span_id, each in self._open.copy().items():
            if each.root_id not in self._open:
                # It was abandoned, and its run has ended without it.
                self._open.pop(span_id, None)
                continue
            is_renamed = each.reported_name not in (None, each.span.name)
            if is_renamed or (each.due is not None and now >= each.due):
                # A root is reported again and again, or a quiet session would be taken for one that has died.
                each.due = now + SILENCE_NS // 2 if span_id == each.root_id else None
                each.reported_name = each.span.name
                self._keep(_snapshot(each.span))

    def _write(self, spans: list[ReadableSpan]) -> None:
        by_capture: dict[object, list[ReadableSpan]] = defaultdict(list)
        for span in spans:
            by_capture[(span.attributes or {}).get(CAPTURE, "")].append(span)
        for kinds, alike in by_capture.items():
            try:
                self.pipeline.reports(partial(_reports, alike), also=parse_capture(str(kinds))).result()
            except StoreUnavailable:
                raise
            except Exception as error:
                # Trying these again would fail again, and keep every later span from being recorded.
                self.dropped += len(alike)
                logger.warning("%d spans were not recorded: writing them raised %s", len(alike), type(error).__name__)
        for _ in spans:
            self._buffer.popleft()


@contextmanager
def recorder(db: Path, privacy: PrivacySettings, service: str = "crux", *, lazy: bool = False) -> Iterator[Recorder]:
    """One that is `lazy` starts even if the database cannot be opened, and has that as its `trouble`."""
    with closing(Pipeline(db, privacy, lazy=lazy)) as pipeline:
        active = Recorder(pipeline, service)
        try:
            yield active
        except BaseException:
            with suppress(CruxError):
                active.close()
            raise
        active.close()


@contextmanager
def recording(db: Path, privacy: PrivacySettings) -> Iterator[TracerProvider]:
    with recorder(db, privacy) as active:
        yield active.provider
