"""One spelling for schemas that differ only in noise. The result is a schema with the same meaning."""

import re
from typing import Any

from crux_local.catalog.documents import HOLD_NAMED_SCHEMAS, HOLD_SCHEMAS, as_text

_SETS = frozenset({"required", "enum", "type"})
_BRANCHES = frozenset({"anyOf", "oneOf", "allOf"})
_POINTS_AT_A_BRANCH = re.compile(r'ef":"[^"]*(?:Of/|%)')


def tidied(schema: Any) -> Any:
    """The schema with its sets in order. Order stays where it counts, as in `prefixItems` and `default`."""
    return _tidied(schema, _SETS if _POINTS_AT_A_BRANCH.search(as_text(schema)) else _SETS | _BRANCHES)


def _in_order(members: list[Any]) -> list[Any]:
    return sorted(members) if all(type(each) is str for each in members) else sorted(members, key=as_text)


def _tidied(schema: Any, sets: frozenset[str]) -> Any:
    if type(schema) is list:
        return [_tidied(each, sets) for each in schema]
    if type(schema) is not dict:
        return schema
    result = {}
    for keyword, value in schema.items():
        if type(value) is str:
            pass
        elif keyword in HOLD_SCHEMAS:
            value = _tidied(value, sets)
        elif (keyword in HOLD_NAMED_SCHEMAS or keyword == "dependentRequired") and type(value) is dict:
            value = {
                name: _in_order(each) if type(each) is list else _tidied(each, sets) for name, each in value.items()
            }
        elif type(value) is float and value.is_integer() and abs(value) < 2**53:
            value = int(value)
        result[keyword] = _in_order(value) if keyword in sets and type(value) is list else value
    return result
