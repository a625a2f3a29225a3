"""The diff of two tool lists."""

from collections.abc import Iterable

from crux_local.catalog.definitions import Definition
from crux_local.catalog.diff.findings import Change, ListDiff, Severity, ToolDiff, worst
from crux_local.catalog.diff.proof.budget import Budget
from crux_local.catalog.diff.renames import likely_renames
from crux_local.catalog.diff.tools import diff_tools

# Every tool may take a few steps. The hard ones draw on a pool, so a list full of them still ends soon.
_STEPS_EACH = 5_000
_STEPS_POOLED = 6_000_000


def _by_name(tools: Iterable[Definition]) -> dict[str, list[Definition]]:
    named: dict[str, list[Definition]] = {}
    for tool in tools:
        named.setdefault(tool.name, []).append(tool)
    return named


def diff_lists(old: Iterable[Definition], new: Iterable[Definition]) -> ListDiff:
    """A removed tool is breaking. An added one is risky, since a model reads it."""
    before, after = _by_name(old), _by_name(new)
    added, removed = sorted(after.keys() - before.keys()), sorted(before.keys() - after.keys())
    changed: dict[str, ToolDiff] = {}
    pool = _STEPS_POOLED
    for name in sorted(before.keys() & after.keys()):
        diffs = []
        for tool in after[name]:
            budget = Budget()
            budget.left = allowed = min(budget.left, pool + _STEPS_EACH)
            # Where a name is listed twice, each definition must be a known one.
            known = tool if len(before[name]) > 1 and tool in before[name] else before[name][0]
            diffs.append(diff_tools(known, tool, budget))
            pool = max(pool - max(allowed - budget.left - _STEPS_EACH, 0), 0)
        severity = worst(diff.severity for diff in diffs)
        if diff := next((each for each in diffs if each.changes and each.severity == severity), None):
            changed[name] = diff

    findings = [
        Change(name, "duplicate", "risky", f"listed {len(tools)} times")
        for name, tools in sorted(after.items())
        if len(tools) > max(len(before.get(name, ())), 1)
    ]
    if before and not after:
        message = "the list is suddenly empty, which is more often a fault or a lost permission than a release"
        findings.append(Change("tools", "emptied", "risky", message))
    severities: list[Severity] = [diff.severity for diff in changed.values()]
    severities += [finding.severity for finding in findings]
    severities.append("breaking" if removed else "risky" if added else "cosmetic")
    renamed = removed and added and likely_renames((before[n][0] for n in removed), (after[n][0] for n in added))
    return ListDiff(tuple(added), tuple(removed), renamed or (), changed, tuple(findings), worst(severities))
