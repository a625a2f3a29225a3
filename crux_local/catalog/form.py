"""A schema as the fields of a form. `values.py` reads the schema, and this lays that reading out for a page's script.

Fields refer to each other by their place in one list, so a schema that contains itself gives a finite form.
"""

import json
from collections import deque
from typing import Any

from msgspec import Struct

from crux_local.catalog.json_schema.budget import Budget, BudgetExhaustedError
from crux_local.catalog.json_schema.value_schemas import ValueSchema
from crux_local.catalog.parameters import alternative_label, rules_of, type_of

# This allows some thousands of fields. Any beyond them are typed as JSON.
_MOST_STEPS = 400_000
_STEPS_A_FIELD = 25


class FormProperty(Struct):
    name: str
    field: int
    required: bool


class FormField(Struct, omit_defaults=True):
    # How the parameter table names its type, with what tells an alternative from the others.
    label: str = "any"
    description: str | None = None
    rules: list[str] = []
    # None where any type will do.
    types: list[str] | None = None
    # As JSON, which keeps the digits of a number that JavaScript would round.
    choices: list[str] | None = None
    properties: list[FormProperty] = []
    # The field for a key that is not among `properties`, where the schema describes such keys.
    other_keys: int | None = None
    is_closed: bool = False
    positions: list[int] = []
    items: int | None = None
    alternatives: list[int] = []


class _Form:
    def __init__(self) -> None:
        self.budget = Budget(_MOST_STEPS)
        self.fields: list[FormField] = []
        self.unopened: deque[tuple[FormField, ValueSchema]] = deque()
        self._places: dict[object, int] = {}

    def place_of(self, value: ValueSchema, around: ValueSchema | None = None) -> int:
        self.budget.spend(_STEPS_A_FIELD)
        field = FormField(
            label=type_of(value) + (alternative_label(value) if around else ""),
            description="\n".join(value.descriptions) or None,
            rules=[rule for rule in rules_of(value) if not rule.startswith(("one of ", "always "))],
            types=[*value.types, "null"] if value.types is not None and value.is_nullable else value.types,
            choices=None if value.choices is None else [json.dumps(each, ensure_ascii=False) for each in value.choices],
            is_closed=value.is_closed,
        )
        key = (value.identity, around.identity if around else None, repr(field))
        if key not in self._places:
            self._places[key] = len(self.fields)
            self.fields.append(field)
            self.unopened.append((field, value))
        return self._places[key]

    def open(self, field: FormField, value: ValueSchema) -> None:
        field.properties = [
            FormProperty(each.name, self.place_of(each.value), each.required) for each in value.properties
        ]
        field.positions = [self.place_of(each) for each in value.positions]
        if value.items is not None:
            field.items = self.place_of(value.items)
        if value.other_properties:
            field.other_keys = self.place_of(value.other_properties[-1].value)
        if value.unions:
            field.alternatives = [self.place_of(each, around=value) for each in value.unions[0].alternatives]


def form_fields(schema: Any) -> list[FormField]:
    """The first field is for the arguments as a whole."""
    form = _Form()
    try:
        form.place_of(ValueSchema.of(schema if isinstance(schema, dict) else {}, form.budget))
        while form.unopened:
            form.open(*form.unopened.popleft())
    except BudgetExhaustedError:
        pass  # A field that was not opened takes any keys and items, so every value can still be given.
    return form.fields or [FormField()]
