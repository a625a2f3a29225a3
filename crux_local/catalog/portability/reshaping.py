"""Rewrites a tool's schema into one that a provider takes.

No rule is lost. A rule that the provider would refuse moves into a description, where the model still reads it, and
the caller still checks arguments against the original schema.
"""

import json
import re
from collections import Counter, deque
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from crux_local.catalog.json_schema.budget import Budget, BudgetExhaustedError, UndecidedError
from crux_local.catalog.json_schema.documents import Schema, SchemaDocument
from crux_local.catalog.json_schema.instances import sorted_json
from crux_local.catalog.json_schema.keywords import COMBINATIONS, DEFINITIONS, DOCUMENT_STRUCTURE
from crux_local.catalog.json_schema.patterns import matches
from crux_local.catalog.json_schema.subschemas import list_links, list_subschemas
from crux_local.catalog.portability.refusals import ProviderRefusal, schema_refusals
from crux_local.catalog.portability.rules import KEYWORD_CHECKS, ProviderMode, rules_for

# Providers take 64 characters in a parameter's name, and this leaves room for a number.
_LONGEST_NAME_STEM = 58
# Copies of copies would double a schema at each level, so an object gains no more JSON than this by copying.
_MOST_COPIED_CHARACTERS = 4_000
_MATCHING_STEPS = 10_000
_KEYWORDS_ABOUT_NAMES = (
    "if",
    "then",
    "else",
    "not",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "propertyNames",
)


@dataclass(frozen=True)
class ReshapedSchema:
    schema: Schema
    # The server's name for each parameter that the model knows by another name.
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
        reshaped = _reshape(deepcopy(input_schema), modes)
        if _misleads_references(reshaped, input_schema):
            reshaped = _reshape(_with_targets_as_definitions(input_schema), modes)
            if _misleads_references(reshaped, input_schema):
                return ReshapedSchema(input_schema, refusals=refusals)
    except (AttributeError, TypeError):  # A keyword has a value of the wrong type.
        return ReshapedSchema(input_schema, refusals=refusals)
    return reshaped


def _reshape(root: Schema, modes: tuple[ProviderMode, ...]) -> ReshapedSchema:
    """Edits the schema in place."""
    root.setdefault("type", "object")
    refuses_combinations = any(rule.id == "root_combination" for rule in rules_for(modes))
    if refuses_combinations and not root.keys().isdisjoint(COMBINATIONS):
        _flatten_root(root)
    root.setdefault("properties", {})
    _mend_keywords(root, modes)
    original_names = _rename_parameters(root, modes)
    return ReshapedSchema(root, original_names, schema_refusals(root, modes))


def _misleads_references(reshaped: ReshapedSchema, original: Schema) -> bool:
    """Whether a reference leads into a part that has moved, or to new names, which are put back only at the top."""
    targets = _list_targets(reshaped.schema)
    if reshaped.original_names and any(target is reshaped.schema for target in targets):
        return True
    return None in targets and targets.count(None) > _list_targets(original).count(None)


def _list_targets(root: Schema) -> list[Any]:
    """What each reference leads to, or None."""
    document = SchemaDocument(root)
    return [document.target(schema) for schema in document.reachable.values() if "$ref" in schema]


def _with_targets_as_definitions(input_schema: Schema) -> Schema:
    """A copy in which each pointer leads to a definition, since reshaping leaves those where they are."""
    root = deepcopy(input_schema)
    document = SchemaDocument(root)
    definitions = dict(root.get("$defs", {}))
    free_names = (f"shared_{number}" for number in count(1) if f"shared_{number}" not in definitions)
    names_by_target: dict[int, str] = {}
    pointing = [schema for schema in document.reachable.values() if _is_movable_pointer(schema.get("$ref"))]
    for schema, target in [(schema, document.target(schema)) for schema in pointing]:
        if target is None:
            continue
        if id(target) not in names_by_target:
            name = names_by_target[id(target)] = next(free_names)
            definitions[name] = _without_document_structure(root) if target is root else target
        schema["$ref"] = f"#/$defs/{names_by_target[id(target)]}"
    # Each target is now in two places. Reading the JSON back makes two objects of it, which can be edited apart.
    copy: Schema = json.loads(json.dumps(root | {"$defs": definitions}))
    return copy


def _is_movable_pointer(reference: Any) -> bool:
    if not isinstance(reference, str):
        return False
    start, *tokens = reference.split("/")
    is_definition = len(tokens) == 2 and tokens[0] in DEFINITIONS
    return start == "#" and not is_definition


def _without_document_structure(root: Schema) -> Schema:
    return {keyword: value for keyword, value in root.items() if keyword not in DOCUMENT_STRUCTURE}


