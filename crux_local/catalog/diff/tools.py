"""The diff of two listings, the diff of one tool, and what there is to review in a new tool."""

from collections.abc import Iterable, Iterator
from typing import Any

from crux_local.catalog.definitions import Definition
from crux_local.catalog.diff.renames import find_renames, split_words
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
from crux_local.catalog.diff.schema_changes import describe_new_value
from crux_local.catalog.diff.schemas import SOLVER_STEPS, SchemaDiff, ToolBudgets, diff_schemas
from crux_local.catalog.diff.texts import TEXT_KEYWORDS, diff_text, find_unreported_text
from crux_local.catalog.json_schema.documents import SchemaDocument, declared_properties
from crux_local.catalog.json_schema.instances import sorted_json
from crux_local.catalog.json_schema.subschemas import list_subschemas
from crux_local.catalog.portability.refusals import ProviderRefusal, count_refusals, name_refusals, schema_refusals
from crux_local.privacy.digests import digests_differ

# The solver may take this many steps for every tool. Harder tools draw on a pool, so a listing full of them ends soon.
_STEPS_FOR_EVERY_TOOL = 10_000
_STEPS_IN_POOL = 6_000_000

# The value of each hint that promises safety. A hint that is absent has the other value.
_SAFE_HINTS = {"readOnlyHint": True, "destructiveHint": False, "idempotentHint": True, "openWorldHint": False}
# Words in the names of a tool and its parameters, as `split_words` gives them.
_SHELL_WORDS = frozenset({"shell", "bash", "powershell", "repl", "eval"})
_RUN_WORDS = frozenset({"run", "exec", "execute", "evaluate"})
_CODE_WORDS = frozenset({"code", "command", "cmd", "script", "expression", "function", "python", "javascript", "sql"})

# A listing can have several definitions under one name.
DefinitionsByName = dict[str, list[Definition]]


def diff_lists(old: Iterable[Definition], new: Iterable[Definition]) -> ListDiff:
    """A removed tool is breaking. An added tool is risky, since a model reads its text."""
    old_tools = _group_by_name(old)
    new_tools = _group_by_name(new)
    added = sorted(new_tools.keys() - old_tools.keys())
    removed = sorted(old_tools.keys() - new_tools.keys())
    pool = _StepPool()

    changed: dict[str, ToolDiff] = {}
    for name in sorted(old_tools.keys() & new_tools.keys()):
        known = old_tools[name]
        # Where a name was listed twice, either of its definitions counts as unchanged.
        diffs = [pool.diff_tools(known[0], tool) for tool in new_tools[name] if len(known) == 1 or tool not in known]
        if any(diff.changes for diff in diffs):
            changed[name] = min(diffs, key=_worst_diff_first)

    renamed: tuple[Rename, ...] = ()
    if removed and added:
        renamed = find_renames((old_tools[name][0] for name in removed), (new_tools[name][0] for name in added))
    before_rename = {rename.new: old_tools[rename.old][0] for rename in renamed}
    reviews: dict[str, ToolDiff] = {}
    for name in added:
        if name in before_rename:
            diffs = [pool.diff_tools(before_rename[name], tool) for tool in new_tools[name]]
        else:
            diffs = [review_new_tool(tool) for tool in new_tools[name]]
        reviews[name] = min(diffs, key=_worst_diff_first)

    findings = tuple(_compare_whole_listings(old_tools, new_tools))
    severities = [diff.severity for diff in changed.values()] + [finding.severity for finding in findings]
    if removed:
        severities.append("breaking")
    if added:
        severities.append("risky")
    return ListDiff(
        added=tuple(added),
        removed=tuple(removed),
        renamed=renamed,
        changed=changed,
        findings=findings,
        severity=worst_severity(severities),
        new_tools=reviews,
    )


