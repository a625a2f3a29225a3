"""One module for each way of tracing MCP. Each reads a raw report and notes what it means, before redaction."""

from collections.abc import Callable

from crux_local.ingest.instrumentations import (
    conventions,
    crux,
    exported,
    fastmcp,
    frameworks,
    general,
    logfire,
    openinference,
    pydantic_ai,
    traceloop,
)
from crux_local.ingest.instrumentations.reading import Findings
from crux_local.runs.spans import Report

Dialect = Callable[[Report, Findings], None]

# By an attribute that only that dialect sets. The first match reads the span.
_BY_ATTRIBUTE: list[tuple[str, Dialect]] = [
    ("crux.run.id", crux.read),
    ("crux.primitive.name", crux.read),
    ("fastmcp.component.key", fastmcp.read),
    ("fastmcp.server.name", fastmcp.read),
    ("mcp.method.name", conventions.read),
    ("openinference.span.kind", openinference.read),
]
_BY_SCOPE: dict[str, Dialect] = {
    "opentelemetry.instrumentation.mcp": traceloop.read,
    "opentelemetry.instrumentation.mcp.instrumentation": traceloop.read,
    "@traceloop/instrumentation-mcp": traceloop.read,
    "logfire.mcp": logfire.read,
    "pydantic-ai": pydantic_ai.read,
}


def interpret(report: Report, findings: Findings) -> list[Report]:
    """Returns the reports to store, which is the given one unless it stands for several."""
    attributes = report.detail.attributes
    if exported.EXPORT_ATTRIBUTE in attributes:
        return exported.read(report, findings)
    if report.span.wire == "records":
        crux.read(report, findings)
    else:
        for key, dialect in _BY_ATTRIBUTE:
            if key in attributes:
                dialect(report, findings)
                break
        else:
            _BY_SCOPE.get(report.detail.origin.scope, frameworks.read)(report, findings)
    general.read(report)
    return [report]
