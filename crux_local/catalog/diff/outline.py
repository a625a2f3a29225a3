"""What a schema says about one place in a value, however it is spread over references and branches."""

from typing import Any

from crux_local.catalog.diff.documents import DEFINITIONS, REFERENCES, Document, Schema, as_text, listed

_UNIONS = ("anyOf", "oneOf")
_PLUMBING = DEFINITIONS | {"$schema", "$id", "id", "$anchor", "$dynamicAnchor", "$recursiveAnchor"}
_REST = {
    "items": "[]",
    "additionalItems": "[]",
    "unevaluatedItems": "[]",
    "additionalProperties": ".*",
    "unevaluatedProperties": ".*",
}


class Outline:
    def __init__(self, document: Document, schemas: list[Any], *, split: bool = True) -> None:
        """With `split`, a union's branches are kept apart, if it has several besides null."""
        self.document, self.schemas = document, schemas
        self.branches: list[Schema] = []
        self.properties: dict[str, list[Any]] = {}
        # Subschemas for items and unnamed properties, by the step that a path takes to them.
        self.members: dict[str, list[Any]] = {}
        # For each other keyword, the schema objects that have it.
        self.holders: dict[str, list[Schema]] = {}
        self._split = split
        self._seen: set[int] = set()
        for schema in schemas:
            self._absorb(schema)

    def values(self, keyword: str) -> list[Any]:
        """The distinct values of a keyword, in a fixed order."""
        distinct = {as_text(each[keyword]): each[keyword] for each in self.holders.get(keyword, ())}
        return [distinct[text] for text in sorted(distinct)]

    def members_of(self, keyword: str) -> dict[str, Any]:
        """The members of a set-like keyword, by their JSON."""
        members = [each for holder in self.holders.get(keyword, ()) for each in listed(holder[keyword])]
        if keyword == "enum":
            members += self.values("const")
        return {as_text(each): each for each in members}

    def _absorb(self, schema: Any) -> None:
        if not isinstance(schema, dict) or id(schema) in self._seen:
            return
        self._seen.add(id(schema))
        for keyword, value in schema.items():
            if keyword == "properties" and isinstance(value, dict):
                for name, each in value.items():
                    self.properties.setdefault(name, []).append(each)
            elif keyword == "patternProperties" and isinstance(value, dict):
                for pattern, each in value.items():
                    self.members.setdefault(f"./{pattern}/", []).append(each)
            elif keyword in ("items", "prefixItems") and isinstance(value, list):
                for index, each in enumerate(value):
                    self.members.setdefault(f"[{index}]", []).append(each)
            elif keyword in _REST and isinstance(value, dict):
                self.members.setdefault(_REST[keyword], []).append(value)
            elif keyword in REFERENCES and (target := self.document.target(schema, keyword)) is not None:
                self._absorb(target)
            elif keyword in ("allOf", *_UNIONS) and isinstance(value, list):
                self._absorb_parts(keyword, [each for each in value if isinstance(each, dict)])
            elif keyword not in _PLUMBING:
                self.holders.setdefault(keyword, []).append(schema)

    def _absorb_parts(self, keyword: str, parts: list[Schema]) -> None:
        # Branches that only list types or values read best merged, like a type list or an enum.
        structured = [part for part in parts if part.keys() - {"type", "const", "enum"}]
        if keyword in _UNIONS and self._split and len(structured) > 1:
            self.branches += parts
        else:
            for part in parts:
                self._absorb(part)
