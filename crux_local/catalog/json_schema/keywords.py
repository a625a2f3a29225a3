"""JSON Schema's keywords: which hold subschemas, which belong to each draft, and what value each takes."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple


def _keywords(names: str) -> frozenset[str]:
    return frozenset(names.split())


TYPES = ("array", "boolean", "integer", "null", "number", "object", "string")

REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
UNIONS = ("anyOf", "oneOf")
COMBINATIONS = ("allOf", *UNIONS)
DEFINITIONS = _keywords("$defs definitions")
# These serve only references. They say nothing about a value.
DOCUMENT_STRUCTURE = DEFINITIONS | _keywords("$schema $id $anchor $dynamicAnchor $recursiveAnchor")

SCHEMA_LISTS = (*COMBINATIONS, "prefixItems")
SCHEMA_MAPS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
# These hold one subschema, or a list of subschemas.
HOLD_SCHEMAS = frozenset(SCHEMA_LISTS) | _keywords(
    "items additionalItems unevaluatedItems contains additionalProperties unevaluatedProperties propertyNames"
    " not if then else"
)
# These hold subschemas by name. The `dependencies` of older drafts can also hold lists of names.
HOLD_NAMED_SCHEMAS = frozenset({*SCHEMA_MAPS, "dependencies"})

_DRAFT_4 = _keywords(
    "$ref type enum minimum maximum multipleOf minLength maxLength pattern format items additionalItems minItems"
    " maxItems uniqueItems properties patternProperties additionalProperties required minProperties maxProperties"
    " dependencies allOf anyOf oneOf not"
)
_DRAFT_6 = _DRAFT_4 | _keywords("const contains propertyNames exclusiveMinimum exclusiveMaximum")
_DRAFT_7 = _DRAFT_6 | _keywords("if then else")
_DRAFT_2019 = (_DRAFT_7 - {"dependencies"}) | _keywords(
    "dependentRequired dependentSchemas minContains maxContains unevaluatedItems unevaluatedProperties $recursiveRef"
)
_DRAFT_2020 = (_DRAFT_2019 - {"additionalItems", "$recursiveRef"}) | {"prefixItems", "$dynamicRef"}
# The keywords that validate a value in each draft, and in any.
KEYWORDS_BY_DRAFT = {4: _DRAFT_4, 6: _DRAFT_6, 7: _DRAFT_7, 2019: _DRAFT_2019, 2020: _DRAFT_2020}
VALIDATING_KEYWORDS = frozenset[str]().union(*KEYWORDS_BY_DRAFT.values())


class ValueRule(NamedTuple):
    """What a keyword's value must be.

    These rules stand in for the metaschema, which takes milliseconds a tool and so is too slow for a long listing.
    """

    # The rule for a message, where it follows "must be".
    words: str
    test: Callable[[Any], bool]


def find_2020_12_mistakes(schema: dict[str, Any]) -> Iterator[str]:
    """A clause for each keyword whose value draft 2020-12 rules out. Subschemas are not looked into."""
    for keyword, value in schema.items():
        rule = _VALUE_RULES_2020_12.get(keyword)
        if rule and not rule.test(value):
            yield f"{keyword} must be {rule.words}"


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_schema(value: Any) -> bool:
    return type(value) in (dict, bool)


def _is_name_list(value: Any) -> bool:
    return type(value) is list and all(type(name) is str for name in value)


def _is_distinct_name_list(value: Any) -> bool:
    return _is_name_list(value) and len(set(value)) == len(value)


def _is_type(value: Any) -> bool:
    return all(name in TYPES for name in value) if type(value) is list else value in TYPES


def _is_type_without_repeats(value: Any) -> bool:
    return value in TYPES or (bool(value) and _is_distinct_name_list(value) and _is_type(value))


def _by_keyword(table: dict[tuple[str, ...], ValueRule]) -> dict[str, ValueRule]:
    return {keyword: rule for keywords, rule in table.items() for keyword in keywords}


_STRING = ValueRule("a string", lambda value: type(value) is str)
_LIST = ValueRule("a list", lambda value: type(value) is list)
_NUMBER = ValueRule("a number", _is_number)
_COUNTS = tuple(end + noun for end in ("min", "max") for noun in ("Length", "Items", "Properties", "Contains"))

# These hold in every draft. A schema that breaks one cannot be used to check arguments.
VALUE_RULES = _by_keyword(
    {
        ("type",): ValueRule(f"one of {', '.join(TYPES)}", _is_type),
        ("required",): ValueRule("a list of names", _is_name_list),
        ("enum", *SCHEMA_LISTS): _LIST,
        ("dependentRequired", *SCHEMA_MAPS): ValueRule("an object", lambda value: type(value) is dict),
        ("$ref", "$id", "$schema", "pattern", "format"): _STRING,
        ("minimum", "maximum"): _NUMBER,
        # Draft 4 has a boolean here, which Python counts as an `int`.
        ("exclusiveMinimum", "exclusiveMaximum"): ValueRule("a number", lambda value: isinstance(value, int | float)),
        ("multipleOf",): ValueRule("a positive number", lambda value: _is_number(value) and value > 0),
        _COUNTS: ValueRule("a count", lambda value: _is_number(value) and value >= 0),
    }
)

_VALUE_RULES_2020_12 = VALUE_RULES | _by_keyword(
    {
        ("type",): ValueRule(f"one or more of {', '.join(TYPES)}, each once", _is_type_without_repeats),
        ("required",): ValueRule("a list of different names", _is_distinct_name_list),
        SCHEMA_LISTS: ValueRule(
            "a list of at least one schema",
            lambda value: type(value) is list and bool(value) and all(map(_is_schema, value)),
        ),
        SCHEMA_MAPS: ValueRule(
            "an object of schemas", lambda value: type(value) is dict and all(map(_is_schema, value.values()))
        ),
        ("additionalProperties", "propertyNames", "contains", "not", "if", "then", "else"): ValueRule(
            "a schema", _is_schema
        ),
        # A list here is an older draft's tuple. It passes, because it needs other advice and has a rule of its own.
        ("items",): ValueRule("a schema", lambda value: _is_schema(value) or type(value) is list),
        ("exclusiveMinimum", "exclusiveMaximum"): _NUMBER,
        _COUNTS: ValueRule("a count", lambda value: _is_number(value) and value >= 0 and value % 1 == 0),
        ("title", "description", "$comment"): _STRING,
        ("$id",): ValueRule(
            "an address with no fragment", lambda value: type(value) is str and not value.partition("#")[2]
        ),
        ("examples",): _LIST,
        ("uniqueItems", "deprecated", "readOnly", "writeOnly"): ValueRule(
            "true or false", lambda value: type(value) is bool
        ),
    }
)