def _flatten_root(root: Schema) -> None:
    """Lists the parameters of every branch at the top level."""
    document = SchemaDocument(root)
    # For each parameter, the distinct schemas that the branches give it, by their JSON.
    schemas_by_name: dict[str, dict[str, Any]] = {}
    required: list[str] = []
    # Each branch has whether it always applies, which it does if only `allOf` and references lead to it.
    pending: deque[tuple[Any, bool]] = deque([(root, True)])
    seen = set()
    while pending:
        branch, always_applies = pending.popleft()
        if not isinstance(branch, dict) or id(branch) in seen:
            continue
        seen.add(id(branch))
        for name, schema in branch.get("properties", {}).items():
            schemas_by_name.setdefault(name, {}).setdefault(sorted_json(schema), schema)
        if always_applies:
            required += branch.get("required", ())
        if "$ref" in branch:
            pending.append((document.target(branch), always_applies))
        for keyword in COMBINATIONS:
            pending += [(inner, always_applies and keyword == "allOf") for inner in branch.get(keyword, ())]

    for keyword in COMBINATIONS:
        if keyword in root:
            _move_into_description(root, keyword)
    merged = {name: _any_of(list(schemas.values())) for name, schemas in schemas_by_name.items()}
    # What the top level itself says about a parameter holds in every branch.
    root["properties"] = merged | root.get("properties", {})
    if required:
        root["required"] = list(dict.fromkeys(required))


def _any_of(schemas: list[Any]) -> Any:
    return schemas[0] if len(schemas) == 1 else {"anyOf": schemas}


def _mend_keywords(root: Schema, modes: tuple[ProviderMode, ...]) -> None:
    rules = [rule for rule in rules_for(modes) if rule.check in _REMEDIES]
    document = SchemaDocument(root)
    subschemas = list_subschemas(document, "inputSchema")
    must_stay_exact = _find_unsafe_to_loosen(document)
    is_loosened = False
    is_in_newer_draft = False
    # Inner subschemas come first, since a remedy may copy them.
    for subschema in reversed(subschemas):
        schema = subschema.schema
        is_in_newer_draft |= _respell_exclusive_bounds(schema)
        for rule in rules:
            remedy = _REMEDIES[rule.check]
            if remedy is _move_into_description and id(schema) in must_stay_exact:
                continue
            for keyword in rule.keywords:
                if keyword in schema and any(KEYWORD_CHECKS[rule.check](rule, subschema, keyword)):
                    remedy(schema, keyword)
                    is_loosened |= remedy is _move_into_description
                    is_in_newer_draft |= remedy is _respell_tuple
    if is_in_newer_draft:
        # The draft that the server named would misread the new spellings. With none named, 2020-12 applies.
        root.pop("$schema", None)
    if is_loosened:
        # Branches that only a moved rule told apart would now both match, which `oneOf` forbids.
        for subschema in subschemas:
            schema = subschema.schema
            if "oneOf" in schema and id(schema) not in must_stay_exact:
                _allow_several_branches(schema)


def _allow_several_branches(schema: Schema) -> None:
    branches = schema.pop("oneOf")
    if "anyOf" in schema:
        schema.setdefault("allOf", []).append({"anyOf": branches})
    else:
        schema["anyOf"] = branches


def _find_unsafe_to_loosen(document: SchemaDocument) -> set[int]:
    """The `id` of each subschema under `not`, `if` or a limited `contains`. To loosen one can tighten the whole."""
    pending = [
        link.target
        for schema in document.reachable.values()
        for link in list_links(schema, document)
        if link.keyword in ("not", "if") or (link.keyword == "contains" and "maxContains" in schema)
    ]
    found: set[int] = set()
    for schema in pending:
        if id(schema) not in found:
            found.add(id(schema))
            pending += [link.target for link in list_links(schema, document) if link.keyword not in DEFINITIONS]
    return found


def _respell_exclusive_bounds(schema: Schema) -> bool:
    """Draft 4 and OpenAPI 3.0 spell an exclusive bound as a flag beside the bound. Returns whether there was one."""
    had_flag = False
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(exclusive), bool):
            had_flag = True
            is_exclusive = schema.pop(exclusive)
            if is_exclusive and bound in schema:
                schema[exclusive] = schema.pop(bound)
    return had_flag


def _move_into_description(schema: Schema, *keywords: str) -> None:
    rule = json.dumps({keyword: schema.pop(keyword) for keyword in keywords}, ensure_ascii=False)
    _add_to_description(schema, f"Must also match this JSON Schema: {rule}")


