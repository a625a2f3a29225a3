"""What any span can say: that it called a model, and why it failed or paused."""

import re

from crux_local.ingest.formats.validation import own_key
from crux_local.ingest.instrumentations import model_calls, pauses
from crux_local.ingest.instrumentations.reading import integer, text
from crux_local.runs.causes import read_error
from crux_local.runs.spans import ErrorInfo, Report

_GROUP_MEMBER = re.compile(r"^ +\| ([\w.]+(?:Error|Exception|Timeout))(?:: (.*))?$", re.MULTILINE)
_READ_OF_TRACEBACK = 4000


def read(report: Report) -> None:
    span, attributes = report.span, report.detail.attributes
    if not span.key:
        span.key = own_key(span)
    if not span.is_root and span.parent_id in (None, span.span_id) and span.wire != "records":
        span.is_root = "crux.span.id" not in attributes
    if not span.facts or span.facts[0].phase is None:
        model_calls.read(report)
    if (span.status == "error" or report.detail.events) and not report.run_id:
        pauses.read_exception(report)
    if span.status == "error":
        span.clue = _clue(report)


def _clue(report: Report) -> ErrorInfo:
    detail = report.detail
    if detail.message == "cancelled":
        return ErrorInfo("unknown", {"stage": "cancelled"})
    said = dict(detail.attributes)
    for event in detail.events or ():
        if event.name == "exception":
            said |= event.attributes
    kind = text(said.get("exception.type")) or text(said.get("error.type")) or ""
    message = " ".join(
        filter(None, (detail.message, text(said.get("exception.message")), text(said.get("error.kind"))))
    )
    if kind.endswith("ExceptionGroup"):
        # A task group wraps whatever is raised inside it, and only the traceback says what that was.
        members = _GROUP_MEMBER.findall((text(said.get("exception.stacktrace")) or "")[-_READ_OF_TRACEBACK:])
        if members:
            kind, message = members[-1]
    http_status = integer(said.get("http.response.status_code", said.get("http.status_code")))
    rpc_code = integer(said.get("rpc.response.status_code", said.get("rpc.jsonrpc.error_code")))
    return read_error("" if kind == "tool_error" else kind, message, http_status, rpc_code)
