"""Hands this process's own spans to the pipeline, whether or not `crux local` is running."""

import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanLimits, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace import Span as SdkSpan
from opentelemetry.sdk.trace.sampling import ALWAYS_ON
from opentelemetry.trace import StatusCode
from opentelemetry.util.types import Attributes

from crux_local.errors import CruxError
from crux_local.ingest.formats.validation import Receipt, checked_start_and_end
from crux_local.privacy.settings import PrivacySettings, parse_capture
from crux_local.runs.run import SILENCE_NS
from crux_local.runs.spans import Event, Origin, Report, Span, SpanDetail, SpanStatus
from crux_local.runs.vocabulary import CAPTURE, SESSION
from crux_local.store.database import StoreLocked, StoreUnavailable, open_for_writing

if TYPE_CHECKING:
    from crux_local.ingest.pipeline import Pipeline

logger = logging.getLogger(__name__)

BUFFERED_SPANS = 10_000
_FLUSH_SECONDS = 0.2
_SPANS_AT_ONCE = 500
_CLOSING_SECONDS = 10
# Most calls end sooner than this, and are then written only once.
_RUNNING_AFTER_NS = 300_000_000
_STATUSES: dict[StatusCode, SpanStatus] = {StatusCode.UNSET: "unset", StatusCode.OK: "ok", StatusCode.ERROR: "error"}


@dataclass(slots=True)
class _RunningSpan:
    """A span of a client's session that has not ended."""

    span: SdkSpan
    root_id: int
    # When the span is next to be reported as running, in Unix nanoseconds. None means never again.
    due: int | None
    reported_name: str | None = None


class Recorder(SpanProcessor):
    """Ending a span never waits for the database. While that is locked or full, spans wait in a bounded buffer.

    The spans of a client's session are also reported while they run, so that a call that hangs can be seen.
    """

    def __init__(self, pipeline: "Pipeline | Callable[[], Pipeline]", service: str = "crux") -> None:
        """A function that opens the pipeline is called when there are first spans to write."""
        self.dropped = 0
        # Why the latest write failed, until one succeeds.
        self._failure: StoreUnavailable | None = None
        self._pipeline = pipeline
        self._buffer: deque[ReadableSpan] = deque()
        self._running: dict[int, _RunningSpan] = {}
        self._flushing = threading.Lock()
        self._closing = threading.Event()
        # The OTEL_ variables of the user's own app must not sample our spans away, or cut a tool list short.
        unset = SpanLimits.UNSET
        limits = SpanLimits(max_span_attributes=unset, max_attribute_length=unset, max_span_attribute_length=unset)
        self.provider = TracerProvider(
            sampler=ALWAYS_ON, resource=Resource({"service.name": service}), shutdown_on_exit=False, span_limits=limits
        )
        self.provider.add_span_processor(self)
        self._thread = threading.Thread(target=self._run, name="crux-recorder", daemon=True)
        self._thread.start()

    @cached_property
    def pipeline(self) -> "Pipeline":
        return self._pipeline() if callable(self._pipeline) else self._pipeline

    @property
    def write_error(self) -> str | None:
        """Why spans are not being written at the moment."""
        failure = self._failure
        return str(failure) if failure else None

    def on_start(self, span: SdkSpan, parent_context: Context | None = None) -> None:
        span_id = span.get_span_context().span_id
        parent = self._running.get(span.parent.span_id) if span.parent else None
        if parent is not None or SESSION in (span.attributes or {}):
            root_id = parent.root_id if parent else span_id
            self._running[span_id] = _RunningSpan(span, root_id, due=time.time_ns() + _RUNNING_AFTER_NS)

    def on_end(self, span: ReadableSpan) -> None:
        if span.context is not None:
            self._running.pop(span.context.span_id, None)
        self._add_to_buffer(span)

    def _add_to_buffer(self, span: ReadableSpan) -> None:
        if len(self._buffer) < BUFFERED_SPANS:
            self._buffer.append(span)
        else:
            self.dropped += 1

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        with self._flushing:
            try:
                while self._buffer:
                    # Other threads append to the buffer meanwhile, so it cannot be iterated over.
                    count = min(len(self._buffer), _SPANS_AT_ONCE)
                    self._write([self._buffer[index] for index in range(count)])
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
        """Writes what is buffered, waiting a while for the write lock. Raises `CruxError` if it cannot."""
        deadline = time.monotonic() + _CLOSING_SECONDS
        while not self.force_flush():
            if time.monotonic() > deadline or not isinstance(self._failure, StoreLocked):
                raise CruxError(f"{len(self._buffer)} spans were not recorded: {self.write_error}")

    def _run(self) -> None:
        while not self._closing.wait(_FLUSH_SECONDS):
            self._report_running()
            self.force_flush()

    def _report_running(self) -> None:
        now = time.time_ns()
        for span_id, running in self._running.copy().items():
            if running.root_id not in self._running:
                # The span was abandoned, and its run has ended without it.
                self._running.pop(span_id, None)
                continue
            is_renamed = running.reported_name not in (None, running.span.name)
            if is_renamed or (running.due is not None and now >= running.due):
                # A root is reported again and again, or a quiet session would be taken for a dead one.
                running.due = now + SILENCE_NS // 2 if span_id == running.root_id else None
                running.reported_name = running.span.name
                self._add_to_buffer(_snapshot(running.span))

    def _write(self, spans: list[ReadableSpan]) -> None:
        """Writes the first spans of the buffer, and then takes them out of it."""
        by_capture: dict[object, list[ReadableSpan]] = defaultdict(list)
        for span in spans:
            by_capture[(span.attributes or {}).get(CAPTURE, "")].append(span)
        for kinds, group in by_capture.items():
            try:
                self.pipeline.reports(partial(_reports, group), also=parse_capture(str(kinds))).result()
            except StoreUnavailable:
                raise
            except Exception as error:
                # Trying these again would fail again, and keep every later span from being recorded.
                self.dropped += len(group)
                logger.warning("%d spans were not recorded: writing them raised %s", len(group), type(error).__name__)
        for _ in spans:
            self._buffer.popleft()


