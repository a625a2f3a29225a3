"""The digest of a definition, by which drift is judged. Unlike a fingerprint, it covers text and ignores order.

Digests are stored, so the same definition must always give the same digest.
"""

import re
from hashlib import sha256
from typing import Any

from crux_local.catalog.definitions import Definition
from crux_local.catalog.json_schema.documents import Schema, SchemaDocument
from crux_local.catalog.json_schema.instances import as_list, sorted_json
from crux_local.catalog.json_schema.keywords import KEYWORDS_BY_DRAFT, VALIDATING_KEYWORDS
from crux_local.catalog.json_schema.normal_form import normalize_schema

_STANDARD_DRAFT = re.compile(r"https?://json-schema\.org/(draft-0[467]/|draft/20[\d-]{5}/)?schema#?")
_SAME_IN_RECENT_DRAFTS = KEYWORDS_BY_DRAFT[7] & KEYWORDS_BY_DRAFT[2020]
_DRAFT_DEPENDENT_KEYWORDS = (VALIDATING_KEYWORDS - _SAME_IN_RECENT_DRAFTS) | {"$id", "$anchor"}
_EMPTY_VALUES: dict[str, Any] = {"required": [], "$defs": {}, "definitions": {}}


def definition_digest(definition: Definition) -> str:
    """Equal digests mean the same definition. Definitions with unequal digests may still differ only cosmetically."""
    parts = [
        definition.title or "",
        definition.description or "",
        definition.annotations or {},
        _without_noise(definition.input_schema),
        _without_noise(definition.output_schema),
        definition.meta_digest,
    ]
    return "sha256:" + sha256(sorted_json(parts).encode()).hexdigest()


def entry_digest(definition: Definition) -> str:
    """The shorter form of the digest, which a stored listing has for each tool."""
    return definition_digest(definition)[-24:]


def _without_noise(schema: Any) -> list[Any]:
    """The schema in one spelling, and its draft if that affects its meaning."""
    if not isinstance(schema, dict):
        return [schema]
    document = SchemaDocument(normalize_schema(schema))
    text = sorted_json(schema)
    # A reference to a branch, such as `#/anyOf/0`, would be broken by respelling the union. An escape could hide one.
    if "Of/" not in text and "%" not in text:
        for subschema in document.schemas:
            _drop_empty_keywords(subschema)
        # The root is left out: MCP wants its type spelled "object", and strict clients refuse any other spelling.
        for subschema in document.schemas[1:]:
            _respell_type(subschema)
    draft_matters = (
        document.draft < 7 or _refers_outside_definitions(text) or any(map(_depends_on_draft, document.schemas))
    )
    if _STANDARD_DRAFT.fullmatch(str(schema.get("$schema"))):
        del document.root["$schema"]
    return [document.root, document.draft if draft_matters else None]


def _drop_empty_keywords(schema: Schema) -> None:
    for keyword, empty in _EMPTY_VALUES.items():
        if schema.get(keyword) == empty:
            del schema[keyword]


def _respell_type(schema: Schema) -> None:
    """A union of bare types becomes a list of types, and a list of one type becomes that type."""
    branches = schema.get("anyOf")
    if "type" not in schema and isinstance(branches, list) and branches and all(map(_is_bare_type, branches)):
        del schema["anyOf"]
        schema["type"] = sorted((name for branch in branches for name in as_list(branch["type"])), key=str)
    if isinstance(schema.get("type"), list) and len(schema["type"]) == 1:
        schema["type"] = schema["type"][0]


def _is_bare_type(schema: Any) -> bool:
    return isinstance(schema, dict) and schema.keys() == {"type"} and bool(schema["type"])


def _refers_outside_definitions(schema_json: str) -> bool:
    """Such a reference can lead to a schema that `SchemaDocument.schemas` lacks, and which may depend on the draft."""
    # The keywords `$ref`, `$dynamicRef` and `$recursiveRef` all end in these letters.
    references = schema_json.count('ef":"')
    return references != schema_json.count('ef":"#/$defs/') + schema_json.count('ef":"#/definitions/')


def _depends_on_draft(schema: Schema) -> bool:
    return (
        not _DRAFT_DEPENDENT_KEYWORDS.isdisjoint(schema)
        or isinstance(schema.get("items"), list)
        or ("$ref" in schema and len(KEYWORDS_BY_DRAFT[2020].intersection(schema)) > 1)
    )
