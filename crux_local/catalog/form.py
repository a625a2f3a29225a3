"""Lays out a schema as the fields of a form, for a page's script.

Fields refer to each other by their index in one list, so a schema that contains itself gives a finite form.
"""

from collections import deque
from typing import Any

from msgspec import Struct

from crux_local.catalog.json_schema.budget import Budget, BudgetExhaustedError
from crux_local.catalog.json_schema.value_schemas import ValueSchema, read_schema
from crux_local.catalog.parameters import describe_rules, format_json, format_type, label_alternative, spend_on_row

# This allows some thousands of fields. Any beyond them are typed as JSON.
_MOST_STEPS = 400_000
_MOST_SECONDS = 0.7


class FormProperty(Struct):
    name: str
    field: int
    required: bool


class FormField(Struct, omit_defaults=True):
    # The type as the parameter table names it. An alternative also has what tells it from the others.
    label: str = "any"
    description: str | None = None
    rules: list[str] = []
    # None where any type will do.
    types: list[str] | None = None
    # Each choice is JSON text, which keeps the digits of a number that JavaScript would round.
    choices: list[str] | None = None
    properties: list[FormProperty] = []
    # The field for a key that is not among `properties`, where the schema describes such keys.
    other_keys: int | None = None
    is_closed: bool = False
    # The field for each member of a tuple.
    positions: list[int] = []
    items: int | None = None
    alternatives: list[int] = []


def form_fields(schema: Any) -> list[FormField]:
    """The first field is for the arguments as a whole."""
    budget = Budget(_MOST_STEPS, _MOST_SECONDS)
    form = _FormBuilder(budget)
    try:
        form.add_field(read_schema(schema if isinstance(schema, dict) else {}, budget))
        while form.unopened:
            form.add_inner_fields(*form.unopened.popleft())
    except BudgetExhaustedError:
        pass  # A field that was not opened takes any keys and items, so every value can still be given.
    return form.fields or [FormField()]


class _FormBuilder:
    def __init__(self, budget: Budget) -> None:
        self.fields: list[FormField] = []
        # The fields whose properties, items and alternatives have not been added yet.
        self.unopened: deque[tuple[FormField, ValueSchema]] = deque()
        self._budget = budget
        self._indexes: dict[object, int] = {}

    def add_field(self, value: ValueSchema, union_owner: ValueSchema | None = None) -> int:
        """Returns the index of the field, which is that of an equal field if there is one."""
        field = FormField(
            label=format_type(value) + (label_alternative(value) if union_owner else ""),
            description="\n".join(value.descriptions) or None,
            rules=list(describe_rules(value, with_choices=False)),
            types=[*value.types, "null"] if value.types is not None and value.is_nullable else value.types,
            choices=None if value.choices is None else list(map(format_json, value.choices)),
            is_closed=value.is_closed,
        )
        spend_on_row(self._budget, [field.label, *value.descriptions, *field.rules, *(field.choices or ())])
        key = (value.contents_id, union_owner.contents_id if union_owner else None, repr(field))
        if key not in self._indexes:
            self._indexes[key] = len(self.fields)
            self.fields.append(field)
            self.unopened.append((field, value))
        return self._indexes[key]

    def add_inner_fields(self, field: FormField, value: ValueSchema) -> None:
        field.properties = [
            FormProperty(name, self.add_field(inner), required) for name, inner, required in value.properties
        ]
        field.positions = [self.add_field(inner) for inner in value.tuple_items]
        if value.items is not None:
            field.items = self.add_field(value.items)
        if value.other_properties:
            field.other_keys = self.add_field(value.other_properties[-1].value)
        if value.unions:
            field.alternatives = [self.add_field(each, union_owner=value) for each in value.unions[0].alternatives]
