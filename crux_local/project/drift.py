"""Compares what a server lists now with its entry in the lock."""

from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING

from msgspec.structs import replace

from crux_local.catalog.definitions import Definition
from crux_local.catalog.diff.renames import find_renames
from crux_local.catalog.diff.results import Change, ListDiff, sort_by_priority, worst_severity
from crux_local.catalog.diff.tools import diff_lists
from crux_local.project.config import Server
from crux_local.project.lock import LOCK_NAME, Lock, to_locked_tools
from crux_local.runs.vocabulary import AuthoredSettings
from crux_local.runtime.selection import Selection

# What a change to a server's tools does to the author's rules.


def rule_findings(
    old: Iterable[Definition], new: Iterable[Definition], authored: AuthoredSettings
) -> tuple[Change, ...]:
    """Rules that stopped matching, and tools that slipped past one under a new name.

    Give whole lists, hidden tools included: a blocked tool is in no selection.
    """
    rules = Selection(
        prefix=authored.prefix,
        allow=authored.allow,
        deny=authored.deny,
        require_approval=authored.require_approval,
        globs=authored.globs,
    )
    before, after = ({tool.name: tool for tool in tools} for tools in (old, new))
    removed = [tool for name, tool in before.items() if name not in after]
    if not removed:
        return ()
    added = [tool for name, tool in after.items() if name not in before]
    renamed = {rename.old: rename.new for rename in find_renames(removed, added)}
    gone = sorted(tool.name for tool in removed)
    return sort_by_priority([*_escapes(rules, renamed), *_idle_rules(rules, gone, list(after), renamed)])


def _escapes(rules: Selection, renamed: dict[str, str]) -> Iterator[Change]:
    for old, new in renamed.items():
        if rules.hidden_by(new):
            continue
        approval = rules.restricting(rules.require_approval, old)
        if hidden := rules.hidden_by(old):
            message = f"looks like {old}, which was hidden ({hidden}), and is now offered to the model"
            yield Change(new, "block_escaped", "breaking", message, old, new)
        elif approval and not rules.restricting(rules.require_approval, new):
            message = f'looks like {old}, which needed approval ("{approval}"), and now needs none'
            yield Change(new, "approval_escaped", "breaking", message, old, new)


def _idle_rules(rules: Selection, gone: list[str], listed: list[str], renamed: dict[str, str]) -> Iterator[Change]:
    allow_field, deny_field, approval_field = rules.field_names
    fields = {allow_field: rules.allow or (), deny_field: rules.deny, approval_field: rules.require_approval}
    for field, patterns in fields.items():
        applying = rules.matching if field == allow_field else rules.restricting
        for rule in patterns:
            matched = next((name for name in gone if applying([rule], name)), None)
            if matched and not any(applying([rule], name) for name in listed):
                successor = renamed.get(matched)
                fate = f"was probably renamed {successor}" if successor else "is gone"
                message = f"now matches nothing: {matched} {fate}"
                yield Change(f'{field} "{rule}"', "rule_unmatched", "risky", message, matched, successor)


if TYPE_CHECKING:  # it loads the MCP client, which a page has no need of
    from crux_local.project.discovery import DiscoveryResult


def compare_with_lock(locked: Collection[Definition], live: Collection[Definition], server: Server) -> ListDiff:
    """Give whole lists. Tools that the author's rules hide count only where they bear on a rule."""
    hidden_by = server.source.selection.hidden_by
    diff = diff_lists(
        [tool for tool in locked if not hidden_by(tool.name)], [tool for tool in live if not hidden_by(tool.name)]
    )
    return _with_findings(diff, rule_findings(locked, live, server.authored))


def check_listing(lock: Lock, server: Server, listed: "DiscoveryResult") -> ListDiff:
    diff = compare_with_lock(
        lock.servers.get(server.id, {}).values(), to_locked_tools(listed.raw_tools).values(), server
    )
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
