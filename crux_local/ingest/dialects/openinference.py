"""OpenInference, as it traces the OpenAI Agents SDK. It names tools, and never their server."""

from crux_local.catalog.definitions import Definition
from crux_local.ingest.dialects.reading import Findings, parsed, text
from crux_local.ingest.dialects.results import note_tools
from crux_local.runs.spans import Fact, ModelCall, Report


def read(report: Report, findings: Findings) -> None:
    span, get = report.span, report.detail.attributes.get
    kind = get("openinference.span.kind")
    if kind == "TOOL":
        span.facts = [Fact("call", tool=text(get("tool.name")) or span.name, layer="framework")]
    elif kind == "LLM":
        span.model = ModelCall(None, None, None)
    elif span.name == "mcp_tools":
        span.facts = [fact := Fact("discover", layer="framework")]
        if names := parsed(get("output.value"), list[str]):
            # These are the names after the agent's own filter.
            note_tools(fact, [Definition(name) for name in names], "glimpse", findings)
