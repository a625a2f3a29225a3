"""The diff of an input or an output schema: a proven verdict, and the changes behind it."""

from typing import Any, NamedTuple

from crux_local.catalog.diff.descriptions import Describer
from crux_local.catalog.diff.documents import Document, as_text
from crux_local.catalog.diff.findings import Change, Verdict
from crux_local.catalog.diff.proof.budget import Budget, Exhausted
from crux_local.catalog.diff.proof.comparison import Comparison
from crux_local.catalog.diff.texts import unreported_text


class SchemaDiff(NamedTuple):
    verdict: Verdict
    witness: Any
    changes: list[Change]


def diff_schemas(old: Any, new: Any, budget: Budget, *, output: bool) -> SchemaDiff:
    if old == new and as_text(old) == as_text(new):
        return SchemaDiff("cosmetic", None, [])
    path = "outputSchema" if output else "inputSchema"
    if new is None:
        return SchemaDiff("breaking", None, [Change(path, "schema", "breaking", "no longer promised", old)])
    if old is None:
        added = Change(path, "schema", "compatible", "now promised", new=new)
        return SchemaDiff("compatible", None, [added, *unreported_text(path, None, new, [])])

    before, after = Document(old), Document(new)
    comparison = Comparison(after, before, budget) if output else Comparison(before, after, budget)
    verdict, witness = comparison.verdict(closed_root=not output)
    changes: list[Change] = []
    try:
        # One by one, to keep those that came before a limit. Describing has a budget of its own.
        for change in Describer(comparison, verdict, Budget(), output=output).changes(path, [old], [new]):
            changes.append(change)
    except (Exhausted, RecursionError):
        changes.append(Change(path, "unsettled", "risky", "too intricate to list every change"))
    changes += list(unreported_text(path, old, new, changes))
    if not output and _is_object_schema(old) and not _is_object_schema(new):
        changes.append(Change(path, "schema", "risky", 'no longer has type "object", which MCP requires'))
    if summary := _summary(path, verdict, changes, comparison, output):
        changes.append(summary)
    return SchemaDiff(verdict, witness, changes)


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
