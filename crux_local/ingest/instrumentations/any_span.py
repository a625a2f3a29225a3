"""What any span can say, whoever made it: that it is a root, that it called a model, and why it failed or paused."""

import re
from typing import Any
from zlib import crc32

from crux_local.ingest.instrumentations.values import as_integer, as_text
from crux_local.runs.causes import read_error
from crux_local.runs.spans import ErrorInfo, Fact, ModelCall, Report, SpanDetail

# The keys of the GenAI conventions, and then OpenInference's.
_MODEL_KEYS = ("gen_ai.request.model", "gen_ai.response.model", "llm.model_name")
_INPUT_TOKEN_KEYS = ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt")
_OUTPUT_TOKEN_KEYS = ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens", "llm.token_count.completion")
_MODEL_CALL_KEYS = frozenset((*_MODEL_KEYS, *_INPUT_TOKEN_KEYS, *_OUTPUT_TOKEN_KEYS))
_AGENT_OPERATIONS = ("invoke_agent", "invoke_workflow", "create_agent")

# LangGraph, LlamaIndex, pydantic-ai and Strands pause by raising these, which tracers record like any exception.
_PAUSE_EXCEPTIONS = {
    "GraphInterrupt",
    "NodeInterrupt",
    "WaitingForEvent",
    "ApprovalRequired",
    "CallDeferred",
    "InterruptException",
}
# LangGraph raises this to hand control to another agent.
_HANDOFF_EXCEPTION = "ParentCommand"

_EXCEPTION_GROUP_MEMBER = re.compile(r"^ +\| ([\w.]+(?:Error|Exception|Timeout))(?:: (.*))?$", re.MULTILINE)
_TRACEBACK_TAIL = 4000


def read(report: Report) -> None:
    span = report.span
    detail = report.detail
    if not span.key:
        # Span ids need only be unique within a trace, and a run can hold several traces.
        span.key = f"{span.span_id}-{crc32(span.trace_id.encode()):x}"
    has_no_parent = span.parent_id is None or span.parent_id == span.span_id
    if has_no_parent and not span.is_root and span.format != "records":
        span.is_root = "crux.span.id" not in detail.attributes
    is_step = span.facts and span.facts[0].phase is not None
    # The root of a Crux run repeats the totals of the model calls under it.
    if not is_step and not (span.is_root and report.run_id):
        span.model = _find_model_call(span.name, detail.attributes)
    if (span.status == "error" or detail.events) and not report.run_id:
        exception = _exception_class(detail)
        if exception in _PAUSE_EXCEPTIONS:
            suspend(report)
        elif exception == _HANDOFF_EXCEPTION:
            span.status = "ok"
    if span.status == "error":
        span.error = _find_error(detail)


def suspend(report: Report) -> None:
    """Marks a span in which an agent stopped to wait for a person."""
    report.span.status = "suspended"
    if not report.span.facts:
        report.span.facts = [Fact(layer="agent")]


def _find_model_call(span_name: str, attributes: dict[str, Any]) -> ModelCall | None:
    kind = attributes.get("openinference.span.kind")
    if kind != "LLM" and _MODEL_CALL_KEYS.isdisjoint(attributes):
        return None
    call = ModelCall(
        model=as_text(_first_value(attributes, _MODEL_KEYS)),
        input_tokens=as_integer(_first_value(attributes, _INPUT_TOKEN_KEYS)),
        output_tokens=as_integer(_first_value(attributes, _OUTPUT_TOKEN_KEYS)),
        is_total=kind in ("AGENT", "CHAIN") or attributes.get("gen_ai.operation.name") in _AGENT_OPERATIONS,
    )
    if call.input_tokens is not None or call.output_tokens is not None:
        return call
    # LlamaIndex traces a model's private methods too, such as `OpenAI._prepare_chat_with_tools`, which send nothing.
    only_names_a_model = call.is_total or (kind == "LLM" and "._" in span_name)
    return None if only_names_a_model else call


def _first_value(attributes: dict[str, Any], keys: tuple[str, ...]) -> Any:
    for key in keys:
        value = attributes.get(key)
        if value is not None and value != "":
            return value
    return None


def _exception_class(detail: SpanDetail) -> str:
    """The class of the exception that ended the span, without its module."""
    name = as_text(detail.attributes.get("error.type"))
    for event in detail.events or ():
        if event.name == "exception":
            name = as_text(event.attributes.get("exception.type")) or name
    if name is None:
        # A status message begins with the class, as in `GraphInterrupt(...)` or `GraphInterrupt: ...`.
        name = detail.message[:100].partition("(")[0].partition(":")[0]
    return name.rpartition(".")[2]


def _find_error(detail: SpanDetail) -> ErrorInfo:
    if detail.message == "cancelled":
        return ErrorInfo("unknown", {"stage": "cancelled"})
    attributes = dict(detail.attributes)
    for event in detail.events or ():
        if event.name == "exception":
            attributes |= event.attributes
    get = attributes.get
    kind = as_text(get("exception.type")) or as_text(get("error.type")) or ""
    texts = (detail.message, as_text(get("exception.message")), as_text(get("error.kind")))
    message = " ".join(text for text in texts if text)
    if kind.endswith("ExceptionGroup"):
        # A task group wraps whatever is raised inside it, and only the traceback says what that was.
        traceback = as_text(get("exception.stacktrace")) or ""
        members = _EXCEPTION_GROUP_MEMBER.findall(traceback[-_TRACEBACK_TAIL:])
        if members:
            kind, message = members[-1]
    http_status = as_integer(get("http.response.status_code", get("http.status_code")))
    rpc_code = as_integer(get("rpc.response.status_code", get("rpc.jsonrpc.error_code")))
    return read_error("" if kind == "tool_error" else kind, message, http_status, rpc_code)
