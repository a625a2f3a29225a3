"""The definition digest, by which drift is judged. Unlike a fingerprint it covers text and ignores order."""

import re
from hashlib import sha256
from typing import Any

from crux_local.catalog.definitions import Definition
from crux_local.catalog.json_schema.documents import KEYWORDS, Schema, SchemaDocument
from crux_local.catalog.json_schema.instances import as_list, sorted_json
from crux_local.catalog.json_schema.normal_form import normalize_schema

_STANDARD_DRAFT = re.compile(r"https?://json-schema\.org/(draft-0[467]/|draft/20[\d-]{5}/)?schema#?")
_DRAFT_DEPENDENT = frozenset().union(*KEYWORDS.values()) - (KEYWORDS[7] & KEYWORDS[2020]) | {"$id", "$anchor"}


def _respell_type(schema: Schema) -> None:
    branches = schema.get("anyOf")
    if (
        "type" not in schema
        and isinstance(branches, list)
        and branches
        and all(isinstance(each, dict) and each.keys() == {"type"} and each["type"] for each in branches)
    ):
        schema["type"] = sorted((name for each in schema.pop("anyOf") for name in as_list(each["type"])), key=str)
    if isinstance(schema.get("type"), list) and len(schema["type"]) == 1:
        schema["type"] = schema["type"][0]


def _drop_empty(schema: Schema) -> None:
    for keyword, empty in (("required", list[str]()), ("$defs", {}), ("definitions", {})):
        if schema.get(keyword) == empty:
            del schema[keyword]


def _depends_on_draft(schema: Schema) -> bool:
    return (
        not _DRAFT_DEPENDENT.isdisjoint(schema)
        or isinstance(schema.get("items"), list)
        or ("$ref" in schema and len(KEYWORDS[2020].intersection(schema)) > 1)
    )


def _essence(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return [schema]
    document = SchemaDocument(normalize_schema(schema))
    text = sorted_json(schema)
    # A reference can lead into any part, even one that is not walked here.
    if "Of/" not in text and "%" not in text:
        for each in document.schemas:
            _drop_empty(each)
        # Not the root: MCP wants its type spelt "object", and strict clients refuse any other spelling.
        for each in document.schemas[1:]:
            _respell_type(each)
    elsewhere = text.count('ef":"') != text.count('ef":"#/$defs/') + text.count('ef":"#/definitions/')
    matters = document.draft < 7 or elsewhere or any(map(_depends_on_draft, document.schemas))
    if _STANDARD_DRAFT.fullmatch(str(schema.get("$schema"))):
        del document.root["$schema"]
    return [document.root, document.draft if matters else None]


def definition_digest(definition: Definition) -> str:
    """Equal digests mean the same definition. Unequal ones may still differ only cosmetically."""
    schemas = [_essence(definition.input_schema), _essence(definition.output_schema)]
    texts = [definition.title or "", definition.description or ""]
    whole = [*texts, definition.annotations or {}, *schemas, definition.meta_digest]
    return "sha256:" + sha256(sorted_json(whole).encode()).hexdigest()


def entry_digest(definition: Definition) -> str:
    """The shorter form that a stored listing has for each tool."""
    return definition_digest(definition)[-24:]
