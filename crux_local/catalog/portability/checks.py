"""The checks that the rules in `rules.toml` name.

A keyword check is asked about each use of one of its rule's keywords. A schema check is asked once about the whole.
"""

import re
from collections.abc import Callable, Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

from crux_local.catalog.documents import DEFINITIONS, Document, Schema, listed
from crux_local.catalog.keywords import mistakes_in_2020_12
from crux_local.catalog.places import Link, Place, links_from, types_of
from crux_local.catalog.portability.patterns import features_of
from crux_local.catalog.portability.rules import Rule
from crux_local.catalog.wording import property_path, shown

# With one of these, part of what a schema says is in another.
_COMBINATIONS = ("$ref", "allOf", "anyOf", "oneOf")


class Fault(NamedTuple):
    path: str
    # It fills the `{}` of the rule's problem.
    detail: str = ""


Faults = Iterator[Fault]


def _properties(schema: Schema) -> dict[str, Any]:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def _required(schema: Schema) -> list[str]:
    return [name for name in listed(schema.get("required")) if isinstance(name, str)]


def _optional(schema: Schema) -> list[str]:
    return sorted(_properties(schema).keys() - _required(schema))


def _stands_alone(place: Place) -> bool:
    return not place.is_condition and place.schema.keys().isdisjoint(_COMBINATIONS)


def anywhere(rule: Rule, place: Place, keyword: str) -> Faults:
    yield Fault(place.path, keyword)


def at_root(rule: Rule, place: Place, keyword: str) -> Faults:
    if place.is_root:
        yield Fault(place.path, keyword)


def is_list(rule: Rule, place: Place, keyword: str) -> Faults:
    if isinstance(place.schema[keyword], list):
        yield Fault(place.path)


def other_value(rule: Rule, place: Place, keyword: str) -> Faults:
    if place.schema[keyword] not in rule.values:
        yield Fault(place.path, shown(place.schema[keyword]))


def other_text(rule: Rule, place: Place, keyword: str) -> Faults:
    if not re.fullmatch(rule.allowed, str(place.schema[keyword])):
        yield Fault(place.path, shown(place.schema[keyword]))


def parameter_name(rule: Rule, place: Place, keyword: str) -> Faults:
    if place.is_root:
        for name in sorted(_properties(place.schema)):
            if not re.fullmatch(rule.allowed, name):
                yield Fault(property_path(place.path, name))


def array_without_items(rule: Rule, place: Place, keyword: str) -> Faults:
    if "items" not in place.schema and "array" in types_of(place.schema) and _stands_alone(place):
        yield Fault(place.path)


def enum_of_numbers(rule: Rule, place: Place, keyword: str) -> Faults:
    numbers = [value for value in listed(place.schema[keyword]) if isinstance(value, int | float)]
    if numbers and not place.is_condition:
        yield Fault(place.path, shown(numbers[0]))


def empty_string_in_enum(rule: Rule, place: Place, keyword: str) -> Faults:
    if "" in listed(place.schema[keyword]) and not place.is_condition:
        yield Fault(place.path)


def required_but_undeclared(rule: Rule, place: Place, keyword: str) -> Faults:
    # A branch that has only `required` speaks of the properties of the schema around it.
    describes_object = "properties" in place.schema or "object" in types_of(place.schema)
    undeclared = sorted(set(_required(place.schema)) - _properties(place.schema).keys())
    if undeclared and describes_object and _stands_alone(place):
        yield Fault(place.path, shown(*undeclared))


def pattern_feature(rule: Rule, place: Place, keyword: str) -> Faults:
    pattern = place.schema[keyword]
    if isinstance(pattern, str):
        used = features_of(pattern)
        yield from (Fault(place.path, used[feature]) for feature in rule.features if feature in used)


def open_object(rule: Rule, place: Place, keyword: str) -> Faults:
    if "object" in types_of(place.schema) and place.schema.get("additionalProperties") is not False:
        yield Fault(place.path)


def optional_property(rule: Rule, place: Place, keyword: str) -> Faults:
    yield from (Fault(property_path(place.path, name)) for name in _optional(place.schema))


def root_not_object(rule: Rule, places: list[Place], document: Document) -> Faults:
    if document.root.get("type") != "object":
        yield Fault(places[0].path)


def root_without_properties(rule: Rule, places: list[Place], document: Document) -> Faults:
    # The reports are all of a bare object. None shows a refusal of one that speaks of its keys in another way.
    ways = ("properties", "additionalProperties", "patternProperties", *_COMBINATIONS)
    if document.root.get("type") == "object" and document.root.keys().isdisjoint(ways):
        yield Fault(places[0].path)


def invalid_in_2020_12(rule: Rule, places: list[Place], document: Document) -> Faults:
    for place in places:
        for mistake in mistakes_in_2020_12(place.schema):
            yield Fault(place.path, mistake)


def depth(rule: Rule, places: list[Place], document: Document) -> Faults:
    too_deep = [place for place in places if place.depth > rule.most]
    if too_deep:
        yield Fault(too_deep[0].path)


def total_members(rule: Rule, places: list[Place], document: Document) -> Faults:
    values = [place.schema.get(keyword) for place in places for keyword in rule.keywords]
    total = sum(len(value) for value in values if isinstance(value, list | dict))
    if total > rule.most:
        yield Fault(places[0].path, f"{total:,}")


def total_optional(rule: Rule, places: list[Place], document: Document) -> Faults:
    total = sum(len(_optional(place.schema)) for place in places)
    if total > rule.most:
        yield Fault(places[0].path, f"{total:,}")


def any_loop(rule: Rule, places: list[Place], document: Document) -> Faults:
    return _loop(places, document, lambda schema: list(links_from(schema, document)))


def required_loop(rule: Rule, places: list[Place], document: Document) -> Faults:
    return _loop(places, document, lambda schema: _unavoidable_links(schema, document))


def _unavoidable_links(schema: Schema, document: Document) -> list[Link]:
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
    forms = [schema, *listed(schema.get("anyOf")), *listed(schema.get("oneOf"))]
    return any(isinstance(form, dict) and ("null" in types_of(form) or form.get("nullable") is True) for form in forms)


def _loop(places: list[Place], document: Document, links_of: Callable[[Schema], list[Link]]) -> Faults:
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
        yield Fault(next(place.path for place in places if id(place.schema) in in_loop))


KEYWORD_CHECKS: dict[str, Callable[[Rule, Place, str], Faults]] = {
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
SCHEMA_CHECKS: dict[str, Callable[[Rule, list[Place], Document], Faults]] = {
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