@contextmanager
def recorder(db: Path, privacy: PrivacySettings, service: str = "crux", *, lazy: bool = False) -> Iterator[Recorder]:
    """A recorder with a pipeline of its own. If `lazy`, a database that cannot be opened only sets `write_error`."""
    with closing(_open_pipeline(db, privacy, lazy=lazy)) as pipeline, _closing(Recorder(pipeline, service)) as active:
        yield active


@contextmanager
def recording(db: Path, privacy: PrivacySettings) -> Iterator[TracerProvider]:
    """A tracer provider whose spans are all in the database once the block ends.

    The pipeline is opened only for the first spans, so that a command can start its servers before importing it.
    That import could be timed as part of a tool call, so whatever makes calls uses `recorder`.
    """
    # A database that cannot be used is still reported before any work is done.
    open_for_writing(db).close()
    with ExitStack() as opened:

        def open_pipeline() -> "Pipeline":
            return opened.enter_context(closing(_open_pipeline(db, privacy, lazy=True)))

        with _closing(Recorder(open_pipeline)) as active:
            yield active.provider


def _open_pipeline(db: Path, privacy: PrivacySettings, *, lazy: bool) -> "Pipeline":
    from crux_local.ingest.pipeline import Pipeline

    return Pipeline(db, privacy, lazy=lazy)


@contextmanager
def _closing(active: Recorder) -> Iterator[Recorder]:
    """An error in the block is not hidden by a failure to write the last spans."""
    try:
        yield active
    except BaseException:
        with suppress(CruxError):
            active.close()
        raise
    active.close()


def _snapshot(span: SdkSpan) -> ReadableSpan:
    """A copy of a span that is still running, which its owner cannot change while it waits in the buffer."""
    return ReadableSpan(
        name=span.name,
        context=span.context,
        parent=span.parent,
        resource=span.resource,
        attributes=dict(span.attributes or {}),
        kind=span.kind,
        start_time=span.start_time,
    )


def _reports(spans: list[ReadableSpan], _receipt: Receipt) -> Iterator[Report]:
    origin = Origin("crux-local", _encodable_attributes(spans[0].resource.attributes))
    return (Report(_stored_span(span), _span_detail(span, origin)) for span in spans)


def _stored_span(span: ReadableSpan) -> Span:
    assert span.context is not None
    start, end = checked_start_and_end(span.start_time or 0, span.end_time or 0)
    stored = Span(
        trace_id=f"{span.context.trace_id:032x}",
        span_id=f"{span.context.span_id:016x}",
        parent_id=f"{span.parent.span_id:016x}" if span.parent else None,
        name=_encodable(span.name),
        start=start,
        end=end,
        status=_STATUSES[span.status.status_code],
    )
    if span.end_time is None:
        now = time.time_ns()
        stored.status = "running"
        stored.part = f"running-{now}"
        # A root's end says when its run was last known to be alive.
        stored.end = now if SESSION in (span.attributes or {}) else None
    return stored


def _span_detail(span: ReadableSpan, origin: Origin) -> SpanDetail:
    events = [
        Event(_encodable(event.name), event.timestamp, _encodable_attributes(event.attributes)) for event in span.events
    ]
    return SpanDetail(
        origin=origin,
        attributes=_encodable_attributes(span.attributes),
        # The SDK counts kinds from 0, and OTLP from 1.
        kind=span.kind.value + 1,
        message=_encodable(span.status.description or ""),
        events=events or None,
    )


def _encodable_attributes(attributes: Attributes) -> dict[str, Any]:
    return {_encodable(key): _encodable(value) for key, value in (attributes or {}).items()}


def _encodable(value: Any) -> Any:
    """A Python string can hold half a surrogate pair, which UTF-8 cannot."""
    if isinstance(value, str):
        return value if type(value) is str and value.isascii() else value.encode(errors="replace").decode()
    return [_encodable(item) for item in value] if isinstance(value, tuple) else value
