"""OpenInference, which traces LangGraph, LlamaIndex, the OpenAI Agents SDK and more. It never names a tool's server."""

from crux_local.catalog.definitions import PARTIAL, Definition
from crux_local.ingest.instrumentations.reading import Findings, parsed, text
from crux_local.ingest.instrumentations.results import note_tools
from crux_local.ingest.instrumentations.tool_calls import note_call, outcome_of
from crux_local.runs.spans import Fact, Report

_OPENAI_AGENTS = "openinference.instrumentation.openai_agents"


def read(report: Report, findings: Findings) -> None:
    span, attributes = report.span, report.detail.attributes
    kind, tool = attributes["openinference.span.kind"], text(attributes.get("tool.name"))
    is_openai_agents = report.detail.origin.scope == _OPENAI_AGENTS
    # The OpenAI Agents SDK's handoffs are of kind TOOL too, and have no tool's name.
    if kind == "TOOL" and not is_openai_agents:
        tool = tool or span.name
    # Under LangChain, anything with "agent" in its name is of kind AGENT, even a tool.
    if tool and kind in ("TOOL", "AGENT"):
        result = attributes.get("output.value")
        fact = note_call(report, tool, outcome_of(result, tool))
        if is_openai_agents and result is None and "input.value" in attributes and span.status != "error":
            # It waits for approval, or it returned None. `runs.step_status` tells which from what the agent did next.
            fact.status = "pending"
    elif kind == "AGENT" and span.parent_id:
        span.facts = [Fact(layer="agent")]
    elif span.name == "mcp_tools":
        fact = Fact("discover", layer="framework")
        span.facts = [fact]
        names = parsed(attributes.get("output.value"), list[str])
        if names:
            # These are the names after the agent's own filter.
            note_tools(fact, [Definition(name) for name in names], PARTIAL, findings)
