"""Walks two schemas side by side and says, in words, what changed where."""

from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

from msgspec.structs import replace

from crux_local.catalog.diff.compatibility import SchemaComparison
from crux_local.catalog.diff.merged_schemas import MergedSchema, pair_branches
from crux_local.catalog.diff.results import Change, Compatibility, Severity
from crux_local.catalog.diff.texts import diff_text
from crux_local.catalog.json_schema.budget import Budget
from crux_local.catalog.json_schema.documents import SchemaDocument
from crux_local.catalog.json_schema.instances import format_values, is_same_json, sorted_json
from crux_local.catalog.json_schema.keywords import REFERENCES, VALIDATING_KEYWORDS
from crux_local.catalog.json_schema.subschemas import property_path

_CONDITIONAL_KEYWORDS = ("then", "else", "dependentSchemas", "dependencies")
# A `MergedSchema` does not look inside these for properties. It keeps a reference only if that leads nowhere.
_UNEXPLORED_KEYWORDS = (*_CONDITIONAL_KEYWORDS, *REFERENCES)
_STEPS_A_VALUE = 20
_STEPS_A_CHANGE = 10

# What is inside a value: the `id` of each subschema, the names that they have, and the names that are required.
_Contents = tuple[tuple[int, ...], tuple[str, ...], frozenset[str]]


class _ComparedValue(NamedTuple):
    """What the two schemas say about the value at one path."""

    path: str
    old: MergedSchema
    new: MergedSchema
    # These are `old` and `new` again, by their roles in the `SchemaComparison`.
    sender: MergedSchema
    receiver: MergedSchema


