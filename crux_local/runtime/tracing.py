"""Runs and their steps as OpenTelemetry spans. Outside text gets onto a span only here, under capture."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import lru_cache
from secrets import token_hex
from types import TracebackType
from typing import Any, Self

import msgspec
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import StatusCode, TracerProvider
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from crux_local.privacy.secrets import scrub, scrub_value
from crux_local.privacy.settings import NO_CAPTURE, Capture
from crux_local.privacy.shapes import result_shape, shape
from crux_local.runs import vocabulary
from crux_local.runs.advice import CANCELLED
from crux_local.runs.diagnosis import Diagnosis, Phase
from crux_local.runtime.failure import Failure, unexpected

_PRIMITIVES: dict[Phase, str] = {
    "connect": vocabulary.CONNECT,
    "discover": vocabulary.DISCOVER,
    "call": vocabulary.CALL,
    "policy": vocabulary.POLICY,
    "approval": vocabulary.APPROVAL,
    "cleanup": vocabulary.CLEANUP,
}
_LONGEST_DETAIL = 4000
_CANCELLED = Failure.from_advice(
    CANCELLED.with_summary("it was cancelled before it finished"), exception="CancelledError"
)


class StepPrivacy(msgspec.Struct, frozen=True):
    """What a server's steps may keep, and the configured values to mask in it."""

    capture: Capture = NO_CAPTURE
    private_values: frozenset[str] = frozenset()
    # It returns the last lines of a child's stderr, scrubbed. The default, `str`, returns an empty string.
    stderr: Callable[[], str] = str

    def scrubbed(self, text: str) -> str:
        return scrub(text, self.private_values)[:_LONGEST_DETAIL]


class TracedRun:
    """A run that is being recorded. Its span is a child of `parent`, or else of the application's current span."""

    def __init__(
        self,
        name: str,
        provider: TracerProvider | None = None,
        capture: Capture = NO_CAPTURE,
        attributes: Mapping[str, Any] | None = None,
        started: int | None = None,
        parent: Context | None = None,
    ):
        self.id = f"run_{token_hex(12)}"
        self.name = name
        self.capture = capture
        # When false, a step that is cancelled leaves no span, and so says nothing against its server.
        self.keeps_cancelled_steps = True
        self.tracer = _tracer(provider or trace.get_tracer_provider())
        identity = {"crux.run.id": self.id, "crux.run.root_primitive": "run"}
        # The span that was current when the run began.
        self.outer_span = trace.get_current_span()
        self.root = self.tracer.start_span(
            name, parent, attributes={**identity, **(attributes or {})}, start_time=started
        )

    def step(
        self,
        phase: Phase,
        attributes: Mapping[str, Any],
        privacy: StepPrivacy,
        name: str = "",
        started: int | None = None,
    ) -> "TracedStep":
        step = TracedStep(self, phase, privacy, name, started)
        step.set(attributes)
        return step

    def request(
        self, method: str, attributes: Mapping[str, Any], privacy: StepPrivacy, started: int | None = None
    ) -> "TracedStep":
        """A span for a request that belongs to no phase, such as `resources/read`."""
        span = TracedStep(self, None, privacy, method, started)
        span.set({"mcp.method.name": method, **attributes})
        return span

    def suspend(self) -> None:
        self.root.set_attributes({"crux.run.suspended": True, "crux.run.suspend_reason": "approval"})

    def record_exception(self, error: BaseException, privacy: StepPrivacy) -> None:
        """For the exception that is ending the run. Its class and HTTP status are safe to keep; its message is not."""
        self.root.set_attribute("error.type", type(error).__name__)
        # An exception's attributes and `__str__` are the application's code. An error there must not lose the run.
        with suppress(Exception):
            status = _find_http_status(error)
            if status is not None:
                self.root.set_attribute("http.response.status_code", status)
            if "errors" in self.capture and str(error):
                self.root.set_attribute("exception.message", privacy.scrubbed(str(error)))

    def end(self, failure: str | None = None, at: int | None = None) -> None:
        """`failure` must be safe to keep: a diagnosis's summary or an exception's class."""
        self.root.set_status(StatusCode.OK if failure is None else StatusCode.ERROR, failure)
        self.root.end(at)


