"""Pairs removed tools with added ones that are probably the same under a new name."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from crux_local.catalog.definitions import Definition
from crux_local.catalog.diff.documents import as_text
from crux_local.catalog.diff.findings import Rename
from crux_local.catalog.diff.normal_form import tidied

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W\d_]+")
_FILLERS = frozenset({"a", "an", "the", "of", "to", "in", "for", "and", "or", "by", "with", "from"})
_LIKELY = 0.5
# A trait that more added tools share picks none of them out. Skipping it keeps the work linear.
_COMMON = 25
_CANDIDATES = 5


class _Traits(NamedTuple):
    name: frozenset[str]
    description: frozenset[str]
    parameters: frozenset[str]
    schema: str

    @classmethod
    def of(cls, tool: Definition) -> "_Traits":
        properties = tool.input_schema.get("properties") if isinstance(tool.input_schema, dict) else None
        parameters = frozenset(properties if isinstance(properties, dict) else ())
        schema = as_text(tidied({"properties": properties})) if parameters else ""
        return cls(_words(tool.name), _words((tool.description or "")[:2000]), parameters, schema)

    def clues(self) -> Iterable[tuple[int, object]]:
        yield from enumerate(self)
        for field, words in enumerate(self[:3]):
            yield from ((field, word) for word in sorted(words))


def _words(text: str) -> frozenset[str]:
    return frozenset(word.lower().removesuffix("s") for word in _WORD.findall(text)) - _FILLERS


def _overlap(one: frozenset[str], other: frozenset[str]) -> float:
    return len(one & other) / len(one | other) if one or other else 0.5


def _likeness(old: _Traits, new: _Traits, schemas: Counter[str]) -> float:
    score = 0.35 * _overlap(old.name, new.name) + 0.35 * _overlap(old.description, new.description)
    score += 0.3 * _overlap(old.parameters, new.parameters)
    if old.name == new.name:
        score += 0.15
    if old.schema and old.schema == new.schema and schemas[old.schema] == 2:
        score += 0.2 if len(old.parameters) > 1 else 0.1
    return round(score, 6)


def likely_renames(removed: Iterable[Definition], added: Iterable[Definition]) -> tuple[Rename, ...]:
    old, new = ({tool.name: _Traits.of(tool) for tool in tools} for tools in (removed, added))
    schemas = Counter(traits.schema for traits in (*old.values(), *new.values()))
    having: dict[tuple[int, object], list[str]] = {}
    for name, traits in new.items():
        for key in traits.clues():
            having.setdefault(key, []).append(name)

    scored = []
    for name, traits in old.items():
        groups = (having.get(key, []) for key in traits.clues())
        shared = Counter(other for group in groups if len(group) <= _COMMON for other in group)
        for other, _ in shared.most_common(_CANDIDATES):
            if (score := _likeness(traits, new[other], schemas)) >= _LIKELY:
                scored.append((-score, name, other))

    pairs: dict[str, str] = {}
    for _, name, other in sorted(scored):
        if name not in pairs and other in new:
            del new[other]
            pairs[name] = other
    return tuple(Rename(name, pairs[name]) for name in sorted(pairs))
