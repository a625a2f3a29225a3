"""FastMCP: the conventions, plus the name that a server gives itself."""

from crux_local.ingest.instrumentations import conventions
from crux_local.ingest.instrumentations.reading import Findings, text
from crux_local.runs.spans import REPORTED, Report


def read(report: Report, findings: Findings) -> None:
    conventions.read(report, findings)
    if name := text(report.detail.attributes.get("fastmcp.server.name")):
        for fact in report.span.facts or ():
            fact.server = REPORTED + name
