"""The diff of a tool's input or output schema: whether the new schema is compatible, and the changes behind that."""

import json
from typing import Any, NamedTuple

from crux_local.catalog.diff.compatibility import SchemaComparison
from crux_local.catalog.diff.merged_schemas import MergedSchema
from crux_local.catalog.diff.results import Change, Compatibility
from crux_local.catalog.diff.schema_changes import ChangeFinder
from crux_local.catalog.diff.texts import find_unreported_text
from crux_local.catalog.json_schema.budget import Budget, BudgetExhaustedError, WorkTimer
from crux_local.catalog.json_schema.documents import EveryKeywordDocument, SchemaDocument
from crux_local.catalog.json_schema.instances import format_values, is_same_json, sorted_json
from crux_local.catalog.json_schema.normal_form import expand_nullable

# These limits are for the two schemas of a tool together. Both times count from the start of its diff.
SOLVER_STEPS = 600_000
_SOLVER_SECONDS = 0.55
_DESCRIBING_STEPS = 600_000
_DESCRIBING_SECONDS = 0.7


class ToolBudgets:
    """Describing the changes has a budget of its own, so that they are still listed when the solver has given up."""

    def __init__(self, solver_steps: int = SOLVER_STEPS) -> None:
        timer = WorkTimer()
        self.solver = Budget(solver_steps, _SOLVER_SECONDS, timer)
        self.describing = Budget(_DESCRIBING_STEPS, _DESCRIBING_SECONDS, timer)


class SchemaDiff(NamedTuple):
    compatibility: Compatibility
    changes: list[Change]
    witness: Any = None
    witness_lacks_defaults: bool = False


def diff_schemas(old: Any, new: Any, budgets: ToolBudgets, *, is_output: bool) -> SchemaDiff:
    """Only an output schema can be None."""
    if is_same_json(old, new):
        return SchemaDiff("cosmetic", [])
    path = "outputSchema" if is_output else "inputSchema"
    if new is None:
        return SchemaDiff("breaking", [Change(path, "schema", "breaking", "no longer promised", old=old)])
    if old is None:
        added = Change(path, "schema", "compatible", "now promised", new=new)
        return SchemaDiff("compatible", [added, *find_unreported_text(path, None, new, reported=[])])

    old_document = SchemaDocument(expand_nullable(old))
    new_document = SchemaDocument(expand_nullable(new))
    sender, receiver = (new_document, old_document) if is_output else (old_document, new_document)
    comparison = SchemaComparison(sender, receiver, budgets.solver)
    compatibility, witness = comparison.find_compatibility(closed_root=not is_output)

    finder = ChangeFinder(comparison, compatibility, budgets.describing, is_output=is_output)
    changes: list[Change] = []
    if comparison.sender.has_ignored_keywords or comparison.receiver.has_ignored_keywords:
        # Many validators apply what the draft ignores, such as keywords beside `$ref`. The verdict goes by the draft,
        # but a witness that suits them too is better, and what narrows the schema only for them is risky.
        documents = EveryKeywordDocument(sender.root), EveryKeywordDocument(receiver.root)
        full_comparison = SchemaComparison(*documents, budgets.solver)
        full_compatibility, full_witness = full_comparison.find_compatibility(closed_root=not is_output)
        if compatibility == full_compatibility == "breaking":
            witness = full_witness
        elif compatibility in ("cosmetic", "compatible") and full_compatibility in ("breaking", "unknown"):
            finder = ChangeFinder(full_comparison, "unknown", budgets.describing, is_output=is_output)
            message = "may break callers where a validator applies the keywords that its draft ignores"
            changes.append(Change(path, "constraint", "risky", message))

    changes += _list_changes(finder, path)
    changes += list(find_unreported_text(path, old, new, reported=changes))
    if not is_output and _has_type_object(old) and not _has_type_object(new):
        message = 'no longer has type "object", which MCP requires, so clients refuse the tool'
        changes.append(Change(path, "schema", "breaking", message))
    if not is_output and all(change.severity in ("cosmetic", "compatible") for change in changes):
        changes += _find_lost_defaults(path, old_document, new_document)
    summary = _summarize(path, compatibility, changes, comparison, is_output=is_output)
    if summary:
        changes.append(summary)

    if compatibility == "breaking" and any(change.kind == "required_with_default" for change in changes):
        better_witness = _find_witness_despite_defaults(comparison, budgets.solver)
        if better_witness is None:
            return SchemaDiff(compatibility, changes, witness, witness_lacks_defaults=True)
        witness = better_witness
    return SchemaDiff(compatibility, changes, witness)