def diff_tools(old: Definition, new: Definition, budgets: ToolBudgets | None = None) -> ToolDiff:
    """Names are not compared, so this also serves for a rename.

    A definition without an input schema is only partly reported, so a field that it lacks is not taken for a change.
    """
    if budgets is None:
        budgets = ToolBudgets()
    partial = [definition for definition in (old, new) if definition.input_schema is None]
    fields = ("output_schema", "title", "description", "annotations", "meta_digest")
    unreported = {field for definition in partial for field in fields if getattr(definition, field) is None}

    inputs = outputs = SchemaDiff("unknown" if partial else "cosmetic", [])
    if not partial:
        inputs = diff_schemas(old.input_schema, new.input_schema, budgets, is_output=False)
    if "output_schema" not in unreported:
        outputs = diff_schemas(old.output_schema, new.output_schema, budgets, is_output=True)
    changes = inputs.changes + outputs.changes
    if inputs.changes:
        is_respelled = inputs.compatibility == "cosmetic"
        changes += _find_new_refusals(old.input_schema, new.input_schema, is_respelled=is_respelled)
    if "title" not in unreported:
        changes += diff_text("title", "title", old.title, new.title)
    if "description" not in unreported:
        changes += diff_text("description", "description", old.description, new.description)
    if "annotations" not in unreported:
        changes += _diff_annotations(old.annotations, new.annotations)
    if "meta_digest" not in unreported and digests_differ(old.meta_digest, new.meta_digest):
        changes.append(Change("_meta", "meta", "risky", "changed; only a digest of it is kept"))
    return ToolDiff(
        input=inputs.compatibility,
        witness=inputs.witness,
        changes=sort_by_priority(changes),
        severity=worst_severity(change.severity for change in changes),
        output=outputs.compatibility,
        output_witness=outputs.witness,
        witness_lacks_defaults=inputs.witness_lacks_defaults,
    )


def review_new_tool(tool: Definition) -> ToolDiff:
    """All the text that a model reads of the tool, and whatever else makes it worth a closer look."""
    changes = [*diff_text("description", "description", None, tool.description)]
    changes += diff_text("title", "title", None, tool.title)
    changes += [change for change in _diff_annotations(None, tool.annotations) if change.kind != "hint"]
    changes += _list_schema_texts("inputSchema", tool.input_schema)
    changes += _list_schema_texts("outputSchema", tool.output_schema)
    changes += [change for change in diff_text("name", "name", None, tool.name) if change.suspicious]
    # A prefix mends a bad first character, and the diff does not know whether the tool is given a prefix.
    refusals = [refusal for refusal in name_refusals(tool.name) if refusal.rule != "name_start"]
    changes += map(_describe_refusal, refusals + schema_refusals(tool.input_schema))
    if _may_run_code(tool):
        changes.append(Change("name", "runs_code", "risky", "suggests that it runs code or commands"))
    return ToolDiff(input="compatible", witness=None, changes=sort_by_priority(changes), severity="risky")


class _StepPool:
    def __init__(self) -> None:
        self._steps_left = _STEPS_IN_POOL

    def diff_tools(self, old: Definition, new: Definition) -> ToolDiff:
        allowed = min(SOLVER_STEPS, self._steps_left + _STEPS_FOR_EVERY_TOOL)
        budgets = ToolBudgets(solver_steps=allowed)
        diff = diff_tools(old, new, budgets)
        taken = allowed - budgets.solver.steps_left
        self._steps_left -= max(taken - _STEPS_FOR_EVERY_TOOL, 0)
        return diff


def _group_by_name(tools: Iterable[Definition]) -> DefinitionsByName:
    by_name: DefinitionsByName = {}
    for tool in tools:
        by_name.setdefault(tool.name, []).append(tool)
    return by_name


def _worst_diff_first(diff: ToolDiff) -> tuple[int, int]:
    return WORST_FIRST.index(diff.severity), min(map(change_priority, diff.changes), default=len(Priority) + 1)


