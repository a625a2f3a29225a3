"""Walks two schemas side by side and says, in words, what changed where."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from crux_local.catalog.diff.compatibility import SchemaComparison
from crux_local.catalog.diff.merged_schemas import MergedSchema, paired_branches
from crux_local.catalog.diff.results import Change, Compatibility, Severity
from crux_local.catalog.diff.texts import text_change
from crux_local.catalog.json_schema.budget import Budget
from crux_local.catalog.json_schema.documents import KEYWORDS, REFERENCES
from crux_local.catalog.json_schema.instances import format_values, sorted_json
from crux_local.catalog.json_schema.subschemas import property_path

# Values and their changes, as short clauses.


def transition(name: str, old: list[Any], new: list[Any]) -> str:
    if old and new:
        return f"{name} changed from {format_values(*old)} to {format_values(*new)}"
    return f"{name} is now {format_values(*new)}" if new else f"{name} is no longer {format_values(*old)}"


def type_change(old: list[Any], new: list[Any]) -> str:
    was, now = (" or ".join(map(str, names)) or "any" for names in (old, new))
    return f"type changed from {was} to {now}"


def enum_change(old: list[Any], new: list[Any]) -> str:
    if not (old and new):
        return f"now allows only {format_values(*new)}" if new else f"no longer limited to {format_values(*old)}"
    clauses = (("no longer allows", _without(old, new)), ("now allows", _without(new, old)))
    return "; ".join(f"{verb} {format_values(*values)}" for verb, values in clauses if values)


def _without(values: list[Any], others: list[Any]) -> list[Any]:
    texts = set(map(sorted_json, others))
    return [value for value in values if sorted_json(value) not in texts]


_CONSTRAINTS = frozenset().union(*KEYWORDS.values()) - {"format"}
# An outline does not look inside these. It holds a reference only if that leads nowhere.
_INDIRECT = ("then", "else", "dependentSchemas", "dependencies", *REFERENCES)


def _single(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else values or None


class Describer:
    def __init__(self, comparison: SchemaComparison, verdict: Compatibility, budget: Budget, *, output: bool) -> None:
        self._comparison, self._verdict, self._budget, self._output = comparison, verdict, budget, output
        self._old, self._new = self._flow(comparison.sender.document, comparison.receiver.document)
        self._noun = "field" if output else "parameter"
        self._seen: set[tuple[tuple[int, ...], ...]] = set()

    def _flow(self, old: Any, new: Any) -> tuple[Any, Any]:
        """Old and new as sender and receiver, or the other way about."""
        return (new, old) if self._output else (old, new)

    def changes(self, path: str, old: list[Any], new: list[Any]) -> Iterator[Change]:
        """A definition that is used in several places is reported at the first."""
        self._budget.spend(10)
        if (text := sorted_json(old)) == sorted_json(new) and 'ef":' not in text:
            return
        before, after = MergedSchema(self._old, old), MergedSchema(self._new, new)
        if bool(before.branches) != bool(after.branches):
            before, after = MergedSchema(self._old, old, split=False), MergedSchema(self._new, new, split=False)
        if any(each is False for each in old) != any(each is False for each in new):
            closed = any(each is False for each in new)
            message = "now accepts no value" if closed else "now accepts values"
            yield Change(path, "constraint", self._severity(closed != self._output), message)
        if before.unions != after.unions:
            yield from self._union_change(path, before, after)
        yield from self._keywords(path, before, after)
        inner = tuple(
            tuple(id(each) for group in groups for each in group)
            for side in (before, after)
            for groups in (side.properties.values(), side.members.values(), [side.branches])
        )
        if any(inner) and inner in self._seen:
            return
        self._seen.add(inner)
        yield from self._properties(path, before, after)
        for step in sorted(before.members.keys() | after.members.keys()):
            yield from self.changes(path + step, before.members.get(step, []), after.members.get(step, []))
        yield from self._branches(path, before, after)

    def _severity(self, narrows: bool) -> Severity:
        """A change is no worse than the verdict on the whole schema, which is the one that is proven."""
        if self._verdict == "cosmetic":
            return "cosmetic"
        if not narrows or self._verdict == "compatible":
            return "compatible"
        return "breaking" if self._verdict == "breaking" else "risky"

    def _constraint(self, before: MergedSchema, after: MergedSchema, *keywords: str) -> Severity:
        sender, receiver = self._flow(before, after)
        if self._verdict == "cosmetic" or (
            len(before.schemas) == len(after.schemas) == 1
            and self._comparison.same(sender.schemas[0], receiver.schemas[0])
        ):
            return "cosmetic"
        if self._verdict == "compatible":
            return "compatible"
        holders = [(each, keyword) for keyword in keywords for each in receiver.holders.get(keyword, ())]
        narrows = any(
            self._comparison.rejects(sender.schemas, holder, keyword)
            for holder, keyword in holders
            if keyword in receiver.document.in_force(holder)
        )
        # Merged branches each reject what only the others allow, so the place as a whole has the last word.
        return self._severity(narrows and self._comparison.narrows(sender.schemas, receiver.schemas))

    def _union_change(self, path: str, before: MergedSchema, after: MergedSchema) -> Iterator[Change]:
        sender, receiver = self._flow(before, after)
        if self._verdict in ("breaking", "unknown") and self._comparison.narrows(sender.schemas, receiver.schemas):
            rule = "exactly one" if "oneOf" in after.unions else "at least one"
            message = f"must now fit {rule} of its alternatives" if after.unions else "no longer has alternatives"
            yield Change(path, "alternative", self._severity(True), message)

    def _keywords(self, path: str, before: MergedSchema, after: MergedSchema) -> Iterator[Change]:
        yield from self._set_change(path, before, after, "type")
        yield from self._set_change(path, before, after, "enum")
        others = (before.holders.keys() | after.holders.keys()) - {"type", "enum", "const", "required"}
        for keyword in sorted(others):
            old, new = before.values(keyword), after.values(keyword)
            if old == new and sorted_json(old) == sorted_json(new):
                continue
            if keyword in ("description", "title"):
                texts = ("\n".join(map(str, values)) or None for values in (old, new))
                yield from text_change(path, keyword, *texts)
                continue
            if keyword == "nullable":
                yield from self._nullable_change(path, before, after)
                continue
            kind, severity = self._classify(keyword, before, after)
            yield Change(path, kind, severity, transition(keyword, old, new), _single(old), _single(new))

    def _nullable_change(self, path: str, before: MergedSchema, after: MergedSchema) -> Iterator[Change]:
        """The type already says whether null is allowed, so this is only about how that is spelled."""
        allowed_null = '"null"' in before.members_of("type")
        if allowed_null and True in after.values("nullable") and True not in before.values("nullable"):
            message = "now allows null only by nullable: true, which JSON Schema validators ignore"
            yield Change(path, "keyword", "risky", message, new=True)

    def _classify(self, keyword: str, before: MergedSchema, after: MergedSchema) -> tuple[str, Severity]:
        if keyword == "default":
            # Generators differ on whether an optional value spells out that it defaults to null.
            spelling = before.values(keyword) + after.values(keyword) == [None]
            return "default", "compatible" if spelling else "risky"
        if keyword == "format":
            return "format", "risky" if self._flow(before, after)[1].values(keyword) else "compatible"
        if keyword not in _CONSTRAINTS:
            return "keyword", "risky"
        receiver = self._flow(before, after)[1]
        if keyword.startswith("exclusive") and receiver.document.draft == 4:
            keyword = keyword.removeprefix("exclusive").lower()  # there it only qualifies that bound
        if any(keyword not in receiver.document.in_force(each) for each in receiver.holders.get(keyword, ())):
            return "constraint", "risky"  # its draft says to ignore it here, but many validators do not
        return "constraint", self._constraint(before, after, keyword)

    def _set_change(self, path: str, before: MergedSchema, after: MergedSchema, keyword: str) -> Iterator[Change]:
        old_members, new_members = before.members_of(keyword), after.members_of(keyword)
        if old_members.keys() == new_members.keys():
            return
        old, new = ([members[text] for text in sorted(members)] for members in (old_members, new_members))
        message = type_change(old, new) if keyword == "type" else enum_change(old, new)
        severity = self._constraint(before, after, keyword, *(["const"] if keyword == "enum" else []))
        yield Change(path, keyword, severity, message, old or None, new or None)

    def _properties(self, path: str, before: MergedSchema, after: MergedSchema) -> Iterator[Change]:
        for name in sorted({*before.properties, *after.properties, *before.required, *after.required}):
            place = property_path(path, name)
            old, new = before.properties.get(name), after.properties.get(name)
            was, now = name in before.required, name in after.required
            if old and new:
                yield from self.changes(place, old, new)
            if new and not old:
                narrows = self._refused(before, after, name) or (now and not was and not self._output)
                message = f"new {'required' if now else 'optional'} {self._noun}"
                added = Change(place, "property_added", self._severity(narrows), message, new=_single(new))
                yield self._with_default(added, new) if now and not was else added
                yield from self._new_text(place, new)
            elif old and not new:
                yield self._removal(place, before, after, name)
            elif now and not was:
                severity = self._severity(False) if self._output else self._constraint(before, after, "required")
                yield self._with_default(Change(place, "required", severity, "now required", was, now), new or [])
            elif was and not now:
                severity = self._constraint(before, after, "required") if self._output else self._severity(False)
                yield Change(place, "required", severity, "no longer required", was, now)

    def _with_default(self, change: Change, schemas: list[Any]) -> Change:
        """Some generators list a parameter with a default as required, though the server fills it in."""
        defaults = MergedSchema(self._new, schemas).values("default")
        if self._output or not defaults:
            return change
        message = f"{change.message}, but it has the default {format_values(*defaults)}, which the server may fill in"
        return replace(change, kind="required_with_default", message=message)

    def _removal(self, place: str, before: MergedSchema, after: MergedSchema, name: str) -> Change:
        old = _single(before.properties[name])
        was_required = name in before.required and name not in after.required
        is_refused = self._refused(before, after, name) or (was_required and self._output)
        if self._severity(is_refused) == "breaking":
            return Change(place, "property_removed", "breaking", f"{self._noun} removed", old)
        if was_required and not self._output and self._is_ignored(after, name):
            message = "required parameter removed, so what every caller sends for it is now ignored"
            return Change(place, "property_removed", "breaking", message, old)
        return Change(place, "property_removed", "risky", f"{self._noun} removed", old)

    def _is_ignored(self, after: MergedSchema, name: str) -> bool:
        """Whether the new schema has no use for a property, and not merely another place for it."""
        merged = MergedSchema(self._new, after.schemas, split=False)
        may_be_elsewhere = merged.members or not merged.holders.keys().isdisjoint(_INDIRECT)
        # A nested object that declares nothing is free-form, and the server may well read any key of it.
        is_free_form = not merged.properties and after.schemas[:1] != [self._new.root]
        return name not in merged.properties and not may_be_elsewhere and not is_free_form

    def _refused(self, before: MergedSchema, after: MergedSchema, name: str) -> bool:
        """Whether a property that only one side declares may be sent and then rejected."""
        if self._verdict in ("cosmetic", "compatible"):
            return False
        sender, receiver = self._flow(before, after)
        if name in receiver.properties:
            free_form = not sender.properties and sender.schemas != [sender.document.root]
            return (free_form or bool(sender.members)) and self._comparison.can_send(sender.schemas, name)
        closing = receiver.values("additionalProperties") + receiver.values("unevaluatedProperties")
        return False in closing or ".*" in receiver.members

    def _new_text(self, path: str, schemas: list[Any]) -> Iterator[Change]:
        outline = MergedSchema(self._new, schemas)
        for keyword in ("description", "title"):
            yield from text_change(path, keyword, None, "\n".join(map(str, outline.values(keyword))))

    def _branches(self, path: str, before: MergedSchema, after: MergedSchema) -> Iterator[Change]:
        self._budget.spend(len(before.branches) * len(after.branches))
        for old, new in paired_branches(before, after):
            if old is not None and new is not None:
                yield from self.changes(path, [old], [new])
            elif new is None:
                yield Change(
                    path, "alternative", self._severity(not self._output), f"no longer allows {format_values(old)}", old
                )
            else:
                yield Change(
                    path, "alternative", self._severity(self._output), f"now allows {format_values(new)}", new=new
                )
                yield from self._new_text(path, [new])
