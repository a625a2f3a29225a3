"""A span as it is stored: what a sender reported, and what that means for MCP.

These structs are part of the database format. Add fields at the end, with a default.
"""

from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct

from crux_local.privacy.withheld import WithheldValue
from crux_local.runs.diagnosis import Cause, Diagnosis, Phase
from crux_local.runs.vocabulary import AuthoredSettings

SpanStatus = Literal["unset", "ok", "error", "blocked", "suspended", "running", "expired"]
StepStatus = Literal["ok", "error", "blocked", "pending", "denied", "invalid", "running", "unknown"]
# OTLP, or either of the two JSON formats of Crux for TypeScript.
SpanFormat = Literal["otlp", "array", "records"]
# Which layer of an app traced a span.
#   `runtime`           a Crux runtime, whose span describes its step fully
#   `framework`         an agent framework, whose span of a call is around the request
#   `client`, `server`  an MCP SDK, on either side of a request
#   `chatter`           an MCP SDK, for traffic that is no step, such as a ping or a notification
#   `agent`             an agent framework, for a part of the agent's own work, which is no step either
Layer = Literal["runtime", "framework", "client", "server", "chatter", "agent"]

# Marks a name that a server gave itself, so that it can never be taken for an authored id.
REPORTED = "reported:"
# The key that stands for `SpanDetail.message` in `withheld` and `captured`.
STATUS_MESSAGE = "status.message"


class ErrorInfo(Struct, frozen=True, omit_defaults=True):
    """The cause of a failed span's error, and the facts about it that are safe to keep."""

    cause: Cause = "unknown"
    evidence: dict[str, str | int] = {}


class ListingRef(Struct, frozen=True, array_like=True):
    """Stands for a listing, which is stored apart and only once."""

    id: str
    # Equal for listings that differ in nothing that a model or a policy sees.
    signature: str
    scope: str
    complete: bool


class Fact(Struct, omit_defaults=True, gc=False):
    """What a span, or one of its events, says about a step."""

    # None where the span only adds details to a step that another span names.
    phase: Phase | None = None
    # None leaves it to the span's own status.
    status: StepStatus | None = None
    server: str | None = None
    # The tool's name as the model was offered it, and as its server lists it.
    tool: str | None = None
    remote: str | None = None
    layer: Layer = "runtime"
    # The id of the connect or the approval that the step belongs to. For a policy event, that of the decision.
    ref: str | None = None
    # The time of the event, where an event and not the span itself is the step.
    at: int | None = None
    request_id: int | None = None
    diagnosis: Diagnosis | None = None
    warnings: tuple[Diagnosis, ...] = ()
    listing: ListingRef | None = None
    # The listed names, where they are needed to tell which server a later call went to.
    names: tuple[str, ...] = ()
    details: dict[str, Any] | None = None
    # What a hook or a person said about the call. It is captured text, so it stays out of headlines and shared runs.
    captured_reason: str | None = None


# The values of a fact's `details` are text, except for these.
DETAIL_TYPES: dict[str, Any] = {
    "discovered": int,
    "exposed": int,
    "took": int,
    "expires_at": int,
    "mocked": bool,
    "probe": bool,
    "tool_answered": bool,
    "changed": list[str],
    "cause": Cause,
    "authored": AuthoredSettings,
}


class ModelCall(Struct, array_like=True, gc=False):
    model: str | None
    input_tokens: int | None
    output_tokens: int | None
    # Whether these are an agent's sums of the calls under it.
    is_total: bool = False


class Span(Struct, array_like=True, gc=False):
    """One report of a span. Several formats, or several Crux records, can report the same span."""

    trace_id: str
    span_id: str
    parent_id: str | None
    name: str
    # Unix nanoseconds. A Crux record can lack either, or both.
    start: int | None
    end: int | None
    status: SpanStatus
    service: str | None = None
    # Equal for all reports of one span in a run.
    key: str = ""
    is_root: bool = False
    facts: list[Fact] | None = None
    model: ModelCall | None = None
    error: ErrorInfo | None = None
    format: SpanFormat = "otlp"
    prompt: str | None = None
    # Tells apart the reports of one span, so that a repeat counts once.
    part: str = ""


class Event(Struct, array_like=True, gc=False):
    name: str
    at: int
    attributes: dict[str, Any]
    withheld: dict[str, WithheldValue] | None = None
    captured: tuple[str, ...] = ()


class Link(Struct, array_like=True, gc=False):
    trace_id: str
    span_id: str
    attributes: dict[str, Any] = {}
    withheld: dict[str, WithheldValue] | None = None
    captured: tuple[str, ...] = ()


class Origin(Struct, omit_defaults=True, eq=False):
    """The resource and instrumentation scope, which many spans share."""

    scope: str = ""
    resource: dict[str, Any] = {}
    withheld: dict[str, WithheldValue] | None = None
    captured: tuple[str, ...] = ()


class SpanDetail(Struct, gc=False):
    """The bulk of a report, read only when its span is opened."""

    origin: Origin
    attributes: dict[str, Any]
    kind: int = 0
    message: str = ""
    events: list[Event] | None = None
    links: list[Link] | None = None
    withheld: dict[str, WithheldValue] | None = None
    # The keys whose values are here only because of capture. Events and origins mark theirs in the same way.
    captured: tuple[str, ...] = ()


class Report(Struct, gc=False):
    """A span on its way in."""

    span: Span
    detail: SpanDetail
    run_id: str | None = None
    # The sending process, where the resource names one.
    process: str | None = None
    # OTLP's ids are hex. In other formats they are text, which could hold a secret.
    has_text_ids: bool = False
    # Called if a different report with this key and part is already stored, so that the sender can be told.
    on_conflict: Callable[[], None] | None = None
    # The size in bytes of the span or record as it was sent, by which the pipeline bounds what it holds at once.
    weight: int = 0


def size_in_run(span: Span) -> int:
    """How many spans it counts as under `limits.REQUEST_RUN_SPANS`, going by the memory that it takes."""
    size = 0
    for fact in span.facts or ():
        size += 2 + len(fact.warnings) // 4
    return size or 1


def server_name(server: str) -> str:
    """The server's id without the mark of a self-reported name."""
    return server.removeprefix(REPORTED)
