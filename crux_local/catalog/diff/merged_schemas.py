"""All that a schema says about one value, gathered from its references and branches so that it can be compared.

`json_schema.value_schemas` gathers the same for people to read. It keeps what applies, in the order written, and keeps
every alternative apart. This keeps where each keyword stands, for the solver, and merges unions that are mere spelling.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from crux_local.catalog.json_schema.budget import Budget
from crux_local.catalog.json_schema.documents import Schema, SchemaDocument, required_names
from crux_local.catalog.json_schema.instances import as_list, sorted_json
from crux_local.catalog.json_schema.keywords import DOCUMENT_STRUCTURE, REFERENCES, UNIONS
from crux_local.catalog.json_schema.normal_form import normalize_schema

# Draft 4 spells `$id` as `id`.
_IGNORED_KEYWORDS = DOCUMENT_STRUCTURE | {"id"}
# What each of these keywords adds to a path.
_PATH_SUFFIXES = {
    "items": "[]",
    "additionalItems": "[]",
    "unevaluatedItems": "[]",
    "additionalProperties": ".*",
    "unevaluatedProperties": ".*",
}
# A constant, such as a discriminator, tells branches apart this many times as well as any other trait.
_CONSTANT_WEIGHT = 4


class MergedSchema:
    def __init__(
        self, document: SchemaDocument, schemas: list[Any], budget: Budget, *, split_unions: bool = True
    ) -> None:
        """With `split_unions`, a union's branches are kept apart if several of them say more than a type or a value."""
        self.document = document
        self.schemas = schemas
        # The branches that were kept apart.
        self.branches: list[Schema] = []
        # Which of `anyOf` and `oneOf` it has, other than as another spelling of a type list or an enum.
        self.union_keywords: set[str] = set()
        self.properties: dict[str, list[Any]] = {}
        # The subschemas for items and for unnamed properties, by what each adds to the path.
        self.other_members: dict[str, list[Any]] = {}
        # For each remaining keyword, the schema objects that have it.
        self.schemas_with: dict[str, list[Schema]] = {}
        self.required: set[str] = set()
        self._budget = budget
        self._split_unions = split_unions
        # By `id`, the schema objects that have been merged, with the names that each requires.
        self._merged: dict[int, set[str]] = {}
        for schema in schemas:
            self.required |= self._merge(schema)

    @cached_property
    def with_unions_merged(self) -> "MergedSchema":
        return MergedSchema(self.document, self.schemas, self._budget, split_unions=False)

    def values(self, keyword: str) -> list[Any]:
        """The distinct values of a keyword, normalized and in a fixed order."""
        values = [self._normalize(keyword, schema[keyword]) for schema in self.schemas_with.get(keyword, ())]
        if len(values) < 2:
            return values
        by_json = {sorted_json(value): value for value in values}
        return [by_json[text] for text in sorted(by_json)]

    def set_members(self, keyword: str) -> dict[str, Any]:
        """The members of `type` or of `enum`, by their JSON. A `const` counts as an `enum`."""
        members = [member for schema in self.schemas_with.get(keyword, ()) for member in as_list(schema[keyword])]
        if keyword == "enum":
            members += self.values("const")
        if not members:
            return {}
        self._budget.spend(len(members))
        by_json = {sorted_json(member): member for member in members}
        self._budget.spend(sum(map(len, by_json)) // 50)
        return by_json

    def _normalize(self, keyword: str, value: Any) -> Any:
        if type(value) is int:
            return value
        if type(value) is str:
            self._budget.spend(len(value) // 50)
            return value
        self._budget.spend(5 + len(sorted_json(value)) // 10)
        return normalize_schema({keyword: value})[keyword]

    def _merge(self, schema: Any) -> set[str]:
        """Returns the names that the schema requires."""
        if not isinstance(schema, dict):
            return set()
        if id(schema) in self._merged:
            return self._merged[id(schema)]
        required = self._merged[id(schema)] = set()
        steps = 2 + len(schema)
        for keyword, value in schema.items():
            if isinstance(value, dict):
                steps += self._merge_members(schema, keyword, value)
            elif keyword in REFERENCES and self.document.target(schema, keyword) is not None:
                required |= self._merge(self.document.target(schema, keyword))
            elif not isinstance(value, list):
                self._add_keyword(schema, keyword)
            elif keyword == "allOf":
                required.update(*map(self._merge, value))
            elif keyword in UNIONS:
                required |= self._merge_union(keyword, [branch for branch in value if isinstance(branch, dict)])
            elif keyword in ("items", "prefixItems"):
                steps += len(value)
                for index, member in enumerate(value):
                    self.other_members.setdefault(f"[{index}]", []).append(member)
            else:
                self._add_keyword(schema, keyword)
        if "required" in schema:
            required.update(required_names(schema))
        self._budget.spend(steps + len(required) // 4)
        return required

    def _merge_members(self, schema: Schema, keyword: str, value: dict[str, Any]) -> int:
        """Merges a keyword whose value is an object. Returns how many subschemas that added."""
        if keyword == "properties":
            for name, member in value.items():
                self.properties.setdefault(name, []).append(member)
            return len(value)
        if keyword == "patternProperties":
            for pattern, member in value.items():
                self.other_members.setdefault(f"./{pattern}/", []).append(member)
            return len(value)
        if keyword in _PATH_SUFFIXES:
            self.other_members.setdefault(_PATH_SUFFIXES[keyword], []).append(value)
            return 1
        self._add_keyword(schema, keyword)
        return 0

    def _add_keyword(self, schema: Schema, keyword: str) -> None:
        if keyword not in _IGNORED_KEYWORDS:
            self.schemas_with.setdefault(keyword, []).append(schema)

    def _merge_union(self, keyword: str, branches: list[Schema]) -> set[str]:
        """Returns the names that every branch requires."""
        self._budget.spend(len(branches))
        # Branches that only name types or values read best when merged, like a type list or an enum.
        structured = [branch for branch in branches if branch.keys() - {"type", "const", "enum"}]
        if len(structured) > 1 or keyword == "oneOf":
            self.union_keywords.add(keyword)
        if self._split_unions and len(structured) > 1:
            self.branches += branches
            return set()
        for branch in branches:
            self._merge(branch)
        return set.intersection(*map(self._merge, structured)) if structured else set()


def pair_branches(
    old: MergedSchema, new: MergedSchema, budget: Budget
) -> Iterator[tuple[Schema | None, Schema | None]]:
    """Each branch of a union with the most similar branch on the other side, or with None."""
    budget.spend(len(old.branches) * len(new.branches))
    all_old_traits = [_find_traits(old.document, branch, budget) for branch in old.branches]
    all_new_traits = [_find_traits(new.document, branch, budget) for branch in new.branches]
    candidates = []
    for old_index, old_traits in enumerate(all_old_traits):
        budget.spend(len(all_new_traits) * len(old_traits) // 32)
        for new_index, new_traits in enumerate(all_new_traits):
            shared = len(old_traits & new_traits)
            if shared:
                similarity = shared / (len(old_traits) + len(new_traits) - shared)
                candidates.append((-similarity, old_index, new_index))
    unpaired_old = dict(enumerate(old.branches))
    unpaired_new = dict(enumerate(new.branches))
    for _, old_index, new_index in sorted(candidates):
        if old_index in unpaired_old and new_index in unpaired_new:
            yield unpaired_old.pop(old_index), unpaired_new.pop(new_index)
    yield from ((branch, None) for branch in unpaired_old.values())
    yield from ((None, branch) for branch in unpaired_new.values())


def _find_traits(document: SchemaDocument, branch: Schema, budget: Budget) -> set[str]:
    """What tells one branch from the others."""
    merged = MergedSchema(document, [branch], budget, split_unions=False)
    traits = {f"property {name}" for name in merged.properties} | {f"required {name}" for name in merged.required}
    traits |= {keyword + sorted_json(merged.values(keyword)) for keyword in merged.schemas_with.keys() - {"required"}}
    constants = list(merged.set_members("enum"))
    for name, schemas in merged.properties.items():
        constants += [name + value for value in MergedSchema(document, schemas, budget).set_members("enum")]
    traits |= {f"{copy} {constant}" for constant in constants for copy in range(_CONSTANT_WEIGHT)}
    budget.spend(len(traits))
    return traits or {"anything"}
