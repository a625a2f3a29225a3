"""The diff of one tool."""

from collections.abc import Iterator
from typing import Any

from crux_local.catalog.definitions import Definition
from crux_local.catalog.diff.documents import as_text
from crux_local.catalog.diff.findings import Change, Severity, ToolDiff, worst, worst_first
from crux_local.catalog.diff.proof.budget import Budget
from crux_local.catalog.diff.schemas import SchemaDiff, diff_schemas
from crux_local.catalog.diff.texts import text_change
from crux_local.catalog.diff.wording import transition
from crux_local.privacy.digests import digests_differ

# The value of each hint that promises safety. A hint that is absent has the other.
_SAFE = {"readOnlyHint": True, "destructiveHint": False, "idempotentHint": True, "openWorldHint": False}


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
        changes=worst_first(changes),
        severity=worst(change.severity for change in changes),
        output=outputs.verdict,
        output_witness=outputs.witness,
    )


def _annotation_changes(old: Any, new: Any) -> Iterator[Change]:
    before, after = (each if isinstance(each, dict) else {"value": each or None} for each in (old, new))
    for name in sorted(before.keys() | after.keys()):
        was, now, path = before.get(name), after.get(name), f"annotations.{name}"
        if was is now or as_text(was) == as_text(now):
            continue
        message = transition(name, [] if was is None else [was], [] if now is None else [now])
        if name in _SAFE and all(isinstance(each, bool | None) for each in (was, now)):
            yield Change(path, "hint", _hint_severity(name, was, now), message, was, now)
        elif all(isinstance(each, str | None) for each in (was, now)):
            yield from text_change(path, name, was, now)
        else:
            yield Change(path, "keyword", "risky", message, was, now)


def _hint_severity(name: str, was: bool | None, now: bool | None) -> Severity:
    # Destructive is the default, but a server that starts to say so is worth hearing.
    if was is _SAFE[name] or (name == "destructiveHint" and now):
        return "risky"
    return "compatible" if now is _SAFE[name] else "cosmetic"