class TracedStep:
    """A step that is being recorded. As a context manager it ends its span, and records an exception on it."""

    def __init__(self, run: TracedRun, phase: Phase | None, privacy: StepPrivacy, name: str, started: int | None):
        self.id = token_hex(8)
        self.phase = phase
        self.privacy = privacy
        self.capture = run.capture | privacy.capture
        self._run = run
        self._failed = False
        identity = {"crux.run.id": run.id, "crux.span.id": self.id}
        if phase is not None:
            primitive = _PRIMITIVES[phase]
            identity["crux.primitive.name"] = primitive
            identity["crux.primitive.family"] = primitive.partition(".")[0]
            name = name or f"crux.{primitive}"
        if phase in ("connect", "approval"):
            identity[vocabulary.RUN_NAME] = run.name
        if self.capture:
            identity[vocabulary.CAPTURE] = ",".join(sorted(self.capture))
        # A call stays under the span of the framework that made it, so that the two read as one step.
        current = trace.get_current_span()
        same_trace = current.get_span_context().trace_id == run.root.get_span_context().trace_id
        nested = phase == "call" and same_trace and current is not run.outer_span
        parent = trace.set_span_in_context(current if nested else run.root)
        self.span = run.tracer.start_span(name, parent, attributes=identity, start_time=started)

    def set(self, attributes: Mapping[str, Any]) -> None:
        self.span.set_attributes({key: value for key, value in attributes.items() if value is not None})

    def as_current(self) -> AbstractContextManager[object]:
        """Whatever is traced on the step's behalf, such as a server's side of a request, then belongs to its run."""
        return trace.use_span(self.span, record_exception=False, set_status_on_exception=False)

    def payload(self, key: str, shape_key: str, value: Any, schema: Any = None) -> None:
        """`schema` is the tool's input or output schema, which says what keys are fields and not data."""
        if not self.span.is_recording():
            return
        described = result_shape(value, schema) if key == vocabulary.RESULT else shape(value, schema)
        self.span.set_attributes({shape_key: described, vocabulary.SHAPES_NAME_FIELDS: True})
        if "payloads" in self.capture:
            # Nothing is dropped from arguments without a mask in its place, since they may be sent again.
            kept = _without_binary_and_meta(value) if key == vocabulary.RESULT else value
            self.span.set_attribute(key, as_json(scrub_value(kept, self.privacy.private_values)))

    def warn(self, warnings: Sequence[Diagnosis]) -> None:
        if warnings:
            self.span.set_attribute(vocabulary.WARNINGS, as_json(warnings))

    def fail(self, failure: Failure) -> Diagnosis:
        self._failed = True
        diagnosis = failure.diagnosis(self.phase or "call")
        if self.phase is None:
            self.set({"rpc.response.status_code": failure.evidence.get("rpc_code")})
        else:
            self.span.set_attribute(vocabulary.DIAGNOSIS, as_json(diagnosis))
        self.span.set_status(StatusCode.ERROR, diagnosis.summary)
        if "errors" in self.capture:
            detail = self.privacy.scrubbed(failure.detail)
            self.set({"exception.message": detail or None, vocabulary.STDERR: self.privacy.stderr() or None})
        return diagnosis

    def end(self, error: BaseException | None = None, at: int | None = None) -> None:
        was_cancelled = error is not None and not isinstance(error, Exception)
        if was_cancelled and not self._run.keeps_cancelled_steps:
            return
        if error is not None and not self._failed:
            self.fail(_CANCELLED if was_cancelled else _as_failure(error))
        if not self._failed:
            self.span.set_status(StatusCode.OK)
        self.span.end(at)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.end(error)


def trace_meta(context: Context | None = None) -> dict[str, Any]:
    """The `_meta` that puts a traced server's spans under the span of this context, or else the current span."""
    meta: dict[str, Any] = {}
    # The global propagator would also hand the application's baggage to the server.
    TraceContextTextMapPropagator().inject(meta, context)
    return meta


def as_json(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def _as_failure(error: BaseException) -> Failure:
    return error if isinstance(error, Failure) else unexpected("this step", error)


@lru_cache(maxsize=4)
def _tracer(provider: TracerProvider) -> trace.Tracer:
    return provider.get_tracer("crux_local.runtime")


def _without_binary_and_meta(value: Any) -> Any:
    """Even under capture, a result's `_meta` is dropped, and a binary part is kept only as its size."""
    if isinstance(value, list):
        return [_without_binary_and_meta(each) for each in value]
    if not isinstance(value, dict):
        return value
    kept = {key: _without_binary_and_meta(each) for key, each in value.items() if key != "_meta"}
    binary_key = "data" if value.get("type") in ("image", "audio") else "blob"
    if isinstance(kept.get(binary_key), str):
        kept[binary_key] = {"omitted": "binary", "encodedCharacters": len(kept[binary_key])}
    return kept


def _find_http_status(error: BaseException) -> int | None:
    """Looks where the SDKs of OpenAI, Anthropic and Google, and HTTP clients, keep the status."""
    status = getattr(error, "status_code", None)
    if status is None and hasattr(error, "response"):
        status = getattr(error, "code", None) or getattr(error.response, "status_code", None)
    return int(status) if isinstance(status, int) and 400 <= status < 600 else None
