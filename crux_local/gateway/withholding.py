"""Holds live tools against `crux.lock`, following the file while the gateway runs."""

import logging
from pathlib import Path

from crux_local.catalog.definitions import ListedTool, Listing
from crux_local.errors import CruxError
from crux_local.gateway import deferral
from crux_local.gateway.eras import tool_flaw
from crux_local.privacy.escaping import one_line
from crux_local.project.drift import rule_findings
from crux_local.project.lock import LOCK_NAME, read_lock
from crux_local.runs import vocabulary
from crux_local.runs.diagnosis import Diagnosis
from crux_local.runtime.connection import LiveDiscovery
from crux_local.runtime.governor import DecisionRecorder
from crux_local.runtime.policy import Policy
from crux_local.runtime.selection import RawTool, with_problems
from crux_local.runtime.sources import Source
from crux_local.runtime.tracing import TracedRun

logger = logging.getLogger(__name__)

_FIX = "Review the change with `crux check`, then accept it with `crux lock`."


class DriftGuard:
    """Making one raises `CruxError` if there is a lock that cannot be read."""

    def __init__(self, root: Path):
        self.path = root / LOCK_NAME
        self._version = self._version_on_disk()
        self.lock = read_lock(self.path)

    def reload(self) -> None:
        """`lock` is replaced only if it has changed. One that was deleted or broken, as by a merge, stays in force."""
        version = self._version_on_disk()
        if version == self._version:
            return
        self._version = version
        try:
            if (lock := read_lock(self.path)) is None:
                raise CruxError(f"{self.path} is gone")
        except CruxError as error:
            logger.warning("%s. The gateway carries on with what it had read before.", str(error).rstrip("."))
            return
        if lock != self.lock:
            self.lock = lock

    def knows(self, server: str) -> bool:
        return self.lock is None or server in self.lock.servers

    def problem(self, server: str, name: str, raw: RawTool) -> Diagnosis | None:
        objection = self.lock.objection(server, raw) if self.lock else None
        return Diagnosis("discover", "drift", f"{name} is held back, as {objection}", _FIX) if objection else None

    def locked_names(self, source: Source) -> set[str]:
        return source.selection.exposed_names(self.lock.servers.get(source.id, ())) if self.lock else set()

    def _version_on_disk(self) -> tuple[int, ...] | None:
        try:
            facts = self.path.stat()
        except OSError:
            return None
        return facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns


# Finds the gateway's own reasons to withhold a tool, and tells the log and Run Detail what a discovery found.

# The Catalog and `crux status` have them all.
_MOST_REPORTED = 20


def vetted(discovery: LiveDiscovery, guard: DriftGuard) -> Listing:
    """Comparing changed schemas can take a moment, so run this off the event loop."""
    server = discovery.connection.source.id

    def problem(tool: ListedTool) -> Diagnosis | None:
        name, raw = tool.exposed_name, discovery.raw_tools[tool.definition.name]
        if name in deferral.INPUTS:
            fix = f"Set a prefix on {server}, or leave the tool out with a filter."
            return Diagnosis("discover", "name_collision", f'"{name}" is the name of a tool of the gateway', fix)
        if flaw := tool_flaw(raw):
            fix = "Correct the definition in the server, or leave the tool out with a filter."
            return Diagnosis("discover", "invalid_schema", f'"{name}" has an invalid definition: {flaw}', fix)
        return guard.problem(server, name, raw)

    return with_problems(discovery.listing, problem)


def record_withheld(run: TracedRun, discovery: LiveDiscovery, tool: ListedTool) -> None:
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
    DecisionRecorder(run, attributes, discovery.connection.privacy).policy(
        Policy(id, "*", "block", reason), tool.problem
    )


def report_discovery(run: TracedRun, discovery: LiveDiscovery, previous: LiveDiscovery | None) -> None:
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
