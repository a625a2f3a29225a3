"""pydantic-ai: the only framework that ties each tool to the id that its author gave the server."""

from collections import defaultdict
from typing import Any

from msgspec import Struct

from crux_local.catalog.definitions import Definition
from crux_local.ingest.dialects.conventions import read_framework
from crux_local.ingest.dialects.reading import Findings, parsed
from crux_local.ingest.dialects.results import note_tools
from crux_local.runs.spans import Fact, Report


class _Tool(Struct):
    name: str
    description: str | None = None
    parameters_json_schema: Any = None
    toolset_id: str | None = None
    metadata: dict[str, Any] | None = None


class _Parameters(Struct):
    function_tools: list[_Tool] = []


def read(report: Report, findings: Findings) -> None:
    span, detail = report.span, report.detail
    read_framework(report, findings)
    if span.status == "error" and "Client failed to connect" in detail.message[:200]:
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
            note_tools(fact, definitions, "glimpse", findings)
