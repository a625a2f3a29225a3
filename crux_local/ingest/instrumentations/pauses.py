"""Finds where an agent stopped to wait for a person. No convention covers that, so each framework has its own sign."""

from typing import Any

from msgspec import Struct

from crux_local.ingest.instrumentations.reading import parsed, text
from crux_local.runs.spans import Fact, Report

# LangGraph, LlamaIndex, pydantic-ai and Strands pause by raising these, which tracers record like any exception.
_PAUSES = {
    "GraphInterrupt",
    "NodeInterrupt",
    "WaitingForEvent",
    "ApprovalRequired",
    "CallDeferred",
    "InterruptException",
}
# LangGraph raises this to hand control to another agent.
_HANDOVER = "ParentCommand"


class _Part(Struct):
    type: str = ""
    id: str | None = None
    tool_call_id: str | None = None


class _Message(Struct):
    parts: list[_Part] = []
    finish_reason: str | None = None


def suspend(report: Report) -> None:
    report.span.status = "suspended"
    report.span.facts = report.span.facts or [Fact(layer="agent")]


def _raised(report: Report) -> str:
    """The class of the exception that ended the span, without its module."""
    detail = report.detail
    name = text(detail.attributes.get("error.type"))
    for event in detail.events or ():
        if event.name == "exception":
            name = text(event.attributes.get("exception.type")) or name
    # Without either, a status message begins with the class, as in `GraphInterrupt(...)` or `GraphInterrupt: ...`.
    name = name or detail.message[:100].partition("(")[0].partition(":")[0]
    return name.rpartition(".")[2]


def read_exception(report: Report) -> None:
    raised = _raised(report)
    if raised in _PAUSES:
        suspend(report)
    elif raised == _HANDOVER:
        report.span.status = "ok"


def _output_waits(attributes: dict[str, Any]) -> bool:
    if attributes.get("finish_reason") == "interrupt":
        return True
    output = text(attributes.get("gen_ai.output.messages")) or ""
    if "tool_approval_request" not in output and "interrupt" not in output:
        return False
    messages = parsed(output, list[_Message]) or []
    parts = [part for message in messages for part in message.parts]
    # A rule of the app's may have answered a request at once, and then the call has its response.
    answered = {part.id for part in parts if part.type == "tool_call_response"}
    asks = any(part.type == "tool_approval_request" and part.tool_call_id not in answered for part in parts)
    return asks or any(message.finish_reason == "interrupt" for message in messages)


def read_agent(report: Report) -> None:
    """Strands and the AI SDK end an agent's span normally, and say in its output that it waits."""
    detail = report.detail
    sources = [detail.attributes, *(event.attributes for event in detail.events or ())]
    if report.span.status != "error" and any(map(_output_waits, sources)):
        suspend(report)
