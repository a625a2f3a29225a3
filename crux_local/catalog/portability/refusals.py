"""Finds what model providers would refuse in a tool's schema, in its name, or in the number of tools."""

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
    # A clause that reads on from the path. It may quote the server, so it must be escaped to be shown.
    problem: str
    fix: str
    # Those of the modes asked about that refuse it, and for each the address of a source that says so.
    providers: tuple[ProviderMode, ...]
    sources: tuple[str, ...]

    @property
    def refused_by(self) -> str:
        return provider_names(self.providers)


def schema_refusals(input_schema: Any, modes: tuple[ProviderMode, ...] = DEFAULT_MODES) -> list[ProviderRefusal]:
    """Empty where no schema was reported. Providers are not sent a tool's output schema."""
    if not isinstance(input_schema, dict):
        return []
    violations = _find_violations(SchemaDocument(input_schema), modes)
    refusals = {_make_refusal(rule, violation, modes) for rule, violation in violations}
    return sorted(refusals, key=lambda refusal: (refusal.path, refusal.rule, refusal.problem))


def name_refusals(name: str, modes: tuple[ProviderMode, ...] = DEFAULT_MODES) -> list[ProviderRefusal]:
    """Takes the name that the model is offered, with any prefix."""
    return [
        _make_refusal(rule, Violation("name"), modes)
        for rule in rules_for(modes)
        if rule.check == "tool_name" and not re.fullmatch(rule.allowed, name, re.DOTALL)
    ]


def count_refusals(count: int, modes: tuple[ProviderMode, ...] = DEFAULT_MODES) -> list[ProviderRefusal]:
    """The refusals of a request that offers this many tools."""
    return [
        _make_refusal(rule, Violation("tools", f"{count:,}"), modes)
        for rule in rules_for(modes)
        if rule.check == "tool_count" and count > rule.most
    ]


def provider_names(modes: Iterable[ProviderMode]) -> str:
    """Such as "OpenAI, Anthropic and Google"."""
    wanted = set(modes)
    *others, last = (name for mode, name in MODE_NAMES.items() if mode in wanted)
    return f"{', '.join(others)} and {last}" if others else last


def _find_violations(
    document: SchemaDocument, modes: tuple[ProviderMode, ...]
) -> Iterator[tuple[ProviderRule, Violation]]:
    subschemas = list_subschemas(document, "inputSchema")
    rules_by_keyword = _group_rules_by_keyword(modes)
    for subschema in subschemas:
        for keyword in subschema.schema:
            for rule in rules_by_keyword.get(keyword, ()):
                for violation in KEYWORD_CHECKS[rule.check](rule, subschema, keyword):
                    yield rule, violation
    for rule in rules_for(modes):
        if rule.check in SCHEMA_CHECKS:
            for violation in SCHEMA_CHECKS[rule.check](rule, subschemas, document):
                yield rule, violation


@cache
def _group_rules_by_keyword(modes: tuple[ProviderMode, ...]) -> dict[str, list[ProviderRule]]:
    by_keyword: dict[str, list[ProviderRule]] = {}
    for rule in rules_for(modes):
        if rule.check in KEYWORD_CHECKS:
            for keyword in rule.keywords:
                by_keyword.setdefault(keyword, []).append(rule)
    return by_keyword


def _make_refusal(rule: ProviderRule, violation: Violation, modes: tuple[ProviderMode, ...]) -> ProviderRefusal:
    providers = tuple(mode for mode in modes if mode in rule.refused_by)
    return ProviderRefusal(
        rule=rule.id,
        path=violation.path,
        problem=rule.problem.replace("{}", violation.detail),
        fix=rule.fix,
        providers=providers,
        sources=tuple(rule.refused_by[mode] for mode in providers),
    )
