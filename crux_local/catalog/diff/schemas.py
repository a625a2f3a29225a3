"""The diff of an input or an output schema: a proven verdict, and the changes behind it."""

import json
from typing import Any, NamedTuple

from crux_local.catalog.diff.descriptions import Describer
from crux_local.catalog.diff.findings import Change, Verdict
from crux_local.catalog.diff.nullable import with_null_spelled_out
from crux_local.catalog.diff.outline import Outline
from crux_local.catalog.diff.proof.budget import Budget, Exhausted
from crux_local.catalog.diff.proof.comparison import Comparison
from crux_local.catalog.diff.texts import unreported_text
from crux_local.catalog.documents import Document, as_text


class SchemaDiff(NamedTuple):
    verdict: Verdict
    witness: Any
    changes: list[Change]
    witness_lacks_defaults: bool = False


def diff_schemas(old: Any, new: Any, budget: Budget, *, output: bool) -> SchemaDiff:
    if old == new and as_text(old) == as_text(new):
        return SchemaDiff("cosmetic", None, [])
    path = "outputSchema" if output else "inputSchema"
    if new is None:
        return SchemaDiff("breaking", None, [Change(path, "schema", "breaking", "no longer promised", old)])
    if old is None:
        added = Change(path, "schema", "compatible", "now promised", new=new)
        return SchemaDiff("compatible", None, [added, *unreported_text(path, None, new, [])])

    before, after = Document(with_null_spelled_out(old)), Document(with_null_spelled_out(new))
    comparison = Comparison(after, before, budget) if output else Comparison(before, after, budget)
    verdict, witness = comparison.verdict(closed_root=not output)
    changes: list[Change] = []
    try:
        # One by one, to keep those that came before a limit. Describing has a budget of its own.
        describer = Describer(comparison, verdict, Budget(), output=output)
        for change in describer.changes(path, [before.root], [after.root]):
            changes.append(change)
    except (Exhausted, RecursionError):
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


def _witness_despite_defaults(before: Document, after: Document, comparison: Comparison, budget: Budget) -> Any:
    """Arguments that are rejected even by a server that fills in defaults, or None."""
    lenient = Document(json.loads(as_text(after.root)))
    try:
        for schema in lenient.reachable.values():
            if isinstance(schema.get("required"), list):
                properties = Outline(lenient, [schema]).properties
                budget.spend(10 * len(properties))
                defaulted = {name for name, each in properties.items() if Outline(lenient, each).values("default")}
                schema["required"] = [name for name in schema["required"] if str(name) not in defaulted]
    except (Exhausted, RecursionError):
        return None
    verdict, witness = Comparison(before, lenient, budget).verdict(closed_root=True)
    return witness if verdict == "breaking" and comparison.confirms(witness) else None


def _is_object_schema(schema: Any) -> bool:
    return isinstance(schema, dict) and schema.get("type") == "object"


def _summary(path: str, verdict: Verdict, changes: list[Change], comparison: Comparison, output: bool) -> Change | None:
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