class ChangeFinder:
    def __init__(
        self, comparison: SchemaComparison, compatibility: Compatibility, budget: Budget, *, is_output: bool
    ) -> None:
        """`compatibility` is that of the schemas as a whole."""
        self._comparison = comparison
        self._compatibility = compatibility
        self._budget = budget
        self._is_output = is_output
        self._old_document = comparison.receiver.document if is_output else comparison.sender.document
        self._new_document = comparison.sender.document if is_output else comparison.receiver.document
        self._property_noun = "field" if is_output else "parameter"
        # The contents that have been compared. A definition that is used in several places is reported at the first.
        self._compared_contents: set[tuple[_Contents, _Contents]] = set()

    def find_changes(self, path: str) -> Iterator[Change]:
        """Raises `BudgetExhaustedError` or `RecursionError` where the schemas are too intricate to go on."""
        for change in self._compare(path, [self._old_document.root], [self._new_document.root]):
            self._budget.spend(_STEPS_A_CHANGE + len(change.path) // 50)
            yield change

    def _compare(self, path: str, old_schemas: list[Any], new_schemas: list[Any]) -> Iterator[Change]:
        self._budget.spend(3 + len(path) // 200)
        if self._are_plainly_equal(old_schemas, new_schemas):
            return
        self._budget.spend(_STEPS_A_VALUE)
        old = MergedSchema(self._old_document, old_schemas, self._budget)
        new = MergedSchema(self._new_document, new_schemas, self._budget)
        if bool(old.branches) != bool(new.branches):
            old, new = old.with_unions_merged, new.with_unions_merged
        sender, receiver = (new, old) if self._is_output else (old, new)
        value = _ComparedValue(path, old=old, new=new, sender=sender, receiver=receiver)

        yield from self._compare_false_schemas(value)
        yield from self._compare_union_keywords(value)
        yield from self._compare_sets(value, "type")
        yield from self._compare_sets(value, "enum")
        yield from self._compare_other_keywords(value)

        contents = (_identify_contents(old), _identify_contents(new))
        if contents in self._compared_contents:
            return
        if _has_subschemas(old) or _has_subschemas(new):
            self._compared_contents.add(contents)
        yield from self._compare_properties(value)
        for suffix in sorted(old.other_members.keys() | new.other_members.keys()):
            old_members = old.other_members.get(suffix, [])
            yield from self._compare(path + suffix, old_members, new.other_members.get(suffix, []))
        if old.branches or new.branches:
            yield from self._compare_branches(value)

    def _are_plainly_equal(self, old_schemas: list[Any], new_schemas: list[Any]) -> bool:
        """Whether they are the same JSON, with no reference that could lead to something that changed."""
        if old_schemas != new_schemas:
            return False
        text = sorted_json(old_schemas)
        self._budget.spend(len(text) // 30)
        # This is how the name of every kind of reference ends.
        return 'ef":' not in text and text == sorted_json(new_schemas)

    # Severities

    def _severity(self, *, narrows: bool) -> Severity:
        """A change is no worse than the compatibility of the whole schema, since only that is proven."""
        if self._compatibility == "cosmetic":
            return "cosmetic"
        if not narrows or self._compatibility == "compatible":
            return "compatible"
        return "breaking" if self._compatibility == "breaking" else "risky"

    def _severity_by_solver(self, *, may_narrow: bool) -> Severity:
        """Once the solver has given up it says that anything may narrow, which is no reason to call it breaking."""
        severity = self._severity(narrows=may_narrow)
        return "risky" if severity == "breaking" and self._comparison.has_given_up else severity

    def _constraint_severity(self, value: _ComparedValue, *keywords: str) -> Severity:
        comparison = self._comparison
        sent, received = value.sender.schemas, value.receiver.schemas
        if self._compatibility == "cosmetic":
            return "cosmetic"
        if len(sent) == len(received) == 1 and comparison.are_equivalent(sent[0], received[0]):
            return "cosmetic"
        if self._compatibility == "compatible":
            return "compatible"
        keyword_may_reject = any(
            comparison.keyword_may_reject(sent, schema, keyword)
            for keyword in keywords
            for schema in value.receiver.schemas_with.get(keyword, ())
            if keyword in value.receiver.document.keywords_in_force(schema)
        )
        # Each merged branch rejects what only the others allow, so the value's schemas as a whole must reject it too.
        return self._severity_by_solver(may_narrow=keyword_may_reject and comparison.may_reject(sent, received))

    # The value's own keywords

    def _compare_false_schemas(self, value: _ComparedValue) -> Iterator[Change]:
        was_false = any(schema is False for schema in value.old.schemas)
        is_false = any(schema is False for schema in value.new.schemas)
        if was_false != is_false:
            message = "now accepts no value" if is_false else "now accepts values"
            yield Change(value.path, "constraint", self._severity(narrows=is_false != self._is_output), message)

    def _compare_union_keywords(self, value: _ComparedValue) -> Iterator[Change]:
        keywords = value.new.union_keywords
        if keywords == value.old.union_keywords or self._compatibility not in ("breaking", "unknown"):
            return
        if self._comparison.may_reject(value.sender.schemas, value.receiver.schemas):
            how_many = "exactly one" if "oneOf" in keywords else "at least one"
            message = f"must now fit {how_many} of its alternatives" if keywords else "no longer has alternatives"
            yield Change(value.path, "alternative", self._severity_by_solver(may_narrow=True), message)

    def _compare_sets(self, value: _ComparedValue, keyword: str) -> Iterator[Change]:
        old_members = value.old.set_members(keyword)
        new_members = value.new.set_members(keyword)
        if old_members.keys() == new_members.keys():
            return
        old = _sort_by_json(old_members)
        new = _sort_by_json(new_members)
        if keyword == "type":
            message = f"type changed from {_format_types(old)} to {_format_types(new)}"
            severity = self._constraint_severity(value, "type")
        else:
            message = _describe_enum_change(old_members, new_members)
            severity = self._constraint_severity(value, "enum", "const")
        yield Change(value.path, keyword, severity, message, old=old or None, new=new or None)

    def _compare_other_keywords(self, value: _ComparedValue) -> Iterator[Change]:
        keywords = value.old.schemas_with.keys() | value.new.schemas_with.keys()
        for keyword in sorted(keywords - {"type", "enum", "const", "required"}):
            old = value.old.values(keyword)
            new = value.new.values(keyword)
            if is_same_json(old, new):
                continue
            if keyword in ("description", "title"):
                yield from self._compare_texts(value.path, keyword, old, new)
            elif keyword == "nullable":
                yield from _compare_nullable(value)
            else:
                kind, severity = self._classify_keyword_change(value, keyword)
                message = describe_new_value(keyword, old, new)
                yield Change(value.path, kind, severity, message, old=_unwrap(old), new=_unwrap(new))

    def _compare_texts(self, path: str, keyword: str, old: list[Any], new: list[Any]) -> Iterator[Change]:
        old_text = "\n".join(map(str, old))
        new_text = "\n".join(map(str, new))
        self._budget.spend((len(old_text) + len(new_text)) // 10)
        return diff_text(path, keyword, old_text, new_text)

    def _classify_keyword_change(self, value: _ComparedValue, keyword: str) -> tuple[str, Severity]:
        """The kind and the severity of the change."""
        receiver = value.receiver
        if keyword == "default":
            # Generators differ on whether an optional value spells out that it defaults to null.
            is_spelling = value.old.values(keyword) + value.new.values(keyword) == [None]
            return "default", "compatible" if is_spelling else "risky"
        if keyword == "format":
            return "format", "risky" if receiver.values(keyword) else "compatible"
        if keyword not in VALIDATING_KEYWORDS:
            return "keyword", "risky"
        if keyword.startswith("exclusive") and receiver.document.draft == 4:
            # In draft 4 this keyword is only a flag beside the bound.
            keyword = keyword.removeprefix("exclusive").lower()
        schemas = receiver.schemas_with.get(keyword, ())
        if any(keyword not in receiver.document.keywords_in_force(schema) for schema in schemas):
            # The draft says to ignore the keyword here, but many validators apply it.
            return "constraint", "risky"
        severity = self._constraint_severity(value, keyword)
        if severity in ("compatible", "cosmetic") and keyword in _CONDITIONAL_KEYWORDS:
            old_defaults = _list_inner_defaults(value.old, keyword)
            if not is_same_json(old_defaults, _list_inner_defaults(value.new, keyword)):
                return "default", "risky"
        return "constraint", severity

    # Properties and alternatives

    def _compare_properties(self, value: _ComparedValue) -> Iterator[Change]:
        old, new = value.old, value.new
        # The solver is asked about `required` as a whole, so one answer serves every property.
        required_severity: Severity | None = None
        for name in sorted({*old.properties, *new.properties, *old.required, *new.required}):
            path = property_path(value.path, name)
            if name in new.properties and name not in old.properties:
                yield self._describe_added_property(value, name)
                yield from self._find_new_text(path, new.properties[name])
                continue
            if name in old.properties and name not in new.properties:
                yield self._describe_removed_property(value, name)
                continue
            if name in old.properties:
                yield from self._compare(path, old.properties[name], new.properties[name])

            was_required = name in old.required
            is_required = name in new.required
            if was_required == is_required:
                continue
            if name in value.receiver.required:
                if required_severity is None:
                    required_severity = self._constraint_severity(value, "required")
                severity = required_severity
            else:
                severity = self._severity(narrows=False)
            message = "now required" if is_required else "no longer required"
            change = Change(path, "required", severity, message, old=was_required, new=is_required)
            yield self._mention_default(change, new.properties.get(name, [])) if is_required else change

    def _describe_added_property(self, value: _ComparedValue, name: str) -> Change:
        schemas = value.new.properties[name]
        is_required = name in value.new.required
        is_newly_required = is_required and name not in value.old.required
        if is_newly_required and not self._is_output:
            severity = self._severity(narrows=True)
        else:
            severity = self._one_sided_property_severity(value, name)
        message = f"new {'required' if is_required else 'optional'} {self._property_noun}"
        change = Change(property_path(value.path, name), "property_added", severity, message, new=_unwrap(schemas))
        return self._mention_default(change, schemas) if is_newly_required else change

    def _describe_removed_property(self, value: _ComparedValue, name: str) -> Change:
        was_required = name in value.old.required and name not in value.new.required
        if was_required and self._is_output:
            is_breaking = self._severity(narrows=True) == "breaking"
        else:
            is_breaking = self._one_sided_property_severity(value, name) == "breaking"
        message = f"{self._property_noun} removed"
        if not is_breaking and was_required and not self._is_output and _ignores_property(value.new, name):
            is_breaking = True
            message = "required parameter removed, so what every caller sends for it is now ignored"
        return Change(
            path=property_path(value.path, name),
            kind="property_removed",
            severity="breaking" if is_breaking else "risky",
            message=message,
            old=_unwrap(value.old.properties[name]),
        )

    def _one_sided_property_severity(self, value: _ComparedValue, name: str) -> Severity:
        """For a property that only one side declares. It narrows the schema if it may be sent and then rejected."""
        sender, receiver = value.sender, value.receiver
        if self._compatibility in ("cosmetic", "compatible"):
            return self._severity(narrows=False)
        if name in receiver.properties:
            has_other_keys = _is_free_form(sender) or bool(sender.other_members)
            may_send = has_other_keys and self._comparison.may_send_property(sender.schemas, name)
            return self._severity_by_solver(may_narrow=may_send)
        for_other_keys = receiver.values("additionalProperties") + receiver.values("unevaluatedProperties")
        return self._severity(narrows=False in for_other_keys or ".*" in receiver.other_members)

    def _mention_default(self, change: Change, schemas: list[Any]) -> Change:
        """Some generators list a parameter with a default as required, though the server fills it in."""
        if self._is_output:
            return change
        defaults = MergedSchema(self._new_document, schemas, self._budget).values("default")
        if not defaults:
            return change
        message = f"{change.message}, but it has the default {format_values(*defaults)}, which the server may fill in"
        return replace(change, kind="required_with_default", message=message)

    def _find_new_text(self, path: str, schemas: list[Any]) -> Iterator[Change]:
        merged = MergedSchema(self._new_document, schemas, self._budget)
        for keyword in ("description", "title"):
            if keyword in merged.schemas_with:
                yield from self._compare_texts(path, keyword, [], merged.values(keyword))

    def _compare_branches(self, value: _ComparedValue) -> Iterator[Change]:
        path = value.path
        for old, new in pair_branches(value.old, value.new, self._budget):
            if old is not None and new is not None:
                yield from self._compare(path, [old], [new])
                continue
            self._budget.spend(len(sorted_json([old, new])) // 15)
            if new is None:
                severity = self._severity(narrows=not self._is_output)
                yield Change(path, "alternative", severity, f"no longer allows {format_values(old)}", old=old)
            else:
                severity = self._severity(narrows=self._is_output)
                yield Change(path, "alternative", severity, f"now allows {format_values(new)}", new=new)
                yield from self._find_new_text(path, [new])


def describe_new_value(name: str, old: list[Any], new: list[Any]) -> str:
    """A clause for a keyword or an annotation whose values changed. Either list may be empty."""
    if old and new:
        return f"{name} changed from {format_values(*old)} to {format_values(*new)}"
    return f"{name} is now {format_values(*new)}" if new else f"{name} is no longer {format_values(*old)}"


def _describe_enum_change(old: dict[str, Any], new: dict[str, Any]) -> str:
    """Takes the values by their JSON."""
    if not old:
        return f"now allows only {format_values(*_sort_by_json(new))}"
    if not new:
        return f"no longer limited to {format_values(*_sort_by_json(old))}"
    removed = [old[text] for text in sorted(old.keys() - new.keys())]
    added = [new[text] for text in sorted(new.keys() - old.keys())]
    clauses = []
    if removed:
        clauses.append(f"no longer allows {format_values(*removed)}")
    if added:
        clauses.append(f"now allows {format_values(*added)}")
    return "; ".join(clauses)


def _compare_nullable(value: _ComparedValue) -> Iterator[Change]:
    """A change of type already says whether null is allowed, so this is only about how that is spelled."""
    allowed_null = '"null"' in value.old.set_members("type")
    if allowed_null and True in value.new.values("nullable") and True not in value.old.values("nullable"):
        message = "now allows null only by nullable: true, which JSON Schema validators ignore"
        yield Change(value.path, "keyword", "risky", message, new=True)


def _ignores_property(schema: MergedSchema, name: str) -> bool:
    """Whether the schema has no use for a property, and not merely another place for it."""
    merged = schema.with_unions_merged
    may_be_elsewhere = merged.other_members or not merged.schemas_with.keys().isdisjoint(_UNEXPLORED_KEYWORDS)
    return name not in merged.properties and not may_be_elsewhere and not _is_free_form(merged)


def _is_free_form(schema: MergedSchema) -> bool:
    """Whether it is a nested object that declares no property. Callers may well put any key in such an object."""
    is_root = any(each is schema.document.root for each in schema.schemas)
    return not schema.properties and not is_root


def _subschemas_of(schema: MergedSchema) -> Iterator[Any]:
    groups = chain(schema.properties.values(), schema.other_members.values(), [schema.branches])
    return chain.from_iterable(groups)


def _has_subschemas(schema: MergedSchema) -> bool:
    """Whether anything inside the value has a schema object. Unlike `true`, such an object belongs to one place."""
    return any(isinstance(each, dict) for each in _subschemas_of(schema))


def _identify_contents(schema: MergedSchema) -> _Contents:
    subschema_ids = tuple(map(id, _subschemas_of(schema)))
    return subschema_ids, (*schema.properties, *schema.other_members), frozenset(schema.required)


def _list_inner_defaults(schema: MergedSchema, keyword: str) -> list[Any]:
    """The defaults in the subschemas that a keyword such as `then` holds."""
    documents = [SchemaDocument({keyword: value}) for value in schema.values(keyword)]
    defaults = [each["default"] for document in documents for each in document.schemas if "default" in each]
    return sorted(defaults, key=sorted_json)


def _sort_by_json(values_by_json: dict[str, Any]) -> list[Any]:
    return [values_by_json[text] for text in sorted(values_by_json)]


def _format_types(names: list[Any]) -> str:
    return " or ".join(map(str, names)) or "any"


def _unwrap(values: list[Any]) -> Any:
    """For `Change.old` and `Change.new`: None, the only value, or the list of several."""
    if len(values) == 1:
        return values[0]
    return values or None