def _list_changes(finder: ChangeFinder, path: str) -> list[Change]:
    changes: list[Change] = []
    try:
        # The changes are taken one by one, to keep those that were found before a limit was reached.
        for change in finder.find_changes(path):
            changes.append(change)
    except (BudgetExhaustedError, RecursionError):
        changes.append(Change(path, "unsettled", "risky", "too intricate to list every change"))
    return changes


def _find_lost_defaults(path: str, old: SchemaDocument, new: SchemaDocument) -> list[Change]:
    """`ChangeFinder` does not go everywhere, such as along a reference under `then`."""

    def defaults_by_json(document: SchemaDocument) -> dict[str, Any]:
        defaults = [schema.get("default") for schema in document.reachable.values()]
        return {sorted_json(default): default for default in defaults if default is not None}

    old_defaults = defaults_by_json(old)
    lost = [old_defaults[text] for text in sorted(old_defaults.keys() - defaults_by_json(new).keys())]
    return [Change(path, "default", "risky", f"no longer has the default {format_values(*lost)}")] if lost else []


def _summarize(
    path: str, compatibility: Compatibility, changes: list[Change], comparison: SchemaComparison, *, is_output: bool
) -> Change | None:
    """A change that states the compatibility, where no other change does."""
    if compatibility == "unknown":
        problems = [*comparison.receiver.problems, *comparison.sender.problems]
        reason = problems[0] if problems else "neither a proof nor a witness was found"
        return Change(path, "unsettled", "risky", f"cannot tell whether this breaks callers: {reason}")
    if compatibility == "breaking" and not any(change.severity == "breaking" for change in changes):
        message = "allows results that it ruled out" if is_output else "rejects arguments that it accepted"
        return Change(path, "constraint", "breaking", message)
    if compatibility == "compatible" and all(change.severity == "cosmetic" for change in changes):
        return Change(path, "constraint", "compatible", "restructured without breaking callers")
    return None if changes else Change(path, "respelled", "cosmetic", "written differently, to the same effect")


def _find_witness_despite_defaults(comparison: SchemaComparison, budget: Budget) -> Any:
    """Arguments that even a server which fills in defaults rejects, or None."""
    if budget.is_exhausted:
        return None
    lenient = SchemaDocument(json.loads(sorted_json(comparison.receiver.document.root)))
    try:
        _stop_requiring_defaults(lenient, budget)
    except (BudgetExhaustedError, RecursionError):
        return None
    lenient_comparison = SchemaComparison(comparison.sender.document, lenient, budget)
    compatibility, witness = lenient_comparison.find_compatibility(closed_root=True)
    return witness if compatibility == "breaking" and comparison.confirm_witness(witness) else None


def _stop_requiring_defaults(document: SchemaDocument, budget: Budget) -> None:
    for schema in document.reachable.values():
        if isinstance(schema.get("required"), list):
            properties = MergedSchema(document, [schema], budget).properties
            schema["required"] = [
                name
                for name in schema["required"]
                if not MergedSchema(document, properties.get(str(name), []), budget).values("default")
            ]


def _has_type_object(schema: Any) -> bool:
    return isinstance(schema, dict) and schema.get("type") == "object"
