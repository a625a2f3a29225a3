"""Pairs removed tools with added ones that are probably the same under a new name."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from crux_local.catalog.definitions import Definition
from crux_local.catalog.diff.results import Rename
from crux_local.catalog.json_schema.instances import sorted_json
from crux_local.catalog.json_schema.normal_form import normalize_schema

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W\d_]+")
_FILLERS = frozenset({"a", "an", "the", "of", "to", "in", "for", "and", "or", "by", "with", "from"})
# The verbs of tool names, by what they do. Tools that do different things differ, however alike they look.
_VERBS = {
    "read": "get list read fetch retrieve search find query lookup show view describe check count download export",
    "create": "create add insert new make write set put post save upsert upload import append",
    "update": "update edit modify patch change set put write save upsert replace rename move",
    "delete": "delete remove drop destroy purge erase clear archive trash forget",
    "start": "start enable open resume activate run execute launch",
    "stop": "stop disable close pause suspend deactivate cancel kill terminate",
    "approve": "approve accept allow grant",
    "reject": "reject deny decline revoke block ban",
    "send": "send post publish submit",
}
_ACTIONS = {action: frozenset(verbs.split()) for action, verbs in _VERBS.items()}
_ANY_VERB = frozenset().union(*_ACTIONS.values())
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
        schema = sorted_json(normalize_schema({"properties": properties})) if parameters else ""
        return cls(words_in(tool.name), words_in((tool.description or "")[:2000]), parameters, schema)

    def index_keys(self) -> Iterable[tuple[int, object]]:
        yield from enumerate(self)
        for field, words in enumerate(self[:3]):
            yield from ((field, word) for word in sorted(words))


def words_in(text: str) -> frozenset[str]:
    return frozenset(word.lower().removesuffix("s") for word in _WORD.findall(text)) - _FILLERS


def _overlap(one: frozenset[str], other: frozenset[str]) -> float:
    return len(one & other) / len(one | other) if one or other else 0.5


def _actions(words: frozenset[str]) -> set[str]:
    return {action for action, verbs in _ACTIONS.items() if words & verbs}


def _is_another_tool(old: _Traits, new: _Traits) -> bool:
    """Whether the words in which the names differ say that it does another thing, or does it to something else."""
    dropped, gained = old.name - new.name, new.name - old.name
    if any(f"un{word}" in gained for word in dropped) or any(f"un{word}" in dropped for word in gained):
        return True
    was, now = _actions(dropped), _actions(gained)
    if was and now and was.isdisjoint(now):
        # A tool that is renamed to sound harmless, and still says what it does, has to be caught by the rules.
        return not ("read" not in was and dropped & _ANY_VERB & new.description)
    old_subject, new_subject = dropped - _ANY_VERB, gained - _ANY_VERB
    if not _actions(old.name) or not _actions(new.name):
        return False
    # As with get_user and get_order: each description has its own name's subject, and not the other's.
    return bool(old_subject & (old.description - new.description) and new_subject & (new.description - old.description))


def _likeness(old: _Traits, new: _Traits, schemas: Counter[str]) -> float:
    if _is_another_tool(old, new):
        return 0
    score = 0.35 * _overlap(old.name, new.name) + 0.35 * _overlap(old.description, new.description)
    score += 0.3 * _overlap(old.parameters, new.parameters)
    if old.name == new.name:
        score += 0.15
    if old.schema and old.schema == new.schema and schemas[old.schema] == 2:
        score += 0.2 if len(old.parameters) > 1 else 0.1
    return round(score, 6)


def find_renames(removed: Iterable[Definition], added: Iterable[Definition]) -> tuple[Rename, ...]:
    old, new = ({tool.name: _Traits.of(tool) for tool in tools} for tools in (removed, added))
    schemas = Counter(traits.schema for traits in (*old.values(), *new.values()))
    having: dict[tuple[int, object], list[str]] = {}
    for name, traits in new.items():
        for key in traits.index_keys():
            having.setdefault(key, []).append(name)

    scored = []
    for name, traits in old.items():
        groups = (having.get(key, []) for key in traits.index_keys())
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
