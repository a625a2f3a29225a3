"""Whether model providers will take a tool. One that they refuse fails every request that offers it."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from msgspec import Struct

from crux_local.catalog.json_schema.documents import SchemaDocument
from crux_local.catalog.json_schema.subschemas import list_subschemas
from crux_local.catalog.portability.rules import (
    DEFAULT_MODES,
    KEYWORD_CHECKS,
    MODE_NAMES,
    SCHEMA_CHECKS,
    ProviderMode,
    ProviderRule,
    Violation,
    rules_for,
)


class ProviderRefusal(Struct, frozen=True):
    rule: str
    # `name`, `tools`, or a place such as `inputSchema.filter.tags[]`.
    path: str
    # A clause that reads on from the path. It may quote the server: escape it to show it.
    problem: str
    fix: str
    # The modes that refuse it, of those that were asked about, and a source for each.
    providers: tuple[ProviderMode, ...]
    sources: tuple[str, ...]

    @property
    def refused_by(self) -> str:
        return provider_names(self.providers)


def provider_names(modes: Iterable[ProviderMode]) -> str:
    """Such as "OpenAI, Anthropic and Google"."""
    wanted = set(modes)
    *others, last = (name for mode, name in MODE_NAMES.items() if mode in wanted)
    return f"{', '.join(others)} and {last}" if others else last


def schema_refusals(input_schema: Any, modes: tuple[ProviderMode, ...] = DEFAULT_MODES) -> list[ProviderRefusal]:
    """None where no schema was reported. Providers are not sent a tool's output schema."""
    if not isinstance(input_schema, dict):
        return []
    faults = dict.fromkeys(_refusal(rule, fault, modes) for rule, fault in _faults(SchemaDocument(input_schema), modes))
    return sorted(faults, key=lambda refusal: (refusal.path, refusal.rule, refusal.problem))


def name_refusals(name: str, modes: tuple[ProviderMode, ...] = DEFAULT_MODES) -> list[ProviderRefusal]:
    """Give the name that the model is offered, with any prefix."""
    return [
        _refusal(rule, Violation("name"), modes)
        for rule in rules_for(modes)
        if rule.check == "tool_name" and not re.fullmatch(rule.allowed, name, re.DOTALL)
    ]


def count_refusals(count: int, modes: tuple[ProviderMode, ...] = DEFAULT_MODES) -> list[ProviderRefusal]:
    """For a request that offers this many tools."""
    return [
        _refusal(rule, Violation("tools", f"{count:,}"), modes)
        for rule in rules_for(modes)
        if rule.check == "tool_count" and count > rule.most
    ]


@cache
def _rules_by_keyword(modes: tuple[ProviderMode, ...]) -> dict[str, list[ProviderRule]]:
    found: dict[str, list[ProviderRule]] = {}
    for rule in rules_for(modes):
        if rule.check in KEYWORD_CHECKS:
            for keyword in rule.keywords:
                found.setdefault(keyword, []).append(rule)
    return found


def _faults(document: SchemaDocument, modes: tuple[ProviderMode, ...]) -> Iterator[tuple[ProviderRule, Violation]]:
    places = list_subschemas(document, "inputSchema")
    by_keyword = _rules_by_keyword(modes)
    for place in places:
        for keyword in place.schema:
            for rule in by_keyword.get(keyword, ()):
                for fault in KEYWORD_CHECKS[rule.check](rule, place, keyword):
                    yield rule, fault
    for rule in rules_for(modes):
        if rule.check in SCHEMA_CHECKS:
            for fault in SCHEMA_CHECKS[rule.check](rule, places, document):
                yield rule, fault


def _refusal(rule: ProviderRule, fault: Violation, modes: tuple[ProviderMode, ...]) -> ProviderRefusal:
    providers = tuple(mode for mode in modes if mode in rule.refused_by)
    return ProviderRefusal(
        rule=rule.id,
        path=fault.path,
        problem=rule.problem.replace("{}", fault.detail),
        fix=rule.fix,
        providers=providers,
        sources=tuple(rule.refused_by[mode] for mode in providers),
    )
