"""pydantic-ai: the only framework that ties each tool to the id that its author gave the server."""

from collections import defaultdict
from typing import Any

from msgspec import Struct

from crux_local.catalog.definitions import PARTIAL, Definition
from crux_local.ingest.instrumentations import frameworks, pauses
from crux_local.ingest.instrumentations.reading import Findings, parsed
from crux_local.ingest.instrumentations.results import note_tools
from crux_local.ingest.instrumentations.tool_calls import Outcome, genai_tool, note_call
from crux_local.runs.spans import Fact, Report


class _Tool(Struct):
    name: str
    description: str | None = None
    parameters_json_schema: Any = None
    toolset_id: str | None = None
    metadata: dict[str, Any] | None = None


class _Parameters(Struct):
    function_tools: list[_Tool] = []


class _Deferred(Struct):
    """The output of a run that stopped for approvals, or for calls that the app makes itself."""

    approvals: list[dict[str, Any]]
    calls: list[dict[str, Any]]


def _waits(final_result: object) -> bool:
    if not isinstance(final_result, str) or '"approvals"' not in final_result:
        return False
    deferred = parsed(final_result, _Deferred)
    return deferred is not None and any("tool_call_id" in call for call in deferred.approvals + deferred.calls)


def read(report: Report, findings: Findings) -> None:
    span, detail = report.span, report.detail
    called = genai_tool(report)
    if called:
        # It marks every failure on the span, and its result is the tool's own data, with no envelope to read.
        note_call(report, called, Outcome(False))
    else:
        frameworks.read(report, findings)
    if "pydantic_ai.tool.deferral.name" in detail.attributes or _waits(detail.attributes.get("final_result")):
        pauses.suspend(report)
    elif span.status == "error" and "Client failed to connect" in detail.message[:200]:
        span.facts = [Fact("connect", layer="framework")]
    elif parameters := parsed(detail.attributes.get("model_request_parameters"), _Parameters):
        by_server = defaultdict(list)
        for tool in parameters.function_tools:
            # Only an MCP toolset passes on a server's annotations. One that is wrapped, as by a prefix, has no id.
            if "annotations" in (tool.metadata or ()):
                by_server[tool.toolset_id or None].append(
                    Definition(tool.name, None, tool.description, tool.parameters_json_schema)
                )
        span.facts = [Fact(server=server, layer="framework") for server in by_server] or None
        for fact, definitions in zip(span.facts or (), by_server.values(), strict=True):
            note_tools(fact, definitions, PARTIAL, findings)