def _compare_whole_listings(old: DefinitionsByName, new: DefinitionsByName) -> Iterator[Change]:
    rules_broken_before = {refusal.rule for refusal in count_refusals(len(old))}
    for refusal in count_refusals(len(new)):
        if refusal.rule not in rules_broken_before:
            yield _describe_refusal(refusal)
    for name, tools in sorted(new.items()):
        if len(tools) > max(len(old.get(name, ())), 1):
            yield Change(name, "duplicate", "risky", f"listed {len(tools)} times")
    if old and not new:
        message = "the list is suddenly empty, which is more often a fault or a lost permission than a release"
        yield Change("tools", "emptied", "risky", message)


def _find_new_refusals(old_schema: Any, new_schema: Any, *, is_respelled: bool) -> Iterator[Change]:
    refusals = schema_refusals(new_schema)
    if not refusals:
        return
    refused_before = {(refusal.rule, refusal.path) for refusal in schema_refusals(old_schema)}
    rules_broken_before = {rule for rule, _ in refused_before}
    for refusal in refusals:
        # Moving a definition changes its path, and gives no provider a new reason to refuse it.
        has_moved = is_respelled and refusal.rule in rules_broken_before
        if (refusal.rule, refusal.path) not in refused_before and not has_moved:
            yield _describe_refusal(refusal)


def _describe_refusal(refusal: ProviderRefusal) -> Change:
    message = f"{refusal.problem}, which fails every request to {refusal.refused_by}"
    return Change(refusal.path, "not_portable", "risky", message, new=refusal)


def _list_schema_texts(path: str, schema: Any) -> list[Change]:
    changes: list[Change] = []
    subschemas = list_subschemas(SchemaDocument(schema), path) if isinstance(schema, dict) else []
    for subschema in subschemas:
        for keyword in TEXT_KEYWORDS:
            if isinstance(subschema.schema.get(keyword), str):
                changes += diff_text(subschema.path, keyword, None, subschema.schema[keyword])
    return [*changes, *find_unreported_text(path, None, schema, reported=changes)]


def _may_run_code(tool: Definition) -> bool:
    """This is a guess, which affects only the tool's priority."""
    name_words = split_words(tool.name)
    if name_words & _SHELL_WORDS:
        return True
    parameter_names = {name.lower() for name in declared_properties(tool.input_schema)}
    return bool(name_words & _RUN_WORDS) and bool((name_words | parameter_names) & _CODE_WORDS)


def _diff_annotations(old_annotations: Any, new_annotations: Any) -> Iterator[Change]:
    all_old = _annotations_by_name(old_annotations)
    all_new = _annotations_by_name(new_annotations)
    for name in sorted(all_old.keys() | all_new.keys()):
        old, new = all_old.get(name), all_new.get(name)
        if old is new or sorted_json(old) == sorted_json(new):
            continue
        path = f"annotations.{name}"
        message = describe_new_value(name, [] if old is None else [old], [] if new is None else [new])
        if name in _SAFE_HINTS and isinstance(old, bool | None) and isinstance(new, bool | None):
            yield Change(path, "hint", _hint_severity(name, old, new), message, old=old, new=new)
        elif isinstance(old, str | None) and isinstance(new, str | None):
            yield from diff_text(path, name, old, new)
        else:
            yield Change(path, "keyword", "risky", message, old=old, new=new)
            yield from find_unreported_text(path, old, new, reported=[])


def _annotations_by_name(annotations: Any) -> dict[str, Any]:
    """A server can send any JSON as its annotations. What is not an object is compared under the name `value`."""
    if isinstance(annotations, dict):
        return annotations
    return {"value": annotations} if annotations else {}


def _hint_severity(name: str, old: bool | None, new: bool | None) -> Severity:
    # A tool counts as destructive by default, but it is worth knowing when a server starts to say so.
    if old is _SAFE_HINTS[name] or (name == "destructiveHint" and new):
        return "risky"
    return "compatible" if new is _SAFE_HINTS[name] else "cosmetic"
