"""Rewrites a tool's schema into one that a provider takes.

No rule is lost: one that the provider would refuse moves into a description, where the model still reads it, and the
caller still checks arguments against the original.
"""

import json
import re
from collections import deque
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from crux_local.catalog.json_schema.documents import Schema, SchemaDocument
from crux_local.catalog.json_schema.subschemas import list_subschemas
from crux_local.catalog.portability.refusals import ProviderRefusal, schema_refusals
from crux_local.catalog.portability.rules import KEYWORD_CHECKS, ProviderMode, rules_for

_COMBINATIONS = ("allOf", "anyOf", "oneOf")
_LONGEST_PARAMETER = 64


@dataclass(frozen=True)
class ReshapedSchema:
    schema: Schema
    # The server's name for each parameter that the model knows by another.
    original_names: dict[str, str] = field(default_factory=dict)
    # What the provider would still refuse.
    refusals: list[ProviderRefusal] = field(default_factory=list)

    def original_arguments(self, arguments: Any) -> Any:
        if not self.original_names or not isinstance(arguments, dict):
            return arguments
        return {self.original_names.get(name, name): value for name, value in arguments.items()}


def reshape_schema(input_schema: Schema, modes: tuple[ProviderMode, ...]) -> ReshapedSchema:
    """A schema that the modes take as it is comes back untouched."""
    refusals = schema_refusals(input_schema, modes)
    if not refusals:
        return ReshapedSchema(input_schema)
    try:
        return _rewritten(input_schema, {refusal.rule for refusal in refusals}, modes)
    except (AttributeError, TypeError):  # A keyword has a value of the wrong type.
        return ReshapedSchema(input_schema, refusals=refusals)


def _rewritten(input_schema: Schema, refused: set[str], modes: tuple[ProviderMode, ...]) -> ReshapedSchema:
    root = deepcopy(input_schema)
    root.setdefault("type", "object")
    if "root_combination" in refused:
        _flatten(root)
    root.setdefault("properties", {})
    _mend_keywords(root, modes)
    original_names = _rename_parameters(root, modes)
    return ReshapedSchema(
        root, original_names, schema_refusals(root, modes) or _broken_references(root, input_schema, modes)
    )


def _say(schema: Schema, sentence: str) -> None:
    description = schema.get("description")
    schema["description"] = f"{description}\n{sentence}" if description else sentence


def _into_description(schema: Schema, keyword: str) -> None:
    rule = json.dumps({keyword: schema.pop(keyword)}, ensure_ascii=False)
    _say(schema, f"Must also match this JSON Schema: {rule}")


def _flatten(root: Schema) -> None:
    """Lists the parameters of every branch at the top level."""
    document = SchemaDocument(root)
    forms: dict[str, list[Any]] = {}
    required: list[str] = []
    # A branch is certain if only `allOf` leads to it.
    pending: deque[tuple[Any, bool]] = deque([(root, True)])
    seen = set()
    while pending:
        branch, is_certain = pending.popleft()
        if not isinstance(branch, dict) or id(branch) in seen:
            continue
        seen.add(id(branch))
        for name, form in branch.get("properties", {}).items():
            if form not in forms.setdefault(name, []):
                forms[name].append(form)
        if is_certain:
            required = [*required, *branch.get("required", ())]
        if "$ref" in branch:
            pending.append((document.target(branch), is_certain))
        for keyword in _COMBINATIONS:
            pending += [(each, is_certain and keyword == "allOf") for each in branch.get(keyword, ())]

    for keyword in _COMBINATIONS:
        if keyword in root:
            _into_description(root, keyword)
    merged = {name: each[0] if len(each) == 1 else {"anyOf": each} for name, each in forms.items()}
    # What the top level itself says of a parameter holds in every branch.
    root["properties"] = merged | root.get("properties", {})
    if required:
        root["required"] = list(dict.fromkeys(required))


def _allow_any_items(schema: Schema, _keyword: str) -> None:
    schema["items"] = {}


