"""Tells the log and Run Detail what a discovery found, and why a tool is kept from the client."""

import logging

from crux_local.catalog.definitions import ListedTool
from crux_local.privacy.inert import one_line
from crux_local.project.lock import LOCK_NAME
from crux_local.project.rules import rule_findings
from crux_local.runs import vocabulary
from crux_local.runtime.connection import Discovery
from crux_local.runtime.decisions import Decisions
from crux_local.runtime.policy import Policy
from crux_local.runtime.tracing import Run

logger = logging.getLogger(__name__)

# The Catalog and `crux status` have them all.
_MOST_REPORTED = 20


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
