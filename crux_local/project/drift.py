"""What a server's drift means for the project: how its listing differs from the lock, and which rules that upsets."""

from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING

from msgspec.structs import replace

from crux_local.catalog.definitions import Definition
from crux_local.catalog.diff.renames import find_renames
from crux_local.catalog.diff.results import Change, ListDiff, sort_by_priority, worst_severity
from crux_local.catalog.diff.tools import diff_lists
from crux_local.project.lock import LOCK_NAME, Lock, to_locked_tools
from crux_local.runs.vocabulary import AuthoredSettings
from crux_local.runtime.selection import Selection

# These are slow to import, and a page that compares stored listings has no need of them.
if TYPE_CHECKING:
    from crux_local.project.config import Server
    from crux_local.project.discovery import DiscoveryResult


def check_listing(lock: Lock, server: "Server", discovery: "DiscoveryResult") -> ListDiff:
    """What `crux check` finds for a server that has just been listed."""
    locked = lock.servers.get(server.id, {})
    live = to_locked_tools(discovery.raw_tools)
    findings = []
    if server.id not in lock.servers:
        findings.append(Change(server.id, "unlocked", "risky", f"is not in {LOCK_NAME}"))
    # The lock can vouch for only one of two definitions that a server lists under one name. A clash with another
    # server is no change to either, and locking would not mend it, so that stays a warning of the discovery.
    for tool in discovery.listing.tools:
        if tool.problem and tool.problem.cause == "name_collision" and "other_server" not in tool.problem.evidence:
            findings.append(Change(tool.definition.name, "duplicate", "risky", tool.problem.summary))
    return _add_findings(compare_with_lock(locked.values(), live.values(), server), findings)


def compare_with_lock(locked: Collection[Definition], live: Collection[Definition], server: "Server") -> ListDiff:
    """Takes whole listings. A tool that the author's rules hide counts only where it bears on a rule."""
    hidden_by = server.source.selection.hidden_by
    visible_locked = [tool for tool in locked if not hidden_by(tool.name)]
    visible_live = [tool for tool in live if not hidden_by(tool.name)]
    return _add_findings(diff_lists(visible_locked, visible_live), rule_findings(locked, live, server.authored))


def rule_findings(
    old: Iterable[Definition], new: Iterable[Definition], authored: AuthoredSettings
) -> tuple[Change, ...]:
    """The rules that stopped matching, and the tools that slipped past a rule under a new name.

    Takes whole listings, hidden tools included, since a blocked tool is in no selection.
    """
    old_tools = {tool.name: tool for tool in old}
    new_tools = {tool.name: tool for tool in new}
    removed = [tool for name, tool in old_tools.items() if name not in new_tools]
    if not removed:
        return ()
    added = [tool for name, tool in new_tools.items() if name not in old_tools]
    new_name_by_old = {rename.old: rename.new for rename in find_renames(removed, added)}
    rules = Selection(
        prefix=authored.prefix,
        allow=authored.allow,
        deny=authored.deny,
        require_approval=authored.require_approval,
        globs=authored.globs,
    )
    escaped = _find_escaped_rules(rules, new_name_by_old)
    unmatched = _find_unmatched_rules(
        rules, removed=sorted(tool.name for tool in removed), listed=list(new_tools), new_name_by_old=new_name_by_old
    )
    return sort_by_priority([*escaped, *unmatched])


def _find_escaped_rules(rules: Selection, new_name_by_old: dict[str, str]) -> Iterator[Change]:
    for old, new in new_name_by_old.items():
        if rules.hidden_by(new):
            continue
        hiding_rule = rules.hidden_by(old)
        approval_rule = rules.restricting(rules.require_approval, old)
        if hiding_rule:
            message = f"looks like {old}, which was hidden ({hiding_rule}), and is now offered to the model"
            yield Change(new, "block_escaped", "breaking", message, old=old, new=new)
        elif approval_rule and not rules.restricting(rules.require_approval, new):
            message = f'looks like {old}, which needed approval ("{approval_rule}"), and now needs none'
            yield Change(new, "approval_escaped", "breaking", message, old=old, new=new)


def _find_unmatched_rules(
    rules: Selection, *, removed: list[str], listed: list[str], new_name_by_old: dict[str, str]
) -> Iterator[Change]:
    """The rules that matched a removed tool, and match none that is listed."""
    allow_key, deny_key, approval_key = rules.field_names
    rules_by_key = {allow_key: rules.allow or (), deny_key: rules.deny, approval_key: rules.require_approval}
    for key, patterns in rules_by_key.items():
        matches = rules.matching if key == allow_key else rules.restricting
        for pattern in patterns:
            old = next((name for name in removed if matches([pattern], name)), None)
            if old is None or any(matches([pattern], name) for name in listed):
                continue
            new = new_name_by_old.get(old)
            what_happened = f"was probably renamed {new}" if new else "is gone"
            message = f"now matches nothing: {old} {what_happened}"
            yield Change(f'{key} "{pattern}"', "rule_unmatched", "risky", message, old=old, new=new)


def _add_findings(diff: ListDiff, more: Iterable[Change]) -> ListDiff:
    findings = sort_by_priority([*diff.findings, *more])
    severity = worst_severity([diff.severity, *(finding.severity for finding in findings)])
    return replace(diff, findings=findings, severity=severity)