def _as_prefix_items(schema: Schema, _keyword: str) -> None:
    schema["prefixItems"] = schema.pop("items")
    rest = schema.pop("additionalItems", {})
    if rest is False:
        schema["maxItems"] = min(len(schema["prefixItems"]), schema.get("maxItems", len(schema["prefixItems"])))
    schema["items"] = rest if isinstance(rest, dict) else {}


def _declare_required(schema: Schema, _keyword: str) -> None:
    others = schema.get("additionalProperties")
    for name in schema["required"]:
        schema.setdefault("properties", {}).setdefault(name, others if isinstance(others, dict) else {})


# By the name of the rule's check. Each is given a subschema and the keyword in it that is refused.
_REMEDIES: dict[str, Callable[[Schema, str], None]] = {
    "at_root": _into_description,
    "array_without_items": _allow_any_items,
    "is_list": _as_prefix_items,
    "enum_of_numbers": _into_description,
    "empty_string_in_enum": _into_description,
    "required_but_undeclared": _declare_required,
    "pattern_feature": _into_description,
}


def _mend_keywords(root: Schema, modes: tuple[ProviderMode, ...]) -> None:
    rules = [rule for rule in rules_for(modes) if rule.check in _REMEDIES]
    places = list_subschemas(SchemaDocument(root), "inputSchema")
    is_loosened = False
    for place in places:
        _number_exclusive_bounds(place.schema)
        if place.is_condition:  # To loosen what is under `not` or `if` would tighten the whole.
            continue
        for rule in rules:
            for keyword in rule.keywords:
                if keyword in place.schema and any(KEYWORD_CHECKS[rule.check](rule, place, keyword)):
                    _REMEDIES[rule.check](place.schema, keyword)
                    is_loosened = is_loosened or _REMEDIES[rule.check] is _into_description
    if is_loosened:  # Branches that only such a rule told apart would now both match.
        for place in places:
            if "oneOf" in place.schema and "anyOf" not in place.schema and not place.is_condition:
                place.schema["anyOf"] = place.schema.pop("oneOf")


def _number_exclusive_bounds(schema: Schema) -> None:
    """Draft 4, and OpenAPI 3.0 after it, spell these as a flag beside the bound."""
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)


def _rename_parameters(root: Schema, modes: tuple[ProviderMode, ...]) -> dict[str, str]:
    patterns = [rule.allowed for rule in rules_for(modes) if rule.check == "parameter_name"]
    properties = root["properties"]
    new_names: dict[str, str] = {}
    taken = set(properties)
    for name in sorted(properties):
        if all(re.fullmatch(pattern, name) for pattern in patterns):
            continue
        stem = re.sub(r"[^A-Za-z0-9_]+", "_", name).strip("_")[: _LONGEST_PARAMETER - 6] or "parameter"
        new_name, number = stem, 1
        while new_name in taken:
            number += 1
            new_name = f"{stem}_{number}"
        taken.add(new_name)
        new_names[name] = new_name
        # A copy, since a reference elsewhere may share this subschema.
        properties[name] = dict(properties[name]) if isinstance(properties[name], dict) else {}
        _say(properties[name], f"The tool calls this {json.dumps(name, ensure_ascii=False)}.")
    root["properties"] = {new_names.get(name, name): each for name, each in properties.items()}
    if "required" in root:
        root["required"] = [new_names.get(name, name) for name in root["required"]]
    return {new_name: name for name, new_name in new_names.items()}


def _broken_references(root: Schema, original: Schema, modes: tuple[ProviderMode, ...]) -> list[ProviderRefusal]:
    """If a reference pointed into a part that has moved, the schema is no better than it was."""
    if _unresolved(root) > _unresolved(original):
        return schema_refusals(original, modes)
    return []


def _unresolved(root: Schema) -> int:
    document = SchemaDocument(root)
    referring = [place.schema for place in list_subschemas(document, "inputSchema") if "$ref" in place.schema]
    return sum(document.target(schema) is None for schema in referring)
