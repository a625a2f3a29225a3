"""The checks that the rules in `rules.toml` name.

A keyword check is asked about each use of one of its rule's keywords. A schema check is asked once about the whole.
"""

import re
from collections.abc import Callable, Iterator
from functools import cache
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct

from crux_local.catalog.json_schema.documents import DEFINITIONS, Schema, SchemaDocument
from crux_local.catalog.json_schema.instances import as_list, format_values
from crux_local.catalog.json_schema.keywords import mistakes_in_2020_12
from crux_local.catalog.json_schema.patterns import features_of
from crux_local.catalog.json_schema.subschemas import Subschema, SubschemaLink, links_from, property_path, types_of

# The table of what model providers refuse, as it is read from `rules.toml`.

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


class ProviderRule(Struct, frozen=True, forbid_unknown_fields=True):
    id: str
    check: str
    problem: str
    fix: str
    # The address of a source, for each mode that refuses it.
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


# With one of these, part of what a schema says is in another.
_COMBINATIONS = ("$ref", "allOf", "anyOf", "oneOf")


class Violation(NamedTuple):
    path: str
    # It fills the `{}` of the rule's problem.
    detail: str = ""


Faults = Iterator[Violation]


def _properties(schema: Schema) -> dict[str, Any]:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def _required(schema: Schema) -> list[str]:
    return [name for name in as_list(schema.get("required")) if isinstance(name, str)]


def _optional(schema: Schema) -> list[str]:
    return sorted(_properties(schema).keys() - _required(schema))


def _stands_alone(place: Subschema) -> bool:
    return not place.is_condition and place.schema.keys().isdisjoint(_COMBINATIONS)


def anywhere(rule: ProviderRule, place: Subschema, keyword: str) -> Faults:
    yield Violation(place.path, keyword)


def at_root(rule: ProviderRule, place: Subschema, keyword: str) -> Faults:
    if place.is_root:
        yield Violation(place.path, keyword)


def is_list(rule: ProviderRule, place: Subschema, keyword: str) -> Faults:
    if isinstance(place.schema[keyword], list):
        yield Violation(place.path)


def other_value(rule: ProviderRule, place: Subschema, keyword: str) -> Faults:
    if place.schema[keyword] not in rule.values:
        yield Violation(place.path, format_values(place.schema[keyword]))


def other_text(rule: ProviderRule, place: Subschema, keyword: str) -> Faults:
    if not re.fullmatch(rule.allowed, str(place.schema[keyword])):
        yield Violation(place.path, format_values(place.schema[keyword]))


def parameter_name(rule: ProviderRule, place: Subschema, keyword: str) -> Faults:
    if place.is_root:
        for name in sorted(_properties(place.schema)):
            if not re.fullmatch(rule.allowed, name):
                yield Violation(property_path(place.path, name))


def array_without_items(rule: ProviderRule, place: Subschema, keyword: str) -> Faults:
    if "items" not in place.schema and "array" in types_of(place.schema) and _stands_alone(place):
        yield Violation(place.path)


def enum_of_numbers(rule: ProviderRule, place: Subschema, keyword: str) -> Faults:
    numbers = [value for value in as_list(place.schema[keyword]) if isinstance(value, int | float)]
    if numbers and not place.is_condition:
        yield Violation(place.path, format_values(numbers[0]))


def empty_string_in_enum(rule: ProviderRule, place: Subschema, keyword: str) -> Faults:
    if "" in as_list(place.schema[keyword]) and not place.is_condition:
        yield Violation(place.path)


def required_but_undeclared(rule: ProviderRule, place: Subschema, keyword: str) -> Faults:
    # A branch that has only `required` speaks of the properties of the schema around it.
    describes_object = "properties" in place.schema or "object" in types_of(place.schema)
    undeclared = sorted(set(_required(place.schema)) - _properties(place.schema).keys())
    if undeclared and describes_object and _stands_alone(place):
        yield Violation(place.path, format_values(*undeclared))


def pattern_feature(rule: ProviderRule, place: Subschema, keyword: str) -> Faults:
    pattern = place.schema[keyword]
    if isinstance(pattern, str):
        used = features_of(pattern)
        yield from (Violation(place.path, used[feature]) for feature in rule.features if feature in used)


