"""The diff of an input or an output schema: a proven verdict, and the changes behind it."""

import json
from typing import Any, NamedTuple

from crux_local.catalog.diff.compatibility import SchemaComparison
from crux_local.catalog.diff.merged_schemas import MergedSchema
from crux_local.catalog.diff.results import Change, Compatibility
from crux_local.catalog.diff.schema_changes import Describer
from crux_local.catalog.diff.texts import unreported_text
from crux_local.catalog.json_schema.budget import Budget, BudgetExhaustedError
from crux_local.catalog.json_schema.documents import SchemaDocument
from crux_local.catalog.json_schema.instances import sorted_json
from crux_local.catalog.json_schema.normal_form import with_null_spelled_out


class SchemaDiff(NamedTuple):
    verdict: Compatibility
    witness: Any
    changes: list[Change]
    witness_lacks_defaults: bool = False


def diff_schemas(old: Any, new: Any, budget: Budget, *, output: bool) -> SchemaDiff:
    if old == new and sorted_json(old) == sorted_json(new):
        return SchemaDiff("cosmetic", None, [])
    path = "outputSchema" if output else "inputSchema"
    if new is None:
        return SchemaDiff("breaking", None, [Change(path, "schema", "breaking", "no longer promised", old)])
    if old is None:
        added = Change(path, "schema", "compatible", "now promised", new=new)
        return SchemaDiff("compatible", None, [added, *unreported_text(path, None, new, [])])

    before, after = SchemaDocument(with_null_spelled_out(old)), SchemaDocument(with_null_spelled_out(new))
    comparison = SchemaComparison(after, before, budget) if output else SchemaComparison(before, after, budget)
    verdict, witness = comparison.verdict(closed_root=not output)
    changes: list[Change] = []
    try:
        # One by one, to keep those that came before a limit. Describing has a budget of its own.
        describer = Describer(comparison, verdict, Budget(), output=output)
        for change in describer.changes(path, [before.root], [after.root]):
            changes.append(change)
    except (BudgetExhaustedError, RecursionError):
        changes.append(Change(path, "unsettled", "risky", "too intricate to list every change"))
    changes += list(unreported_text(path, old, new, changes))
    if not output and _is_object_schema(old) and not _is_object_schema(new):
        message = 'no longer has type "object", which MCP requires, so clients refuse the tool'
        changes.append(Change(path, "schema", "breaking", message))
    if summary := _summary(path, verdict, changes, comparison, output):
        changes.append(summary)
    if verdict == "breaking" and any(change.kind == "required_with_default" for change in changes):
        surer = _witness_despite_defaults(before, after, comparison, budget)
        return SchemaDiff(verdict, witness if surer is None else surer, changes, witness_lacks_defaults=surer is None)
    return SchemaDiff(verdict, witness, changes)


def _witness_despite_defaults(
    before: SchemaDocument, after: SchemaDocument, comparison: SchemaComparison, budget: Budget
) -> Any:
    """Arguments that are rejected even by a server that fills in defaults, or None."""
    lenient = SchemaDocument(json.loads(sorted_json(after.root)))
    try:
        for schema in lenient.reachable.values():
            if isinstance(schema.get("required"), list):
                properties = MergedSchema(lenient, [schema]).properties
                budget.spend(10 * len(properties))
                defaulted = {name for name, each in properties.items() if MergedSchema(lenient, each).values("default")}
                schema["required"] = [name for name in schema["required"] if str(name) not in defaulted]
    except (BudgetExhaustedError, RecursionError):
        return None
    verdict, witness = SchemaComparison(before, lenient, budget).verdict(closed_root=True)
    return witness if verdict == "breaking" and comparison.confirms(witness) else None


def _is_object_schema(schema: Any) -> bool:
    return isinstance(schema, dict) and schema.get("type") == "object"


def _summary(
    path: str, verdict: Compatibility, changes: list[Change], comparison: SchemaComparison, output: bool
) -> Change | None:
    """A change that states the verdict, where no other does."""
    if verdict == "unknown":
        problems = [*comparison.receiver.problems, *comparison.sender.problems]
        reason = problems[0] if problems else "neither a proof nor a witness was found"
        return Change(path, "unsettled", "risky", f"cannot tell whether this breaks callers: {reason}")
    if verdict == "breaking" and not any(change.severity == "breaking" for change in changes):
        message = "allows results that it ruled out" if output else "rejects arguments that it accepted"
        return Change(path, "constraint", "breaking", message)
    if verdict == "compatible" and all(change.severity == "cosmetic" for change in changes):
        return Change(path, "constraint", "compatible", "restructured without breaking callers")
    return None if changes else Change(path, "respelled", "cosmetic", "written differently, to the same effect")
