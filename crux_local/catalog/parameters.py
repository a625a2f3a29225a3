"""Lays out a schema as a table of parameters that a person can read."""

import json
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from crux_local.catalog.json_schema.budget import Budget, BudgetExhaustedError
from crux_local.catalog.json_schema.subschemas import property_path
from crux_local.catalog.json_schema.value_schemas import (
    ContentsId,
    KeywordConstraint,
    UnionSchema,
    ValueSchema,
    read_schema,
)

# A definition is spelled out wherever it is used if that takes no more work than this, which is about 400 rows.
_STEPS_WITH_REPEATS = 20_000
# Otherwise each is spelled out once, and this allows about 15,000 rows. A row says so wherever a limit applies.
_MOST_STEPS = 600_000
_MOST_SECONDS = 0.7
_STEPS_A_ROW = 25
_CHARACTERS_A_STEP = 20
_DEEPEST_ROW = 48
# How many levels of arrays, maps and unions one row describes.
_LEVELS_IN_A_ROW = 4

_KEYWORD_LABELS = {
    "default": "default",
    "format": "format",
    "pattern": "matches",
    "minimum": "≥",
    "maximum": "≤",
    "exclusiveMinimum": ">",
    "exclusiveMaximum": "<",
    "multipleOf": "multiple of",
    "minLength": "length ≥",
    "maxLength": "length ≤",
    "minItems": "items ≥",
    "maxItems": "items ≤",
    "minProperties": "keys ≥",
    "maxProperties": "keys ≤",
    "propertyNames": "keys",
    "examples": "for example",
}
_FLAG_LABELS = {
    "uniqueItems": "no repeats",
    "deprecated": "deprecated",
    "readOnly": "read-only",
    "writeOnly": "write-only",
}
_BOUND_BY_EXCLUSIVE_KEYWORD = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}

format_json = json.JSONEncoder(ensure_ascii=False).encode

# `whole` is the arguments or the result as one value, and `omitted` says that a limit was reached.
RowKind = Literal["property", "alternative", "item", "entry", "whole", "omitted"]


class Parameter(Struct):
    """One row of the table."""

    name: str
    depth: int
    type: str
    required: bool
    description: str | None
    rules: list[str]
    kind: RowKind = "property"
    # Such as `filter.tags[]`. An alternative has the path of its union.
    path: str = ""


class _PendingRow(NamedTuple):
    kind: RowKind
    name: str
    path: str
    value: ValueSchema
    required: bool = False


def parameter_rows(schema: Any) -> list[Parameter]:
    """A row for each property, with what is inside it in deeper rows below."""
    table = _ParameterTable(schema, Budget(_STEPS_WITH_REPEATS), repeat_definitions=True)
    if not table.is_complete:
        table = _ParameterTable(schema, Budget(_MOST_STEPS, _MOST_SECONDS), repeat_definitions=False)
    if not table.is_complete:
        note = "The schema is too large to list any further. The raw schema has the rest."
        table.rows.append(Parameter("…", depth=0, type="", required=False, description=note, rules=[], kind="omitted"))
    return table.rows


def format_parameter(row: Parameter) -> str:
    """The row as plain text, indented by its depth."""
    facts = [row.type, "required", *row.rules] if row.required else [row.type, *row.rules]
    line = f"{'  ' * row.depth}{row.name}: {'; '.join(facts)}"
    return f"{line}. {row.description}" if row.description else line


