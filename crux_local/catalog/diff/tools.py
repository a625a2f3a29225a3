from collections.abc import Iterable, Iterator
from typing import Any

from crux_local.catalog.definitions import Definition
from crux_local.catalog.diff.renames import find_renames, words_in
from crux_local.catalog.diff.results import (
    WORST_FIRST,
    Change,
    ListDiff,
    Priority,
    Rename,
    Severity,
    ToolDiff,
    change_priority,
    sort_by_priority,
    worst_severity,
)
from crux_local.catalog.diff.schema_changes import transition
from crux_local.catalog.diff.schemas import SchemaDiff, diff_schemas
from crux_local.catalog.diff.texts import TEXT_KEYWORDS, text_change, unreported_text
from crux_local.catalog.json_schema.budget import Budget
from crux_local.catalog.json_schema.documents import SchemaDocument
from crux_local.catalog.json_schema.instances import sorted_json
from crux_local.catalog.json_schema.subschemas import list_subschemas
from crux_local.catalog.portability.refusals import ProviderRefusal, count_refusals, name_refusals, schema_refusals
from crux_local.privacy.digests import digests_differ

# The value of each hint that promises safety. A hint that is absent has the other.
_SAFE = {"readOnlyHint": True, "destructiveHint": False, "idempotentHint": True, "openWorldHint": False}

# Words in the names of a tool and its parameters, without a final "s", as `words_in` gives them.
_SHELLS = frozenset({"shell", "bash", "powershell", "repl", "eval"})

_RUNNING = frozenset({"run", "exec", "execute", "evaluate"})

_CODE = frozenset({"code", "command", "cmd", "script", "expression", "function", "python", "javascript", "sql"})


def diff_tools(old: Definition, new: Definition, budget: Budget | None = None) -> ToolDiff:
    """Names are not compared, so this also serves for a rename.

    A definition without an input schema is a partial report: what it lacks is not taken for a change.
    """
    budget = budget or Budget()
    partial = old.input_schema is None or new.input_schema is None

    def comparable(field: str) -> bool:
        return all(getattr(each, field) is not None or each.input_schema is not None for each in (old, new))

    inputs = outputs = SchemaDiff("unknown" if partial else "cosmetic", None, [])
    if not partial:
        inputs = diff_schemas(old.input_schema, new.input_schema, budget, output=False)
    if comparable("output_schema"):
        outputs = diff_schemas(old.output_schema, new.output_schema, budget, output=True)
    changes = inputs.changes + outputs.changes
    if not partial and inputs.changes:
        changes += _new_refusals(old.input_schema, new.input_schema, is_respelled=inputs.verdict == "cosmetic")
    for field in ("title", "description"):
        if comparable(field):
            changes += text_change(field, field, getattr(old, field), getattr(new, field))
    if comparable("annotations"):
        changes += _annotation_changes(old.annotations, new.annotations)
    if comparable("meta_digest") and digests_differ(old.meta_digest, new.meta_digest):
        changes.append(Change("_meta", "meta", "risky", "changed; only a digest of it is kept"))
    return ToolDiff(
        input=inputs.verdict,
        witness=inputs.witness,
        changes=sort_by_priority(changes),
        severity=worst_severity(change.severity for change in changes),
        output=outputs.verdict,
        output_witness=outputs.witness,
        witness_lacks_defaults=inputs.witness_lacks_defaults,
    )


def review_new_tool(tool: Definition) -> ToolDiff:
    """All the text that a model reads of the tool, and whatever else makes it worth a closer look."""
    changes = [*text_change("description", "description", None, tool.description)]
    changes += text_change("title", "title", None, tool.title)
    changes += [change for change in _annotation_changes(None, tool.annotations) if change.kind != "hint"]
    changes += _texts_in("inputSchema", tool.input_schema)
    changes += _texts_in("outputSchema", tool.output_schema)
    changes += [change for change in text_change("name", "name", None, tool.name) if change.suspicious]
    # A prefix mends a bad first character, and the diff does not know whether there is one.
    refusals = [refusal for refusal in name_refusals(tool.name) if refusal.rule != "name_start"]
    changes += map(not_portable, refusals + schema_refusals(tool.input_schema))
    if _may_run_code(tool):
        changes.append(Change("name", "runs_code", "risky", "suggests that it runs code or commands"))
    return ToolDiff(input="compatible", witness=None, changes=sort_by_priority(changes), severity="risky")


def not_portable(refusal: ProviderRefusal) -> Change:
    message = f"{refusal.problem}, which fails every request to {refusal.refused_by}"
    return Change(refusal.path, "not_portable", "risky", message, new=refusal)


def _new_refusals(old: Any, new: Any, *, is_respelled: bool) -> Iterator[Change]:
    refusals = schema_refusals(new)
    earlier = schema_refusals(old) if refusals else []
    known = {(refusal.rule, refusal.path) for refusal in earlier}
    known_rules = {refusal.rule for refusal in earlier}
    for refusal in refusals:
        # Moving a definition changes its path, and gives no provider a new reason to refuse it.
        has_moved = is_respelled and refusal.rule in known_rules
        if (refusal.rule, refusal.path) not in known and not has_moved:
            yield not_portable(refusal)


def _texts_in(path: str, schema: Any) -> list[Change]:
    changes: list[Change] = []
    for place in list_subschemas(SchemaDocument(schema), path) if isinstance(schema, dict) else ():
        for keyword in TEXT_KEYWORDS:
            if isinstance(place.schema.get(keyword), str):
                changes += text_change(place.path, keyword, None, place.schema[keyword])
    return [*changes, *unreported_text(path, None, schema, changes)]


def _may_run_code(tool: Definition) -> bool:
    """A guess, which only ranks the tool."""
    name = words_in(tool.name)
    properties = tool.input_schema.get("properties") if isinstance(tool.input_schema, dict) else None
    parameters = {each.lower() for each in properties} if isinstance(properties, dict) else set()
    return bool(name & _SHELLS or (name & _RUNNING and (name | parameters) & _CODE))


def _annotation_changes(old: Any, new: Any) -> Iterator[Change]:
    before, after = (each if isinstance(each, dict) else {"value": each or None} for each in (old, new))
    for name in sorted(before.keys() | after.keys()):
        was, now, path = before.get(name), after.get(name), f"annotations.{name}"
        if was is now or sorted_json(was) == sorted_json(now):
            continue
        message = transition(name, [] if was is None else [was], [] if now is None else [now])
        if name in _SAFE and all(isinstance(each, bool | None) for each in (was, now)):
            yield Change(path, "hint", _hint_severity(name, was, now), message, was, now)
        elif all(isinstance(each, str | None) for each in (was, now)):
            yield from text_change(path, name, was, now)
        else:
            yield Change(path, "keyword", "risky", message, was, now)
            yield from unreported_text(path, was, now, [])


def _hint_severity(name: str, was: bool | None, now: bool | None) -> Severity:
    # Destructive is the default, but a server that starts to say so is worth hearing.
    if was is _SAFE[name] or (name == "destructiveHint" and now):
        return "risky"
    return "compatible" if now is _SAFE[name] else "cosmetic"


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
        renamed = find_renames((before[name][0] for name in removed), (after[name][0] for name in added))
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
        severity=worst_severity(severities),
        new_tools=new_tools,
    )


def _worst_diff(diffs: list[ToolDiff]) -> ToolDiff:
    """Of those for the definitions that share a name."""

    def rank(diff: ToolDiff) -> tuple[int, int]:
        return WORST_FIRST.index(diff.severity), min(map(change_priority, diff.changes), default=len(Priority) + 1)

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
