"""What any span can say: that it called a model, and why it failed."""

import re

from crux_local.ingest.dialects.reading import integer, text
from crux_local.ingest.wires.common import own_key
from crux_local.runs.causes import read_clue
from crux_local.runs.spans import Clue, ModelCall, Report

_MODELS = ("gen_ai.request.model", "gen_ai.response.model", "llm.model_name")
_INPUT = ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt")
_OUTPUT = ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens", "llm.token_count.completion")
_MODEL_KEYS = frozenset((*_MODELS, *_INPUT, *_OUTPUT))
_GROUP_MEMBER = re.compile(r"^ +\| ([\w.]+(?:Error|Exception|Timeout))(?:: (.*))?$", re.MULTILINE)
_READ_OF_TRACEBACK = 4000


def read(report: Report) -> None:
    span, attributes = report.span, report.detail.attributes
    if not span.key:
        span.key = own_key(span)
    if not span.is_root and span.parent_id in (None, span.span_id) and span.wire != "records":
        span.is_root = "crux.span.id" not in attributes
    if not span.facts or span.facts[0].phase is None:
        _read_model(report)
    if span.status == "error":
        span.clue = _clue(report)


def _read_model(report: Report) -> None:
    attributes = report.detail.attributes
    get = attributes.get
    # An agent's span repeats the totals of the calls under it.
    if _MODEL_KEYS.isdisjoint(attributes) or get("gen_ai.operation.name") == "invoke_agent":
        return
    if not (report.span.is_root and report.run_id):
        report.span.model = ModelCall(
            text(get(_MODELS[0]) or get(_MODELS[1]) or get(_MODELS[2])),
            integer(get(_INPUT[0], get(_INPUT[1], get(_INPUT[2])))),
            integer(get(_OUTPUT[0], get(_OUTPUT[1], get(_OUTPUT[2])))),
        )


def _clue(report: Report) -> Clue:
    detail = report.detail
    if detail.message == "cancelled":
        return Clue("unknown", {"stage": "cancelled"})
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
    return read_clue("" if kind == "tool_error" else kind, message, http_status, rpc_code)
