"""Pairs removed tools with added tools that are probably the same under a new name."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from crux_local.catalog.definitions import Definition
from crux_local.catalog.diff.results import Rename
from crux_local.catalog.json_schema.documents import declared_properties
from crux_local.catalog.json_schema.instances import sorted_json
from crux_local.catalog.json_schema.normal_form import normalize_schema

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W\d_]+")
_STOP_WORDS = frozenset({"a", "an", "the", "of", "to", "in", "for", "and", "or", "by", "with", "from"})
# The verbs of tool names, by what they do. Tools that do different things differ, however alike they look.
_VERBS_BY_ACTION = {
    action: frozenset(verbs.split())
    for action, verbs in {
        "read": "get list read fetch retrieve search find query lookup show view describe check count download export",
        "create": "create add insert new make write set put post save upsert upload import append",
        "update": "update edit modify patch change set put write save upsert replace rename move",
        "delete": "delete remove drop destroy purge erase clear archive trash forget",
        "start": "start enable open resume activate run execute launch",
        "stop": "stop disable close pause suspend deactivate cancel kill terminate",
        "approve": "approve accept allow grant",
        "reject": "reject deny decline revoke block ban",
        "send": "send post publish submit",
    }.items()
}
_ALL_VERBS = frozenset[str]().union(*_VERBS_BY_ACTION.values())
_LEAST_SIMILARITY = 0.5
# A trait that more added tools than this share picks out none of them. Skipping it keeps the work linear.
_MOST_TOOLS_A_TRAIT = 25
_CANDIDATES_A_TOOL = 5


class _ToolTraits(NamedTuple):
    name_words: frozenset[str]
    description_words: frozenset[str]
    parameter_names: frozenset[str]
    # Empty for a tool without parameters.
    parameters_json: str

    @classmethod
    def from_definition(cls, tool: Definition) -> "_ToolTraits":
        properties = declared_properties(tool.input_schema)
        return cls(
            name_words=split_words(tool.name),
            description_words=split_words((tool.description or "")[:2000]),
            parameter_names=frozenset(properties),
            parameters_json=sorted_json(normalize_schema({"properties": properties})) if properties else "",
        )

    def index_keys(self) -> Iterator[tuple[int, object]]:
        """Each trait as a whole, and then each word of it. The number keeps the traits apart."""
        yield from enumerate(self)
        for number, words in enumerate((self.name_words, self.description_words, self.parameter_names)):
            yield from ((number, word) for word in sorted(words))


def find_renames(removed: Iterable[Definition], added: Iterable[Definition]) -> tuple[Rename, ...]:
    old_tools = {tool.name: _ToolTraits.from_definition(tool) for tool in removed}
    new_tools = {tool.name: _ToolTraits.from_definition(tool) for tool in added}
    schema_uses = Counter(traits.parameters_json for traits in (*old_tools.values(), *new_tools.values()))
    new_names_by_trait: dict[tuple[int, object], list[str]] = {}
    for name, traits in new_tools.items():
        for key in traits.index_keys():
            new_names_by_trait.setdefault(key, []).append(name)

    similarities: dict[Rename, float] = {}
    for old_name, traits in old_tools.items():
        groups = (new_names_by_trait.get(key, []) for key in traits.index_keys())
        shared_traits = Counter(name for group in groups if len(group) <= _MOST_TOOLS_A_TRAIT for name in group)
        for new_name, _ in shared_traits.most_common(_CANDIDATES_A_TOOL):
            similarity = _similarity(traits, new_tools[new_name], schema_uses)
            if similarity >= _LEAST_SIMILARITY:
                similarities[Rename(old_name, new_name)] = similarity

    renames: dict[str, Rename] = {}
    unpaired_new_names = set(new_tools)
    for rename in sorted(similarities, key=lambda rename: (-similarities[rename], rename.old, rename.new)):
        if rename.old not in renames and rename.new in unpaired_new_names:
            unpaired_new_names.remove(rename.new)
            renames[rename.old] = rename
    return tuple(renames[name] for name in sorted(renames))


def split_words(text: str) -> frozenset[str]:
    """The words of a name or a sentence, in lower case and without a final "s"."""
    return frozenset(word.lower().removesuffix("s") for word in _WORD.findall(text)) - _STOP_WORDS


def _similarity(old: _ToolTraits, new: _ToolTraits, schema_uses: Counter[str]) -> float:
    if _is_another_tool(old, new):
        return 0
    score = 0.35 * _overlap(old.name_words, new.name_words)
    score += 0.35 * _overlap(old.description_words, new.description_words)
    score += 0.3 * _overlap(old.parameter_names, new.parameter_names)
    if old.name_words == new.name_words:
        score += 0.15
    # The same parameters count for more where no third tool has them.
    if old.parameters_json and old.parameters_json == new.parameters_json and schema_uses[old.parameters_json] == 2:
        score += 0.2 if len(old.parameter_names) > 1 else 0.1
    return round(score, 6)


def _overlap(one: frozenset[str], other: frozenset[str]) -> float:
    return len(one & other) / len(one | other) if one or other else 0.5


def _is_another_tool(old: _ToolTraits, new: _ToolTraits) -> bool:
    """Whether the words in which the names differ say that it does another thing, or does it to something else."""
    dropped = old.name_words - new.name_words
    gained = new.name_words - old.name_words
    if any(f"un{word}" in gained for word in dropped) or any(f"un{word}" in dropped for word in gained):
        return True
    old_actions = _find_actions(dropped)
    new_actions = _find_actions(gained)
    if old_actions and new_actions and old_actions.isdisjoint(new_actions):
        # A tool can be renamed to sound harmless while its description still has the old verb. It is paired all the
        # same, so that its escape from a rule is reported.
        is_disguised = "read" not in old_actions and bool(dropped & _ALL_VERBS & new.description_words)
        return not is_disguised
    if not _find_actions(old.name_words) or not _find_actions(new.name_words):
        return False
    # As with `get_user` and `get_order`, each description has the subject of its own name and not that of the other.
    old_subjects = (dropped - _ALL_VERBS) & (old.description_words - new.description_words)
    new_subjects = (gained - _ALL_VERBS) & (new.description_words - old.description_words)
    return bool(old_subjects and new_subjects)


def _find_actions(words: frozenset[str]) -> set[str]:
    return {action for action, verbs in _VERBS_BY_ACTION.items() if words & verbs}
