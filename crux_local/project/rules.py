"""What a change to a server's tools does to the author's rules."""

from collections.abc import Iterable, Iterator

from crux_local.catalog.definitions import Definition
from crux_local.catalog.diff.renames import find_renames
from crux_local.catalog.diff.results import Change, sort_by_priority
from crux_local.runs.vocabulary import AuthoredSettings
from crux_local.runtime.selection import Selection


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
