"""The rules of model providers, as they are read from `rules.toml`, and the checks that those rules name.

A keyword check is called for each use of one of its rule's keywords. A schema check is called once for the whole
schema. Each check is named for what it finds, and yields a `Violation` for each instance.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct

from crux_local.catalog.json_schema.documents import (
    Schema,
    SchemaDocument,
    declared_properties,
    declared_types,
    required_names,
)
from crux_local.catalog.json_schema.instances import as_list, format_values
from crux_local.catalog.json_schema.keywords import COMBINATIONS, DEFINITIONS, find_2020_12_mistakes
from crux_local.catalog.json_schema.pattern_syntax import find_pattern_features
from crux_local.catalog.json_schema.subschemas import Subschema, SubschemaLink, list_links, property_path

# A provider, or one of its stricter ways of being called.
ProviderMode = Literal["openai", "anthropic", "google", "openai_strict", "anthropic_strict", "google_openapi"]

DEFAULT_MODES: tuple[ProviderMode, ...] = ("openai", "anthropic", "google")
OPTIONAL_MODES: tuple[ProviderMode, ...] = ("openai_strict", "anthropic_strict", "google_openapi")
MODE_NAMES: dict[ProviderMode, str] = {
    "openai": "OpenAI",
    "anthropic": "Anthropic",
    "google": "Google",
    "openai_strict": "OpenAI (strict)",
    "anthropic_strict": "Anthropic (strict)",
    "google_openapi": "Google (parameters field)",
}

# With one of these keywords, part of what a schema says is in another schema.
_DELEGATING_KEYWORDS = ("$ref", *COMBINATIONS)


class ProviderRule(Struct, frozen=True, forbid_unknown_fields=True):
    id: str
    check: str
    problem: str
    fix: str
    # For each mode that applies the rule, the address of a source that says so.
    refused_by: dict[ProviderMode, str]
    # The remaining fields are settings for the check.
    keywords: tuple[str, ...] = ()
    # A regular expression that the whole of a name or a text must match.
    allowed: str = ""
    values: tuple[str | int, ...] = ()
    features: tuple[str, ...] = ()
    most: int = 0


@cache
def rules_for(modes: tuple[ProviderMode, ...]) -> list[ProviderRule]:
    """The rules that any of the modes applies, in the order of the table."""
    table = msgspec.toml.decode(Path(__file__).with_name("rules.toml").read_bytes(), type=dict[str, list[ProviderRule]])
    return [rule for rule in table["rules"] if not rule.refused_by.keys().isdisjoint(modes)]


class Violation(NamedTuple):
    path: str
    # This takes the place of `{}` in the rule's `problem`.
    detail: str = ""


Violations = Iterator[Violation]


# Keyword checks


def anywhere(rule: ProviderRule, subschema: Subschema, keyword: str) -> Violations:
    yield Violation(subschema.path, keyword)


def at_root(rule: ProviderRule, subschema: Subschema, keyword: str) -> Violations:
    if subschema.is_root:
        yield Violation(subschema.path, keyword)


def is_list(rule: ProviderRule, subschema: Subschema, keyword: str) -> Violations:
    if isinstance(subschema.schema[keyword], list):
        yield Violation(subschema.path)


def other_value(rule: ProviderRule, subschema: Subschema, keyword: str) -> Violations:
    if subschema.schema[keyword] not in rule.values:
        yield Violation(subschema.path, format_values(subschema.schema[keyword]))


def other_text(rule: ProviderRule, subschema: Subschema, keyword: str) -> Violations:
    if not re.fullmatch(rule.allowed, str(subschema.schema[keyword])):
        yield Violation(subschema.path, format_values(subschema.schema[keyword]))


def parameter_name(rule: ProviderRule, subschema: Subschema, keyword: str) -> Violations:
    if subschema.is_root:
        for name in sorted(declared_properties(subschema.schema)):
            if not re.fullmatch(rule.allowed, name):
                yield Violation(property_path(subschema.path, name))


def array_without_items(rule: ProviderRule, subschema: Subschema, keyword: str) -> Violations:
    if "items" not in subschema.schema and "array" in declared_types(subschema.schema) and _stands_alone(subschema):
        yield Violation(subschema.path)


def enum_of_numbers(rule: ProviderRule, subschema: Subschema, keyword: str) -> Violations:
    numbers = [value for value in as_list(subschema.schema[keyword]) if isinstance(value, int | float)]
    if numbers and not subschema.is_condition:
        yield Violation(subschema.path, format_values(numbers[0]))


def empty_string_in_enum(rule: ProviderRule, subschema: Subschema, keyword: str) -> Violations:
    if "" in as_list(subschema.schema[keyword]) and not subschema.is_condition:
        yield Violation(subschema.path)


def required_but_undeclared(rule: ProviderRule, subschema: Subschema, keyword: str) -> Violations:
    # A branch that has only `required` refers to the properties of the schema around it.
    describes_object = "properties" in subschema.schema or "object" in declared_types(subschema.schema)
    undeclared = sorted(set(required_names(subschema.schema)) - declared_properties(subschema.schema).keys())
    if undeclared and describes_object and _stands_alone(subschema):
        yield Violation(subschema.path, format_values(*undeclared))


def pattern_feature(rule: ProviderRule, subschema: Subschema, keyword: str) -> Violations:
    pattern = subschema.schema[keyword]
    if isinstance(pattern, str):
        used = find_pattern_features(pattern)
        yield from (Violation(subschema.path, used[feature]) for feature in rule.features if feature in used)


def open_object(rule: ProviderRule, subschema: Subschema, keyword: str) -> Violations:
    if "object" in declared_types(subschema.schema) and subschema.schema.get("additionalProperties") is not False:
        yield Violation(subschema.path)


def optional_property(rule: ProviderRule, subschema: Subschema, keyword: str) -> Violations:
    yield from (Violation(property_path(subschema.path, name)) for name in _optional_names(subschema.schema))


# Schema checks


def root_not_object(rule: ProviderRule, subschemas: list[Subschema], document: SchemaDocument) -> Violations:
    if document.root.get("type") != "object":
        yield Violation(subschemas[0].path)


def root_without_properties(rule: ProviderRule, subschemas: list[Subschema], document: SchemaDocument) -> Violations:
    # The known refusals are all of a bare object, and not of an object that describes its keys in another way.
    other_ways = ("properties", "additionalProperties", "patternProperties", *_DELEGATING_KEYWORDS)
    if document.root.get("type") == "object" and document.root.keys().isdisjoint(other_ways):
        yield Violation(subschemas[0].path)


def invalid_in_2020_12(rule: ProviderRule, subschemas: list[Subschema], document: SchemaDocument) -> Violations:
    for subschema in subschemas:
        for mistake in find_2020_12_mistakes(subschema.schema):
            yield Violation(subschema.path, mistake)


def depth(rule: ProviderRule, subschemas: list[Subschema], document: SchemaDocument) -> Violations:
    too_deep = [subschema for subschema in subschemas if subschema.depth > rule.most]
    if too_deep:
        yield Violation(too_deep[0].path)


def total_members(rule: ProviderRule, subschemas: list[Subschema], document: SchemaDocument) -> Violations:
    values = [subschema.schema.get(keyword) for subschema in subschemas for keyword in rule.keywords]
    total = sum(len(value) for value in values if isinstance(value, list | dict))
    if total > rule.most:
        yield Violation(subschemas[0].path, f"{total:,}")


def total_optional(rule: ProviderRule, subschemas: list[Subschema], document: SchemaDocument) -> Violations:
    total = sum(len(_optional_names(subschema.schema)) for subschema in subschemas)
    if total > rule.most:
        yield Violation(subschemas[0].path, f"{total:,}")


def any_loop(rule: ProviderRule, subschemas: list[Subschema], document: SchemaDocument) -> Violations:
    return _find_loop(subschemas, document, lambda schema: list_links(schema, document))


def required_loop(rule: ProviderRule, subschemas: list[Subschema], document: SchemaDocument) -> Violations:
    return _find_loop(subschemas, document, lambda schema: _unavoidable_links(schema, document))


# Helpers of the checks


def _optional_names(schema: Schema) -> list[str]:
    return sorted(declared_properties(schema).keys() - required_names(schema))


def _stands_alone(subschema: Subschema) -> bool:
    """Whether the subschema says all that there is to say about its value."""
    return not subschema.is_condition and subschema.schema.keys().isdisjoint(_DELEGATING_KEYWORDS)


def _unavoidable_links(schema: Schema, document: SchemaDocument) -> list[SubschemaLink]:
    """The links, without those through an optional or nullable property or through an array that may be empty."""
    required = set(required_names(schema))
    links = []
    for link in list_links(schema, document):
        if link.keyword == "properties":
            is_unavoidable = link.key in required and not _allows_null(link.target)
        elif link.keyword == "items":
            is_unavoidable = schema.get("minItems", 0) != 0
        else:
            is_unavoidable = link.keyword in (*_DELEGATING_KEYWORDS, "additionalProperties")
        if is_unavoidable:
            links.append(link)
    return links


def _allows_null(schema: Schema) -> bool:
    forms = [schema, *as_list(schema.get("anyOf")), *as_list(schema.get("oneOf"))]
    return any(
        isinstance(form, dict) and ("null" in declared_types(form) or form.get("nullable") is True) for form in forms
    )


def _find_loop(
    subschemas: list[Subschema], document: SchemaDocument, list_edges: Callable[[Schema], Iterable[SubschemaLink]]
) -> Violations:
    if not any("$ref" in subschema.schema for subschema in subschemas):
        return
    graph = {
        id(subschema.schema): [
            id(link.target) for link in list_edges(subschema.schema) if link.keyword not in DEFINITIONS
        ]
        for subschema in subschemas
    }
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        in_loop = set(error.args[1])
        yield Violation(next(subschema.path for subschema in subschemas if id(subschema.schema) in in_loop))


# The checks by the names that `rules.toml` uses. `refusals` itself applies the checks `tool_name` and `tool_count`.
KEYWORD_CHECKS: dict[str, Callable[[ProviderRule, Subschema, str], Violations]] = {
    check.__name__: check
    for check in (
        anywhere,
        at_root,
        is_list,
        other_value,
        other_text,
        parameter_name,
        array_without_items,
        enum_of_numbers,
        empty_string_in_enum,
        required_but_undeclared,
        pattern_feature,
        open_object,
        optional_property,
    )
}
SCHEMA_CHECKS: dict[str, Callable[[ProviderRule, list[Subschema], SchemaDocument], Violations]] = {
    check.__name__: check
    for check in (
        root_not_object,
        root_without_properties,
        invalid_in_2020_12,
        depth,
        total_members,
        total_optional,
        any_loop,
        required_loop,
    )
}