def _add_items(schema: Schema, _keyword: str) -> None:
    """`items` leaves no item unevaluated, so it takes over the rule for those."""
    further_items = schema.pop("unevaluatedItems", {})
    if "contains" in schema and further_items not in ({}, True):
        # An item that `contains` matches is evaluated too.
        further_items = _any_of([schema["contains"], further_items]) if further_items else schema["contains"]
    _set_further_items(schema, further_items)


def _respell_tuple(schema: Schema, _keyword: str) -> None:
    members = schema.pop("items")
    if members:  # `prefixItems` may not be empty.
        schema["prefixItems"] = members
    _set_further_items(schema, schema.pop("additionalItems", {}))


def _set_further_items(schema: Schema, further_items: Any) -> None:
    """Says what follows the `prefixItems`, without a boolean schema."""
    if further_items is False:
        length = len(schema.get("prefixItems", ()))
        schema["maxItems"] = min(length, schema.get("maxItems", length))
    schema["items"] = further_items if isinstance(further_items, dict) else {}


def _declare_required_properties(schema: Schema, _keyword: str) -> None:
    """Each property takes the rules for other properties, where those covered it until now."""
    properties = schema.setdefault("properties", {})
    undeclared = [name for name in schema["required"] if name not in properties]
    keyword = "additionalProperties" if "additionalProperties" in schema else "unevaluatedProperties"
    rules = schema.get(keyword)
    if not isinstance(rules, dict):
        rules = {}
    elif rules and len(sorted_json(rules)) * len(undeclared) > _MOST_COPIED_CHARACTERS:
        rules = {"description": f"Must match {keyword}."}
    under_patterns = _find_names_under_patterns(schema, undeclared) if rules else set()
    for name in undeclared:
        properties[name] = {} if name in under_patterns else deepcopy(rules)


def _find_names_under_patterns(schema: Schema, names: list[str]) -> set[str]:
    """The names that `patternProperties` covers. All of them if that is not certain, which only loosens the schema."""
    patterns = schema.get("patternProperties", ())
    budget = Budget(_MATCHING_STEPS)
    try:
        return {name for name in names if any(matches(pattern, name, budget) for pattern in patterns)}
    except (BudgetExhaustedError, UndecidedError):
        return set(names)


# By the name of the rule's check. Each remedy is given a subschema and the keyword in it that is refused.
_REMEDIES: dict[str, Callable[[Schema, str], None]] = {
    "at_root": _move_into_description,
    "array_without_items": _add_items,
    "is_list": _respell_tuple,
    "enum_of_numbers": _move_into_description,
    "empty_string_in_enum": _move_into_description,
    "required_but_undeclared": _declare_required_properties,
    "pattern_feature": _move_into_description,
}


def _rename_parameters(root: Schema, modes: tuple[ProviderMode, ...]) -> dict[str, str]:
    """Renames each parameter whose name a provider refuses. Returns the original names by the new names."""
    patterns = [rule.allowed for rule in rules_for(modes) if rule.check == "parameter_name"]
    properties = root["properties"]
    new_names: dict[str, str] = {}
    taken = set(properties)
    stem_uses: Counter[str] = Counter()
    for name in sorted(properties):
        if all(re.fullmatch(pattern, name) for pattern in patterns):
            continue
        stem = re.sub(r"[^A-Za-z0-9_]+", "_", name).strip("_")[:_LONGEST_NAME_STEM] or "parameter"
        new_name = stem
        while new_name in taken:
            stem_uses[stem] += 1
            new_name = f"{stem}_{stem_uses[stem] + 1}"
        taken.add(new_name)
        new_names[name] = new_name
        # The description goes into a copy, since another part of the schema may share this subschema.
        properties[name] = _copy_as_object(properties[name])
        _add_to_description(properties[name], f"The tool calls this {json.dumps(name, ensure_ascii=False)}.")
    root["properties"] = {new_names.get(name, name): schema for name, schema in properties.items()}
    if "required" in root:
        root["required"] = [new_names.get(name, name) for name in root["required"]]
    # These rules go by the server's names, so they could refuse a parameter under its new name.
    about_names = [keyword for keyword in _KEYWORDS_ABOUT_NAMES if keyword in root]
    if new_names and about_names:
        _move_into_description(root, *about_names)
    return {new_name: name for name, new_name in new_names.items()}


def _copy_as_object(schema: Any) -> Schema:
    if isinstance(schema, dict):
        return dict(schema)
    return {"not": {}} if schema is False else {}


def _add_to_description(schema: Schema, sentence: str) -> None:
    description = schema.get("description")
    schema["description"] = f"{description}\n{sentence}" if description else sentence
