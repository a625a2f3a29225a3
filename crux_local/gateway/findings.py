"""Finds the gateway's own reasons to withhold a tool, and tells the log and Run Detail what a discovery found."""

import logging

from crux_local.catalog.definitions import ListedTool, Listing
from crux_local.gateway import bridge
from crux_local.gateway.drift_guard import DriftGuard
from crux_local.gateway.eras import tool_flaw
from crux_local.privacy.inert import one_line
from crux_local.project.lock import LOCK_NAME
from crux_local.project.rules import rule_findings
from crux_local.runs import vocabulary
from crux_local.runs.diagnosis import Diagnosis
from crux_local.runtime.connection import Discovery
from crux_local.runtime.decisions import Decisions
from crux_local.runtime.policy import Policy
from crux_local.runtime.selection import withholding
from crux_local.runtime.tracing import Run

logger = logging.getLogger(__name__)

# The Catalog and `crux status` have them all.
_MOST_REPORTED = 20


def vetted(discovery: Discovery, guard: DriftGuard) -> Listing:
    """Comparing changed schemas can take a moment, so run this off the event loop."""
    server = discovery.connection.source.id

    def problem(tool: ListedTool) -> Diagnosis | None:
        name, raw = tool.exposed_name, discovery.raw_tools[tool.definition.name]
        if name in bridge.INPUTS:
            fix = f"Set a prefix on {server}, or leave the tool out with a filter."
            return Diagnosis("discover", "name_collision", f'"{name}" is the name of a tool of the gateway', fix)
        if flaw := tool_flaw(raw):
            fix = "Correct the definition in the server, or leave the tool out with a filter."
            return Diagnosis("discover", "invalid_schema", f'"{name}" has an invalid definition: {flaw}', fix)
        return guard.problem(server, name, raw)

    return withholding(discovery.listing, problem)


def record_withheld(run: Run, discovery: Discovery, tool: ListedTool) -> None:
    """A policy step that names what keeps this tool from the client."""
    server = discovery.connection.source.id
    if tool.problem:
        id, reason = LOCK_NAME if tool.problem.cause == "drift" else "the gateway", ""
    else:
        id, reason = f"{server}.filter", tool.hidden_by or ""
    attributes = {
        "crux.serverId": server,
        "crux.tool.name": tool.exposed_name,
        "crux.remoteName": tool.definition.name,
        vocabulary.DISCOVERY_RUN: None if run.id == discovery.run_id else discovery.run_id,
    }
    Decisions(run, attributes, discovery.connection.privacy).policy(Policy(id, "*", "block", reason), tool.problem)


def report_discovery(run: Run, discovery: Discovery, previous: Discovery | None) -> None:
    connection, tools = discovery.connection, discovery.listing.tools
    for tool in [tool for tool in tools if tool.problem and tool.problem.cause == "drift"][:_MOST_REPORTED]:
        record_withheld(run, discovery, tool)

    known = previous.warnings if previous else ()
    about_tools = [each for each in discovery.warnings if each not in discovery.idle_rules]
    reported = [*about_tools[:_MOST_REPORTED], *discovery.idle_rules]
    warnings = [f"{each.summary}. {each.fix}" for each in reported if each not in known]
    if previous:
        old, new = ([tool.definition for tool in each.listing.tools] for each in (previous, discovery))
        warnings += [f"{each.path} {each.message}." for each in rule_findings(old, new, connection.source.authored)]
    server = one_line(connection.source.id)
    done = "listed again" if previous and previous.connection is connection else "connected"
    logger.info("%s %s: %d of %d tools offered", server, done, sum(tool.exposed for tool in tools), len(tools))
    for warning in warnings:
        logger.warning("%s: %s", server, one_line(connection.privacy.scrubbed(warning)))