def open_object(rule: ProviderRule, place: Subschema, keyword: str) -> Faults:
    if "object" in types_of(place.schema) and place.schema.get("additionalProperties") is not False:
        yield Violation(place.path)


def optional_property(rule: ProviderRule, place: Subschema, keyword: str) -> Faults:
    yield from (Violation(property_path(place.path, name)) for name in _optional(place.schema))


def root_not_object(rule: ProviderRule, places: list[Subschema], document: SchemaDocument) -> Faults:
    if document.root.get("type") != "object":
        yield Violation(places[0].path)


def root_without_properties(rule: ProviderRule, places: list[Subschema], document: SchemaDocument) -> Faults:
    # The reports are all of a bare object. None shows a refusal of one that speaks of its keys in another way.
    ways = ("properties", "additionalProperties", "patternProperties", *_COMBINATIONS)
    if document.root.get("type") == "object" and document.root.keys().isdisjoint(ways):
        yield Violation(places[0].path)


def invalid_in_2020_12(rule: ProviderRule, places: list[Subschema], document: SchemaDocument) -> Faults:
    for place in places:
        for mistake in mistakes_in_2020_12(place.schema):
            yield Violation(place.path, mistake)


def depth(rule: ProviderRule, places: list[Subschema], document: SchemaDocument) -> Faults:
    too_deep = [place for place in places if place.depth > rule.most]
    if too_deep:
        yield Violation(too_deep[0].path)


def total_members(rule: ProviderRule, places: list[Subschema], document: SchemaDocument) -> Faults:
    values = [place.schema.get(keyword) for place in places for keyword in rule.keywords]
    total = sum(len(value) for value in values if isinstance(value, list | dict))
    if total > rule.most:
        yield Violation(places[0].path, f"{total:,}")


def total_optional(rule: ProviderRule, places: list[Subschema], document: SchemaDocument) -> Faults:
    total = sum(len(_optional(place.schema)) for place in places)
    if total > rule.most:
        yield Violation(places[0].path, f"{total:,}")


def any_loop(rule: ProviderRule, places: list[Subschema], document: SchemaDocument) -> Faults:
    return _loop(places, document, lambda schema: list(links_from(schema, document)))


def required_loop(rule: ProviderRule, places: list[Subschema], document: SchemaDocument) -> Faults:
    return _loop(places, document, lambda schema: _unavoidable_links(schema, document))


def _unavoidable_links(schema: Schema, document: SchemaDocument) -> list[SubschemaLink]:
    """Without those through an optional or nullable property, or through an array that may be empty."""
    required = set(_required(schema))
    links = []
    for link in links_from(schema, document):
        if link.keyword == "properties":
            is_unavoidable = link.key in required and not _allows_null(link.target)
        elif link.keyword == "items":
            is_unavoidable = schema.get("minItems", 0) != 0
        else:
            is_unavoidable = link.keyword in (*_COMBINATIONS, "additionalProperties")
        if is_unavoidable:
            links.append(link)
    return links


def _allows_null(schema: Schema) -> bool:
    forms = [schema, *as_list(schema.get("anyOf")), *as_list(schema.get("oneOf"))]
    return any(isinstance(form, dict) and ("null" in types_of(form) or form.get("nullable") is True) for form in forms)


def _loop(
    places: list[Subschema], document: SchemaDocument, links_of: Callable[[Schema], list[SubschemaLink]]
) -> Faults:
    if not any("$ref" in place.schema for place in places):
        return
    graph = {
        id(place.schema): [id(link.target) for link in links_of(place.schema) if link.keyword not in DEFINITIONS]
        for place in places
    }
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        in_loop = set(error.args[1])
        yield Violation(next(place.path for place in places if id(place.schema) in in_loop))


KEYWORD_CHECKS: dict[str, Callable[[ProviderRule, Subschema, str], Faults]] = {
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
SCHEMA_CHECKS: dict[str, Callable[[ProviderRule, list[Subschema], SchemaDocument], Faults]] = {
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
