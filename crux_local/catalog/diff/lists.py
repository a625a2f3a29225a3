"""The diff of two tool lists."""

from collections.abc import Iterable, Iterator

from crux_local.catalog.definitions import Definition
from crux_local.catalog.diff.findings import (
    WORST_FIRST,
    Change,
    Harm,
    ListDiff,
    Rename,
    Severity,
    ToolDiff,
    harm_of,
    worst,
)
from crux_local.catalog.diff.proof.budget import Budget
from crux_local.catalog.diff.renames import likely_renames
from crux_local.catalog.diff.tools import diff_tools, not_portable, review_new_tool
from crux_local.catalog.portability import count_refusals

# Every tool may take a few steps. The hard ones draw on a pool, so a list full of them still ends soon.
_STEPS_EACH = 5_000
_STEPS_POOLED = 6_000_000


def _by_name(tools: Iterable[Definition]) -> dict[str, list[Definition]]:
    named: dict[str, list[Definition]] = {}
    for tool in tools:
        named.setdefault(tool.name, []).append(tool)
    return named


class _Pool:
    def __init__(self) -> None:
        self._steps = _STEPS_POOLED

    def diff(self, old: Definition, new: Definition) -> ToolDiff:
        budget = Budget()
        budget.left = allowed = min(budget.left, self._steps + _STEPS_EACH)
        diff = diff_tools(old, new, budget)
        drawn = max(allowed - budget.left - _STEPS_EACH, 0)
        self._steps = max(self._steps - drawn, 0)
        return diff


def diff_lists(old: Iterable[Definition], new: Iterable[Definition]) -> ListDiff:
    """A removed tool is breaking. An added one is risky, since a model reads it."""
    before, after = _by_name(old), _by_name(new)
    added, removed = sorted(after.keys() - before.keys()), sorted(before.keys() - after.keys())
    pool = _Pool()
    changed: dict[str, ToolDiff] = {}
    for name in sorted(before.keys() & after.keys()):
        # Where a name is listed twice, each definition must be a known one.
        unknown = [tool for tool in after[name] if len(before[name]) == 1 or tool not in before[name]]
        diffs = [pool.diff(before[name][0], tool) for tool in unknown]
        if any(diff.changes for diff in diffs):
            changed[name] = _worst_diff(diffs)

    renamed: tuple[Rename, ...] = ()
    if removed and added:
        renamed = likely_renames((before[name][0] for name in removed), (after[name][0] for name in added))
    former = {rename.new: before[rename.old][0] for rename in renamed}
    new_tools = {
        name: _worst_diff(
            [pool.diff(former[name], tool) if name in former else review_new_tool(tool) for tool in after[name]]
        )
        for name in added
    }

    findings = tuple(_list_findings(before, after))
    severities: list[Severity] = [diff.severity for diff in changed.values()]
    severities += [finding.severity for finding in findings]
    severities.append("breaking" if removed else "risky" if added else "cosmetic")
    return ListDiff(
        added=tuple(added),
        removed=tuple(removed),
        renamed=renamed,
        changed=changed,
        findings=findings,
        severity=worst(severities),
        new_tools=new_tools,
    )


def _worst_diff(diffs: list[ToolDiff]) -> ToolDiff:
    """Of those for the definitions that share a name."""

    def rank(diff: ToolDiff) -> tuple[int, int]:
        return WORST_FIRST.index(diff.severity), min(map(harm_of, diff.changes), default=len(Harm) + 1)

    return min(diffs, key=rank)


def _list_findings(before: dict[str, list[Definition]], after: dict[str, list[Definition]]) -> Iterator[Change]:
    known_rules = {refusal.rule for refusal in count_refusals(len(before))}
    for refusal in count_refusals(len(after)):
        if refusal.rule not in known_rules:
            yield not_portable(refusal)
    for name, tools in sorted(after.items()):
        if len(tools) > max(len(before.get(name, ())), 1):
            yield Change(name, "duplicate", "risky", f"listed {len(tools)} times")
    if before and not after:
        message = "the list is suddenly empty, which is more often a fault or a lost permission than a release"
        yield Change("tools", "emptied", "risky", message)
