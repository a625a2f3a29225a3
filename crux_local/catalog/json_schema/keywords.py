"""The kind of value that each JSON Schema keyword takes.

Checking a schema against the metaschema takes milliseconds a tool, which is too slow for a long list.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

TYPES = ("array", "boolean", "integer", "null", "number", "object", "string")
SCHEMA_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
SCHEMA_MAPS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_COUNTS = ("Length", "Items", "Properties", "Contains")
_COUNT_KEYWORDS = tuple(end + noun for end in ("min", "max") for noun in _COUNTS)


class Expected(NamedTuple):
    # They read on from "must be".
    words: str
    test: Callable[[Any], bool]


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_names(value: Any) -> bool:
    return type(value) is list and all(type(each) is str for each in value)


def _is_type(value: Any) -> bool:
    return all(each in TYPES for each in value) if type(value) is list else value in TYPES


def _is_schema(value: Any) -> bool:
    return type(value) in (dict, bool)


def _is_distinct_names(value: Any) -> bool:
    return _is_names(value) and len(set(value)) == len(value)


def _is_distinct_types(value: Any) -> bool:
    return value in TYPES or (bool(value) and _is_distinct_names(value) and _is_type(value))


def _by_keyword(table: dict[tuple[str, ...], Expected]) -> dict[str, Expected]:
    return {keyword: expected for keywords, expected in table.items() for keyword in keywords}


_STRING = Expected("a string", lambda value: type(value) is str)
_LIST = Expected("a list", lambda value: type(value) is list)

# A schema that breaks one of these cannot be used to check arguments.
VALUE_RULES = _by_keyword(
    {
        ("type",): Expected(f"one of {', '.join(TYPES)}", _is_type),
        ("required",): Expected("a list of names", _is_names),
        ("enum", *SCHEMA_LISTS): _LIST,
        ("dependentRequired", *SCHEMA_MAPS): Expected("an object", lambda value: type(value) is dict),
        ("$ref", "$id", "$schema", "pattern", "format"): _STRING,
        ("minimum", "maximum"): Expected("a number", _is_number),
        ("exclusiveMinimum", "exclusiveMaximum"): Expected("a number", lambda value: isinstance(value, int | float)),
        ("multipleOf",): Expected("a positive number", lambda value: _is_number(value) and value > 0),
        _COUNT_KEYWORDS: Expected("a count", lambda value: _is_number(value) and value >= 0),
    }
)

_IN_2020_12 = VALUE_RULES | _by_keyword(
    {
        ("type",): Expected(f"one or more of {', '.join(TYPES)}, each once", _is_distinct_types),
        ("required",): Expected("a list of different names", _is_distinct_names),
        SCHEMA_LISTS: Expected(
            "a list of at least one schema",
            lambda value: type(value) is list and bool(value) and all(map(_is_schema, value)),
        ),
        SCHEMA_MAPS: Expected(
            "an object of schemas", lambda value: type(value) is dict and all(map(_is_schema, value.values()))
        ),
        ("additionalProperties", "propertyNames", "contains", "not", "if", "then", "else"): Expected(
            "a schema", _is_schema
        ),
        # A list here is an older draft's tuple, which callers tell apart since it needs other advice.
        ("items",): Expected("a schema", lambda value: _is_schema(value) or type(value) is list),
        ("exclusiveMinimum", "exclusiveMaximum"): Expected("a number", _is_number),
        _COUNT_KEYWORDS: Expected("a count", lambda value: _is_number(value) and value >= 0 and value % 1 == 0),
        ("title", "description", "$comment"): _STRING,
        ("$id",): Expected(
            "an address with no fragment", lambda value: type(value) is str and not value.partition("#")[2]
        ),
        ("examples",): _LIST,
        ("uniqueItems", "deprecated", "readOnly", "writeOnly"): Expected(
            "true or false", lambda value: type(value) is bool
        ),
    }
)


def mistakes_in_2020_12(schema: dict[str, Any]) -> Iterator[str]:
    """A clause for each keyword of this one schema object whose value draft 2020-12 rules out."""
    for keyword, value in schema.items():
        expected = _IN_2020_12.get(keyword)
        if expected and not expected.test(value):
            yield f"{keyword} must be {expected.words}"