def spend_on_row(budget: Budget, texts: list[str]) -> None:
    """Charges for a row or a form's field by the text that it shows, which a shared definition can repeat."""
    budget.spend(_STEPS_A_ROW + sum(map(len, texts)) // _CHARACTERS_A_STEP)


class _ParameterTable:
    def __init__(self, schema: Any, budget: Budget, *, repeat_definitions: bool) -> None:
        self.rows: list[Parameter] = []
        self.is_complete = True
        self._budget = budget
        self._repeat_definitions = repeat_definitions
        # The row under which the contents of a value are listed, in words.
        self._listed_under: dict[ContentsId, str] = {}
        try:
            self._add_row(_PendingRow(kind="whole", name="(all)", path="", value=read_schema(schema, budget)), depth=0)
        except BudgetExhaustedError:
            self.is_complete = False
        # The arguments as a whole are nearly always just an object, which needs no row.
        if self.rows and _is_plain_object(self.rows[0]):
            del self.rows[0]
            for row in self.rows:
                row.depth -= 1

    def _add_row(self, pending: _PendingRow, depth: int) -> None:
        contents = _RowContents(pending)
        row = Parameter(
            name=pending.name,
            depth=depth,
            type=format_type(pending.value),
            required=pending.required,
            description="\n".join(dict.fromkeys(contents.descriptions)) or None,
            rules=list(dict.fromkeys(contents.rules)),
            kind=pending.kind,
            path=pending.path.removeprefix("."),
        )
        self.rows.append(row)
        spend_on_row(self._budget, [*contents.descriptions, *contents.rules, row.type])
        if not contents.inner_rows:
            return
        contents_id = frozenset[int]().union(*contents.inner_row_owners)
        if contents_id in self._listed_under:
            row.rules.append(f"same contents as {self._listed_under[contents_id]}")
        elif depth >= _DEEPEST_ROW:
            row.rules.append("nested too deeply to list: see the raw schema")
        else:
            self._listed_under[contents_id] = _describe_row(row)
            for inner in contents.inner_rows:
                # Each inner row's path repeats this one's.
                self._budget.spend(len(row.path) // 200)
                self._add_row(inner, depth + 1)
            if self._repeat_definitions:
                del self._listed_under[contents_id]


def _is_plain_object(row: Parameter) -> bool:
    return row.type in ("object", "any") and not row.description and set(row.rules) <= {"no other keys"}


def _describe_row(row: Parameter) -> str:
    path = row.path or "the top level"
    return f"{row.name} of {path}" if row.kind == "alternative" else path


class _RowContents:
    """What goes into a value's own row, and what gets rows below it.

    A level that has nothing of its own to say gets no row: the one real alternative of an optional union, and the
    items of an array, are folded into the row above.
    """

    def __init__(self, pending: _PendingRow) -> None:
        self.descriptions: list[str] = []
        self.rules: list[str] = []
        self.inner_rows: list[_PendingRow] = []
        # The values that the inner rows come from.
        self.inner_row_owners: set[ContentsId] = set()
        self._folded: set[ContentsId] = set()
        title = pending.value.title
        # Generators make a title out of a name. Such a title says nothing new.
        if title and _letters_only(title) not in _letters_only(pending.name) and pending.kind != "whole":
            self.descriptions.append(title)
        self._fold(pending.value, pending.path, rule_prefix="")

    def _fold(self, value: ValueSchema, path: str, rule_prefix: str) -> None:
        self._folded.add(value.contents_id)
        self.descriptions += value.descriptions
        self.rules += [rule_prefix + rule for rule in describe_rules(value)]
        for name, inner, required in value.properties:
            self._add_inner_row(value, _PendingRow("property", name, property_path(path, name), inner, required))
        for pattern, inner in value.other_properties:
            name = "any key" if pattern is None else f"keys matching {pattern}"
            self._add_inner_row(value, _PendingRow("entry", name, f"{path}.*", inner))
        for index, inner in enumerate(value.tuple_items):
            self._add_inner_row(value, _PendingRow("item", f"item {index + 1}", f"{path}[{index}]", inner))
        if value.items is not None and value.items.types != []:
            if value.tuple_items or value.items.descriptions or not self._can_fold(value.items):
                name = "further items" if value.tuple_items else "each item"
                self._add_inner_row(value, _PendingRow("item", name, f"{path}[]", value.items))
            else:
                self._fold(value.items, f"{path}[]", rule_prefix="each: ")
        for number, union in enumerate(value.unions, start=1):
            number_prefix = f"{number}." if len(value.unions) > 1 else ""
            self._fold_union(value, union, path, rule_prefix=rule_prefix, number_prefix=number_prefix)

    def _fold_union(
        self, value: ValueSchema, union: UnionSchema, path: str, *, rule_prefix: str, number_prefix: str
    ) -> None:
        non_null = [each for each in union.alternatives if each.types != ["null"] or each.descriptions]
        is_simple = len(value.unions) == 1 and all(map(_has_only_type_and_choices, non_null))
        if is_simple and all(each.choices is None for each in non_null):
            return  # The row's type already says everything.
        if is_simple and all(each.choices for each in non_null):
            choices = [choice for each in non_null for choice in each.choices or ()]
            self.rules.append(rule_prefix + _describe_choices(choices))
        elif len(non_null) == 1 and not value.properties and self._can_fold(non_null[0]):
            self._fold(non_null[0], path, rule_prefix)
        else:
            self.rules.append(f"{rule_prefix}{'exactly one' if union.is_exclusive else 'any'} of these options")
            for number, alternative in enumerate(union.alternatives, start=1):
                name = f"option {number_prefix}{number}{label_alternative(alternative)}"
                self._add_inner_row(value, _PendingRow("alternative", name, path, alternative))

    def _can_fold(self, value: ValueSchema) -> bool:
        is_recursive = bool(value.contents_id) and value.contents_id in self._folded
        return len(self._folded) < _LEVELS_IN_A_ROW and not is_recursive

    def _add_inner_row(self, owner: ValueSchema, row: _PendingRow) -> None:
        self.inner_rows.append(row)
        self.inner_row_owners.add(owner.contents_id)


def _has_only_type_and_choices(value: ValueSchema, item_levels: int = 1) -> bool:
    if value.constraints or value.descriptions or value.title or value.unresolved_references or value.is_closed:
        return False
    if value.properties or value.other_properties or value.tuple_items or value.unions:
        return False
    if value.items is None:
        return True
    return item_levels > 0 and value.items.choices is None and _has_only_type_and_choices(value.items, item_levels - 1)


def _letters_only(text: str) -> str:
    """Invisible characters count too, so that a title which hides something is shown."""
    invisible = "".join(character for character in text if not character.isprintable())
    return "".join(filter(str.isalnum, text.lower())) + invisible


def label_alternative(alternative: ValueSchema) -> str:
    """What tells an alternative from the others: a property with one possible value, or else its name."""
    for name, value, _ in alternative.properties:
        if value.choices and len(value.choices) == 1:
            return f" ({name} = {format_json(value.choices[0])[:60]})"
    title = alternative.title or alternative.definition_name
    return f" ({title})" if title else ""


def format_type(value: ValueSchema, outer_values: tuple[ValueSchema, ...] = ()) -> str:
    """Such as `string | null`, `(string | number)[]`, `[number, number]` or `map of string`."""
    return " | ".join(_list_type_names(value, outer_values))


def _list_type_names(value: ValueSchema, outer_values: tuple[ValueSchema, ...]) -> list[str]:
    """`outer_values` are the arrays, maps and unions whose types this one is a part of."""
    is_recursive = bool(value.contents_id) and any(value.contents_id == outer.contents_id for outer in outer_values)
    enclosing = (*outer_values, value)
    if value.types == []:
        names = [] if value.is_nullable else ["never"]
    elif is_recursive or len(outer_values) >= _LEVELS_IN_A_ROW:
        unnamed = "…" if value.contents_id else "any"
        names = list(value.types or [unnamed])
    elif value.unions and not (value.items or value.tuple_items or value.properties or value.other_properties):
        alternatives = value.unions[0].alternatives
        names = [name for each in alternatives for name in _list_type_names(each, enclosing)] or ["never"]
    elif value.types is None:
        names = ["unknown" if value.unresolved_references else "any"]
    else:
        names = [_format_one_type(name, value, enclosing) for name in value.types]
    if value.is_nullable:
        names.append("null")
    return ["any"] if "any" in names else sorted(dict.fromkeys(names), key=lambda name: name == "null")


def _format_one_type(name: str, value: ValueSchema, enclosing: tuple[ValueSchema, ...]) -> str:
    if name == "array" and value.tuple_items:
        members = [format_type(member, enclosing) for member in value.tuple_items]
        if value.items is not None and value.items.types != []:
            members.append(f"…{_parenthesize(format_type(value.items, enclosing))}")
        return f"[{', '.join(members)}]"
    if name == "array" and value.items is not None:
        item = format_type(value.items, enclosing)
        return "array" if item == "…" else f"{_parenthesize(item)}[]"
    if name == "object" and not value.properties and len(value.other_properties) == 1:
        entry = format_type(value.other_properties[0].value, enclosing)
        return "map" if entry == "…" else f"map of {_parenthesize(entry)}"
    return name


def _parenthesize(type_text: str) -> str:
    is_one_array = type_text.startswith("(") and type_text.count("(") == 1 and " " not in type_text.partition(")")[2]
    needs_brackets = " | " in type_text or type_text.startswith("map of")
    return f"({type_text})" if needs_brackets and not is_one_array else type_text


def describe_rules(value: ValueSchema, *, with_choices: bool = True) -> Iterator[str]:
    if value.choices and with_choices:
        yield _describe_choices(value.choices)
    yield from _describe_constraints(value.constraints)
    if value.is_closed:
        yield "no other keys"
    if value.items is not None and value.items.types == []:
        yield "no further items" if value.tuple_items else "no items"
    for reference in value.unresolved_references:
        yield f"refers to {reference}, which is not in this schema"


def _describe_choices(choices: list[Any]) -> str:
    texts = list(dict.fromkeys(map(format_json, choices)))
    return f"always {texts[0]}" if len(texts) == 1 else f"one of {', '.join(texts)}"


def _describe_constraints(constraints: list[KeywordConstraint]) -> Iterator[str]:
    # Draft 4 spells an exclusive bound as a flag beside the bound.
    exclusive_bounds = {
        _BOUND_BY_EXCLUSIVE_KEYWORD[keyword]: keyword
        for keyword, value in constraints
        if keyword in _BOUND_BY_EXCLUSIVE_KEYWORD and value is True
    }
    for keyword, value in constraints:
        if isinstance(value, bool) and keyword in _BOUND_BY_EXCLUSIVE_KEYWORD:
            continue
        label = _KEYWORD_LABELS.get(exclusive_bounds.get(keyword, keyword), keyword)
        if isinstance(value, bool) and keyword in _FLAG_LABELS:
            if value:
                yield _FLAG_LABELS[keyword]
        elif isinstance(value, str) and keyword in ("pattern", "format"):
            yield f"{label} {value}"
        elif isinstance(value, list) and keyword == "examples":
            yield f"{label} {', '.join(map(format_json, value))}"
        else:
            yield f"{label} {format_json(value)}"
