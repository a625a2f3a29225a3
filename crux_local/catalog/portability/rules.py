"""The table of what model providers refuse, as it is read from `rules.toml`."""

from functools import cache
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

Mode = Literal["openai", "anthropic", "google", "openai_strict", "anthropic_strict", "google_openapi"]

DEFAULT_MODES: tuple[Mode, ...] = ("openai", "anthropic", "google")
OPTIONAL_MODES: tuple[Mode, ...] = ("openai_strict", "anthropic_strict", "google_openapi")
MODE_NAMES: dict[Mode, str] = {
    "openai": "OpenAI",
    "anthropic": "Anthropic",
    "google": "Google",
    "openai_strict": "OpenAI (strict)",
    "anthropic_strict": "Anthropic (strict)",
    "google_openapi": "Google (parameters field)",
}


class Rule(Struct, frozen=True, forbid_unknown_fields=True):
    id: str
    check: str
    problem: str
    fix: str
    # The address of a source, for each mode that refuses it.
    refused_by: dict[Mode, str]
    # The remaining fields are settings for the check.
    keywords: tuple[str, ...] = ()
    # A regular expression that the whole of a name or a text must match.
    allowed: str = ""
    values: tuple[str | int, ...] = ()
    features: tuple[str, ...] = ()
    most: int = 0


@cache
def rules_for(modes: tuple[Mode, ...]) -> list[Rule]:
    """The rules that any of the modes applies, in the order of the table."""
    table = msgspec.toml.decode(Path(__file__).with_name("rules.toml").read_bytes(), type=dict[str, list[Rule]])
    return [rule for rule in table["rules"] if not rule.refused_by.keys().isdisjoint(modes)]
