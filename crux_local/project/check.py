"""Compares what a server lists now with its entry in the lock."""

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from crux_local.catalog.definitions import Definition
from crux_local.catalog.diff.results import Change, ListDiff, sort_by_priority, worst_severity
from crux_local.catalog.diff.tools import diff_lists
from crux_local.project.config import Server
from crux_local.project.lock import LOCK_NAME, Lock, lockable
from crux_local.project.rules import rule_findings

if TYPE_CHECKING:  # it loads the MCP client, which a page has no need of
    from crux_local.project.discovery import DiscoveryResult


def compare_with_lock(locked: Collection[Definition], live: Collection[Definition], server: Server) -> ListDiff:
    """Give whole lists. Tools that the author's rules hide count only where they bear on a rule."""
    hidden_by = server.source.selection.hidden_by
    diff = diff_lists(
        [tool for tool in locked if not hidden_by(tool.name)], [tool for tool in live if not hidden_by(tool.name)]
    )
    return _with_findings(diff, rule_findings(locked, live, server.authored))


def drift(lock: Lock, server: Server, listed: "DiscoveryResult") -> ListDiff:
    diff = compare_with_lock(lock.servers.get(server.id, {}).values(), lockable(listed.raw_tools).values(), server)
    findings = []
    if server.id not in lock.servers:
        findings.append(Change(server.id, "unlocked", "risky", f"is not in {LOCK_NAME}"))
    # The lock can vouch for only one of two definitions that a server lists under one name. A clash with another
    # server is no change to either, and locking would not mend it, so that stays a warning of the discovery.
    for tool in listed.listing.tools:
        if tool.problem and tool.problem.cause == "name_collision" and "other_server" not in tool.problem.evidence:
            findings.append(Change(tool.definition.name, "duplicate", "risky", tool.problem.summary))
    return _with_findings(diff, findings)


def _with_findings(diff: ListDiff, more: Iterable[Change]) -> ListDiff:
    findings = sort_by_priority([*diff.findings, *more])
    return replace(
        diff, findings=findings, severity=worst_severity([diff.severity, *(each.severity for each in findings)])
    )
