"""What a schema says about one place in a value, however it is spread over references and branches."""

from collections.abc import Iterator
from typing import Any

from crux_local.catalog.json_schema.documents import DEFINITIONS, REFERENCES, Schema, SchemaDocument
from crux_local.catalog.json_schema.instances import as_list, sorted_json
from crux_local.catalog.json_schema.normal_form import normalize_schema

_PLUMBING = DEFINITIONS | {"$schema", "$id", "id", "$anchor", "$dynamicAnchor", "$recursiveAnchor"}
_REST = {
    "items": "[]",
    "additionalItems": "[]",
    "unevaluatedItems": "[]",
    "additionalProperties": ".*",
    "unevaluatedProperties": ".*",
}


class MergedSchema:
    def __init__(self, document: SchemaDocument, schemas: list[Any], *, split: bool = True) -> None:
        """With `split`, a union's branches are kept apart, if it has several besides null."""
        self.document, self.schemas = document, schemas
        self.branches: list[Schema] = []
        self.properties: dict[str, list[Any]] = {}
        # Subschemas for items and unnamed properties, by the step that a path takes to them.
        self.members: dict[str, list[Any]] = {}
        # For each other keyword, the schema objects that have it.
        self.holders: dict[str, list[Schema]] = {}
        self.unions: set[str] = set()
        self._split = split
        self._required_by: dict[int, set[str]] = {}
        self.required: set[str] = set().union(*map(self._absorb, schemas))

    def values(self, keyword: str) -> list[Any]:
        """The distinct values of a keyword, tidied and in a fixed order."""
        values = [each[keyword] for each in self.holders.get(keyword, ())]
        values = [each if type(each) in (str, int) else normalize_schema({keyword: each})[keyword] for each in values]
        return values if len(values) < 2 else [each for _, each in sorted({sorted_json(v): v for v in values}.items())]

    def members_of(self, keyword: str) -> dict[str, Any]:
        """The members of a set-like keyword, by their JSON."""
        members = [each for holder in self.holders.get(keyword, ()) for each in as_list(holder[keyword])]
        if keyword == "enum":
            members += self.values("const")
        return {sorted_json(each): each for each in members}

    def _absorb(self, schema: Any) -> set[str]:
        """Returns the names that the schema requires."""
        if not isinstance(schema, dict):
            return set()
        if id(schema) in self._required_by:
            return self._required_by[id(schema)]
        required = self._required_by[id(schema)] = set()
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
                required |= self._absorb(target)
            elif keyword == "allOf" and isinstance(value, list):
                required.update(*map(self._absorb, value))
            elif keyword in ("anyOf", "oneOf") and isinstance(value, list):
                required |= self._absorb_union(keyword, [each for each in value if isinstance(each, dict)])
            elif keyword not in _PLUMBING:
                self.holders.setdefault(keyword, []).append(schema)
                if keyword == "required":
                    required.update(name for name in as_list(value) if isinstance(name, str))
        return required

    def _absorb_union(self, keyword: str, parts: list[Schema]) -> set[str]:
        # Branches that only list types or values read best merged, like a type list or an enum.
        structured = [part for part in parts if part.keys() - {"type", "const", "enum"}]
        if len(structured) > 1 or keyword == "oneOf":
            self.unions.add(keyword)
        if self._split and len(structured) > 1:
            self.branches += parts
            return set()
        for part in parts:
            self._absorb(part)
        return set.intersection(*map(self._absorb, structured)) if structured else set()


def paired_branches(before: MergedSchema, after: MergedSchema) -> Iterator[tuple[Schema | None, Schema | None]]:
    """Each branch of a union with the most similar one on the other side, or with None."""
    old, new = dict(enumerate(before.branches)), dict(enumerate(after.branches))
    old_traits, new_traits = ([_traits(side.document, each) for each in side.branches] for side in (before, after))
    ranked = sorted(
        (-len(one & other) / len(one | other), i, j)
        for i, one in enumerate(old_traits)
        for j, other in enumerate(new_traits)
        if one & other
    )
    for _, i, j in ranked:
        if i in old and j in new:
            yield old.pop(i), new.pop(j)
    yield from ((branch, None) for branch in old.values())
    yield from ((None, branch) for branch in new.values())


def _traits(document: SchemaDocument, branch: Schema) -> set[str]:
    """What tells one branch from the others. A constant, such as a discriminator, counts fourfold."""
    outline = MergedSchema(document, [branch], split=False)
    traits = {f"property {name}" for name in outline.properties} | {f"required {name}" for name in outline.required}
    traits |= {keyword + sorted_json(outline.values(keyword)) for keyword in outline.holders.keys() - {"required"}}
    tags = list(outline.members_of("enum"))
    for name, schemas in outline.properties.items():
        tags += [name + tag for tag in MergedSchema(document, schemas).members_of("enum")]
    return traits | {f"{weight} {tag}" for tag in tags for weight in range(4)} or {"anything"}
