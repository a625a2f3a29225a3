"""Compares what a server lists now with its entry in the lock."""

from msgspec.structs import replace

from crux_local.catalog.diff import Change, ListDiff, diff_lists, worst
from crux_local.catalog.diff.findings import worst_first
from crux_local.project.config import Server
from crux_local.project.discovery import Discovered
from crux_local.project.lock import LOCK_NAME, Lock, lockable
from crux_local.project.rules import rule_findings


def drift(lock: Lock, server: Server, listed: Discovered) -> ListDiff:
    """Tools that the author's rules hide count only where they bear on a rule."""
    locked, live = lock.servers.get(server.id, {}).values(), lockable(listed.raw_tools).values()
    hidden_by = server.source.selection.hidden_by
    diff = diff_lists(*([tool for tool in tools if not hidden_by(tool.name)] for tools in (locked, live)))
    findings = [*diff.findings, *rule_findings(locked, live, server.authored)]
    if server.id not in lock.servers:
        findings.append(Change(server.id, "unlocked", "risky", f"is not in {LOCK_NAME}"))
    # The lock can vouch for only one of two tools that share a name.
    findings += [
        Change(tool.definition.name, "duplicate", "risky", tool.problem.summary)
        for tool in listed.listing.tools
        if tool.problem and tool.problem.cause == "name_collision"
    ]
    severity = worst([diff.severity, *(finding.severity for finding in findings)])
    return replace(diff, findings=worst_first(findings), severity=severity)
