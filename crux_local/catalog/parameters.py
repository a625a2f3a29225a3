"""A schema as a table that a person can read. `values.py` reads the schema, and this lays that reading out in rows."""

import json
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from crux_local.catalog.json_schema.budget import Budget, BudgetExhaustedError
from crux_local.catalog.json_schema.subschemas import property_path
from crux_local.catalog.json_schema.value_schemas import Constraint, Union, ValueSchema

# A definition is spelled out wherever it is used if that takes no more work than this, which is about 400 rows.
_STEPS_WITH_REPEATS = 20_000
# Otherwise each is spelled out once, and this allows about 15,000 rows. A row says so wherever a limit applies.
_MOST_STEPS = 600_000
_STEPS_A_ROW = 25
_DEEPEST = 48
# How many levels of arrays, maps and unions one row speaks of.
_LEVELS_IN_A_ROW = 4
_WORDS = {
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
_FLAGS = {"uniqueItems": "no repeats", "deprecated": "deprecated", "readOnly": "read-only", "writeOnly": "write-only"}

# `whole` is the arguments or the result as one value, and `omitted` says that a limit was reached.
Kind = Literal["property", "alternative", "item", "entry", "whole", "omitted"]


class Parameter(Struct):
    name: str
    depth: int
    type: str
    required: bool
    description: str | None
    rules: list[str]
    kind: Kind = "property"
    # Such as `filter.tags[]`. An alternative has the path of its union.
    path: str = ""


class _Slot(NamedTuple):
    """A value that is waiting for its row."""

    kind: Kind
    name: str
    path: str
    value: ValueSchema
    required: bool = False


def parameter_rows(schema: Any) -> list[Parameter]:
    """A row for each property, with what is inside it in deeper rows below."""
    table = _Table(schema, Budget(_STEPS_WITH_REPEATS), repeats=True)
    if not table.is_whole:
        table = _Table(schema, Budget(_MOST_STEPS), repeats=False)
    if not table.is_whole:
        note = "The schema is too large to list any further. The raw schema has the rest."
        table.rows.append(Parameter("…", depth=0, type="", required=False, description=note, rules=[], kind="omitted"))
    return table.rows


def format_parameter(row: Parameter) -> str:
    """The row as plain text, indented by its depth."""
    facts = [row.type, *(["required"] if row.required else []), *row.rules]
    line = f"{'  ' * row.depth}{row.name}: {'; '.join(facts)}"
    return f"{line}. {row.description}" if row.description else line


class _Table:
    def __init__(self, schema: Any, budget: Budget, *, repeats: bool) -> None:
        self.rows: list[Parameter] = []
        self.is_whole = True
        self._budget, self._repeats = budget, repeats
        # Where the contents of a value are listed, by its identity.
        self._listed_at: dict[frozenset[int], str] = {}
        try:
            self._add(_Slot("whole", "(all)", "", ValueSchema.of(schema, budget)), depth=0)
        except BudgetExhaustedError:
            self.is_whole = False
        if self.rows and _says_nothing(self.rows[0]):
            del self.rows[0]
            for row in self.rows:
                row.depth -= 1

    def _add(self, slot: _Slot, depth: int) -> None:
        layout = _Layout(slot)
        row = Parameter(
            name=slot.name,
            depth=depth,
            type=type_of(slot.value),
            required=slot.required,
            description="\n".join(dict.fromkeys(layout.descriptions)) or None,
            rules=list(dict.fromkeys(layout.rules)),
            kind=slot.kind,
            path=slot.path.removeprefix("."),
        )
        self.rows.append(row)
        self._budget.spend(_STEPS_A_ROW + sum(map(len, (*layout.descriptions, *layout.rules, row.type))) // 20)
        if not layout.slots:
            return
        if layout.identity in self._listed_at:
            row.rules.append(f"same contents as {self._listed_at[layout.identity]}")
        elif depth >= _DEEPEST:
            row.rules.append("nested too deeply to list: see the raw schema")
        else:
            self._listed_at[layout.identity] = _place_name(slot)
            for inner in layout.slots:
                self._add(inner, depth + 1)
            if self._repeats:
                del self._listed_at[layout.identity]


def _says_nothing(whole: Parameter) -> bool:
    """Of the row for the arguments as a whole, which are nearly always just an object."""
    return whole.type in ("object", "any") and not whole.description and set(whole.rules) <= {"no other keys"}


def _place_name(slot: _Slot) -> str:
    path = slot.path.removeprefix(".") or "the top level"
    return f"{slot.name} of {path}" if slot.kind == "alternative" else path


class _Layout:
    """What goes into a value's own row, and what gets rows below it.

    A level that has nothing of its own to say gets no row: the one real branch of an optional union, and the items of
    an array, are folded into the row above.
    """

    def __init__(self, slot: _Slot) -> None:
        self.descriptions: list[str] = []
        self.rules: list[str] = []
        self.slots: list[_Slot] = []
        # The identities of the values that the slots come from.
        self.identity: frozenset[int] = frozenset()
        self._folded: set[frozenset[int]] = set()
        if slot.value.title and _letters(slot.value.title) not in _letters(slot.name) and slot.kind != "whole":
            self.descriptions.append(slot.value.title)
        self._fold(slot.value, slot.path, prefix="")

    def _fold(self, value: ValueSchema, path: str, prefix: str) -> None:
        self._folded.add(value.identity)
        self.descriptions += value.descriptions
        self.rules += [prefix + rule for rule in rules_of(value)]
        for each in value.properties:
            self._add(value, _Slot("property", each.name, property_path(path, each.name), each.value, each.required))
        for pattern, entry in value.other_properties:
            name = "any key" if pattern is None else f"keys matching {pattern}"
            self._add(value, _Slot("entry", name, f"{path}.*", entry))
        for index, member in enumerate(value.positions):
            self._add(value, _Slot("item", f"item {index + 1}", f"{path}[{index}]", member))
        if value.items is not None and value.items.types != []:
            if value.positions or value.items.descriptions or not self._can_fold(value.items):
                name = "further items" if value.positions else "each item"
                self._add(value, _Slot("item", name, f"{path}[]", value.items))
            else:
                self._fold(value.items, f"{path}[]", prefix="each: ")
        for number, union in enumerate(value.unions, start=1):
            self._fold_union(value, union, path, prefix, group=f"{number}." if len(value.unions) > 1 else "")

    def _fold_union(self, value: ValueSchema, union: Union, path: str, prefix: str, group: str) -> None:
        is_only_union = not group
        others = [each for each in union.alternatives if each.types != ["null"] or each.descriptions]
        if is_only_union and all(_is_bare(each) and each.choices is None for each in others):
            return  # the type says it all
        if is_only_union and all(_is_bare(each) and each.choices for each in others):
            self.rules.append(prefix + _choices([choice for each in others for choice in each.choices or ()]))
        elif len(others) == 1 and not value.properties and self._can_fold(others[0]):
            self._fold(others[0], path, prefix)
        else:
            self.rules.append(f"{prefix}{'exactly one' if union.is_exclusive else 'any'} of these options")
            for number, alternative in enumerate(union.alternatives, start=1):
                name = f"option {group}{number}{alternative_label(alternative)}"
                self._add(value, _Slot("alternative", name, path, alternative))

    def _can_fold(self, value: ValueSchema) -> bool:
        return len(self._folded) < _LEVELS_IN_A_ROW and not (value.identity and value.identity in self._folded)

    def _add(self, holder: ValueSchema, slot: _Slot) -> None:
        self.slots.append(slot)
        if not holder.identity <= self.identity:
            self.identity |= holder.identity


def _is_bare(value: ValueSchema, levels: int = 1) -> bool:
    """Whether its type and its choices are all that is said of it."""
    said = (value.constraints, value.descriptions, value.title, value.unresolved, value.is_closed)
    if any(said) or value.properties or value.other_properties or value.positions or value.unions:
        return False
    return value.items is None or (levels > 0 and value.items.choices is None and _is_bare(value.items, levels - 1))


def alternative_label(alternative: ValueSchema) -> str:
    """What tells an alternative from the others: a property with one possible value, or else its name."""
    for each in alternative.properties:
        if each.value.choices and len(each.value.choices) == 1:
            return f" ({each.name} = {_json(each.value.choices[0])[:60]})"
    name = alternative.title or alternative.definition
    return f" ({name})" if name else ""


def _letters(text: str) -> str:
    """Generators make a title out of a name, which then says nothing new."""
    return "".join(filter(str.isalnum, text.lower())) + "".join(each for each in text if not each.isprintable())


def type_of(value: ValueSchema, inside: tuple[ValueSchema, ...] = ()) -> str:
    """Such as `string | null`, `(string | number)[]`, `[number, number]` or `map of string`."""
    return " | ".join(_type_names(value, inside))


def _type_names(value: ValueSchema, inside: tuple[ValueSchema, ...]) -> list[str]:
    """`inside` has the values whose types this one is a part of."""
    is_recursive = bool(value.identity) and any(value.identity == outer.identity for outer in inside)
    is_innermost = is_recursive or len(inside) >= _LEVELS_IN_A_ROW
    if value.types == []:
        names = [] if value.is_nullable else ["never"]
    elif is_innermost:
        names = list(value.types or ["…" if value.identity else "any"])
    elif value.unions and not (value.items or value.positions or value.properties or value.other_properties):
        alternatives = value.unions[0].alternatives
        names = [name for each in alternatives for name in _type_names(each, (*inside, value))] or ["never"]
    elif value.types is None:
        names = ["unknown" if value.unresolved else "any"]
    else:
        names = [_spelled_out(name, value, (*inside, value)) for name in value.types]
    if value.is_nullable:
        names.append("null")
    return ["any"] if "any" in names else sorted(dict.fromkeys(names), key=lambda name: name == "null")


def _spelled_out(name: str, value: ValueSchema, inside: tuple[ValueSchema, ...]) -> str:
    if name == "array" and value.positions:
        members = [type_of(member, inside) for member in value.positions]
        if value.items is not None and value.items.types != []:
            members.append(f"…{_grouped(type_of(value.items, inside))}")
        return f"[{', '.join(members)}]"
    if name == "array" and value.items is not None:
        item = type_of(value.items, inside)
        return "array" if item == "…" else f"{_grouped(item)}[]"
    if name == "object" and not value.properties and len(value.other_properties) == 1:
        entry = type_of(value.other_properties[0].value, inside)
        return "map" if entry == "…" else f"map of {_grouped(entry)}"
    return name


def _grouped(type_text: str) -> str:
    is_one_array = type_text.startswith("(") and type_text.count("(") == 1 and " " not in type_text.partition(")")[2]
    needs_brackets = " | " in type_text or type_text.startswith("map of")
    return f"({type_text})" if needs_brackets and not is_one_array else type_text


def rules_of(value: ValueSchema) -> Iterator[str]:
    if value.choices:
        yield _choices(value.choices)
    yield from filter(None, (_rule(constraint, value) for constraint in value.constraints))
    if value.is_closed:
        yield "no other keys"
    if value.items is not None and value.items.types == []:
        yield "no further items" if value.positions else "no items"
    for reference in value.unresolved:
        yield f"refers to {reference}, which is not in this schema"


def _choices(choices: list[Any]) -> str:
    texts = list(dict.fromkeys(map(_json, choices)))
    return f"always {texts[0]}" if len(texts) == 1 else f"one of {', '.join(texts)}"


def _rule(constraint: Constraint, value: ValueSchema) -> str | None:
    keyword, given = constraint
    if keyword in _FLAGS and isinstance(given, bool):
        return _FLAGS[keyword] if given else None
    # Draft 4 spells an exclusive bound as a flag beside the bound.
    if keyword in ("exclusiveMinimum", "exclusiveMaximum") and isinstance(given, bool):
        return None
    if keyword in ("minimum", "maximum"):
        exclusive = f"exclusive{keyword.title()}"
        if any(other.keyword == exclusive and other.value is True for other in value.constraints):
            keyword = exclusive
    if keyword in ("pattern", "format") and isinstance(given, str):
        return f"{_WORDS[keyword]} {given}"
    if keyword == "examples" and isinstance(given, list):
        return f"{_WORDS[keyword]} {', '.join(map(_json, given))}"
    return f"{_WORDS.get(keyword, keyword)} {_json(given)}"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
