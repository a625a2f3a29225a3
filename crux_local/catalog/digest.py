"""The definition digest, by which drift is judged. Unlike a fingerprint it covers text and ignores order."""

from typing import Any

from crux_local.catalog.definitions import Definition
from crux_local.catalog.fingerprints import canonical_json, fingerprint

_SETS = {"required", "enum", "type", "anyOf", "oneOf", "allOf"}
_DATA = {"default", "const", "examples"}
_NAMED = {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas"}


def _normalised(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_normalised(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    result = {}
    for keyword, value in schema.items():
        if keyword in _NAMED and isinstance(value, dict):
            value = {name: _normalised(each) for name, each in value.items()}
        elif keyword not in _DATA and keyword != "enum":
            value = _normalised(value)
        if keyword in _SETS and isinstance(value, list):
            value = sorted(value, key=canonical_json)
        if keyword != "$schema":
            result[keyword] = value
    return result


def definition_digest(definition: Definition) -> str:
    schemas = [_normalised(definition.input_schema), _normalised(definition.output_schema)]
    texts = [definition.title or "", definition.description or ""]
    return fingerprint([*texts, definition.annotations or {}, *schemas, definition.meta_digest])
