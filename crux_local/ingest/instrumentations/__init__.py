"""Works out what a span means for MCP, from the attributes that its instrumentation gave it.

This happens before redaction, which takes most of those attributes away. Each reader below notes what it finds on
the report, as facts, and adds any tool list to the request's `CatalogUpdates`.
"""

from collections.abc import Callable

from crux_local.ingest.catalog_updates import CatalogUpdates
from crux_local.ingest.instrumentations import any_span, crux, exported, frameworks, mcp_requests
from crux_local.runs.spans import Report

SpanReader = Callable[[Report, CatalogUpdates], None]

# Each of these keys is set by only one instrumentation. The first that a span has decides who reads it.
_READERS_BY_KEY: list[tuple[str, SpanReader]] = [
    ("crux.run.id", crux.read),
    ("crux.primitive.name", crux.read),
    ("fastmcp.component.key", mcp_requests.read_fastmcp),
    ("fastmcp.server.name", mcp_requests.read_fastmcp),
    ("mcp.method.name", mcp_requests.read_conventions),
    ("openinference.span.kind", frameworks.read_openinference),
]
_READERS_BY_SCOPE: dict[str, SpanReader] = {
    "opentelemetry.instrumentation.mcp": mcp_requests.read_traceloop,
    "opentelemetry.instrumentation.mcp.instrumentation": mcp_requests.read_traceloop,
    "@traceloop/instrumentation-mcp": mcp_requests.read_traceloop,
    "logfire.mcp": mcp_requests.read_logfire,
    "pydantic-ai": frameworks.read_pydantic_ai,
}


def interpret(report: Report, catalog: CatalogUpdates) -> list[Report]:
    """Returns the reports to store. That is the given report alone, unless it is from an export."""
    if exported.EXPORT_ATTRIBUTE in report.detail.attributes:
        return exported.read(report, catalog)
    read = _choose_reader(report)
    read(report, catalog)
    any_span.read(report)
    return [report]


def _choose_reader(report: Report) -> SpanReader:
    if report.span.format == "records":
        return crux.read
    attributes = report.detail.attributes
    for key, reader in _READERS_BY_KEY:
        if key in attributes:
            return reader
    return _READERS_BY_SCOPE.get(report.detail.origin.scope, frameworks.read_other_span)
