"""The gateway's own reasons to withhold a tool: drift from `crux.lock`, a reserved name, or an invalid definition.

What is withheld is also recorded in the run and written to the log from here.
"""

import logging
from pathlib import Path

from crux_local.catalog.definitions import ListedTool, Listing
from crux_local.errors import CruxError
from crux_local.gateway import deferral
from crux_local.gateway.eras import find_definition_error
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

# A run and the log name only this many tools for each discovery. The Catalog and `crux status` have them all.
_MOST_NAMED_TOOLS = 20


class DriftGuard:
    """Compares live tools with `crux.lock`. The constructor raises `CruxError` if a lock cannot be read."""

    def __init__(self, root: Path):
        self.path = root / LOCK_NAME
        self._version = self._version_on_disk()
        self.lock = read_lock(self.path)

    def reload(self) -> None:
        """Replaces `lock` if the file has changed. If the file was deleted or broken, the old lock stays in force."""
        version = self._version_on_disk()
        if version == self._version:
            return
        self._version = version
        try:
            lock = read_lock(self.path)
            if lock is None:
                raise CruxError(f"{self.path} is gone")
        except CruxError as error:
            logger.warning("%s. The gateway carries on with what it had read before.", str(error).rstrip("."))
            return
        if lock != self.lock:  # Sessions list their servers again whenever this is another object.
            self.lock = lock

    def allows_server(self, server: str) -> bool:
        return self.lock is None or server in self.lock.servers

    def find_drift(self, server: str, name: str, raw: RawTool) -> Diagnosis | None:
        objection = self.lock.describe_mismatch(server, raw) if self.lock else None
        if not objection:
            return None
        fix = "Review the change with `crux check`, then accept it with `crux lock`."
        return Diagnosis("discover", "drift", f"{name} is held back, as {objection}", fix)

    def locked_names(self, source: Source) -> set[str]:
        return source.selection.exposed_names(self.lock.servers.get(source.id, ())) if self.lock else set()

    def _version_on_disk(self) -> tuple[int, ...] | None:
        try:
            stat = self.path.stat()
        except OSError:
            return None
        return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def check_tools(discovery: LiveDiscovery, guard: DriftGuard) -> Listing:
    """Returns the discovery's listing, with a problem set on each tool that the gateway withholds."""
    server = discovery.connection.source.id

    def find_problem(tool: ListedTool) -> Diagnosis | None:
        name = tool.exposed_name
        raw = discovery.raw_tools[tool.definition.name]
        if name in deferral.INPUT_SCHEMAS:
            fix = f"Set a prefix on {server}, or leave the tool out with a filter."
            return Diagnosis("discover", "name_collision", f'"{name}" is the name of a tool of the gateway', fix)
        error = find_definition_error(raw)
        if error:
            fix = "Correct the definition in the server, or leave the tool out with a filter."
            return Diagnosis("discover", "invalid_schema", f'"{name}" has an invalid definition: {error}', fix)
        return guard.find_drift(server, name, raw)

    return with_problems(discovery.listing, find_problem)


def record_withheld(run: TracedRun, discovery: LiveDiscovery, tool: ListedTool, boundary: str | None = None) -> None:
    """Records a policy step that names what keeps this tool from the client."""
    server = discovery.connection.source.id
    if tool.problem:
        policy = Policy(LOCK_NAME if tool.problem.cause == "drift" else "the gateway", "*", "block", "")
    else:
        policy = Policy(f"{server}.filter", "*", "block", tool.hidden_by or "")
    attributes = {
        "crux.serverId": server,
        "crux.tool.name": tool.exposed_name,
        "crux.remoteName": tool.definition.name,
        vocabulary.DISCOVERY_RUN: None if run.id == discovery.run_id else discovery.run_id,
    }
    DecisionRecorder(run, attributes, discovery.connection.privacy).policy(policy, tool.problem, boundary)


def record_drift(run: TracedRun, discovery: LiveDiscovery) -> None:
    """Records a policy step for each tool that is withheld because it differs from the lock."""
    drifted = [tool for tool in discovery.listing.tools if tool.problem and tool.problem.cause == "drift"]
    for tool in drifted[:_MOST_NAMED_TOOLS]:
        record_withheld(run, discovery, tool, vocabulary.LISTING_BOUNDARY)


def log_discovery(discovery: LiveDiscovery, previous: LiveDiscovery | None, *, with_drift: bool) -> None:
    """Logs how many tools are offered, and each warning that the previous discovery did not have."""
    connection = discovery.connection
    tools = discovery.listing.tools
    server = one_line(connection.source.id)
    event = "listed again" if previous and previous.connection is connection else "connected"
    logger.info("%s %s: %d of %d tools offered", server, event, sum(tool.exposed for tool in tools), len(tools))

    already_logged = previous.warnings if previous else ()
    about_tools = [each for each in discovery.warnings if each not in discovery.unmatched_rules]
    if not with_drift:
        about_tools = [each for each in about_tools if each.cause != "drift"]
    diagnoses = [*about_tools[:_MOST_NAMED_TOOLS], *discovery.unmatched_rules]
    warnings = [f"{each.summary}. {each.fix}" for each in diagnoses if each not in already_logged]
    if previous:
        old = [tool.definition for tool in previous.listing.tools]
        new = [tool.definition for tool in tools]
        warnings += [f"{each.path} {each.message}." for each in rule_findings(old, new, connection.source.authored)]
    for warning in warnings:
        logger.warning("%s: %s", server, one_line(connection.privacy.scrubbed(warning)))
