"""Printing. Outside text reaches the terminal only through `plain`."""

import json
from typing import Any

import click
import msgspec
from rich.console import Console
from rich.table import Table
from rich.text import Text

from crux_local.privacy.escaping import one_line

out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)

_LOOKS = {
    ("✓", "green"): ("ok", "active", "connected", "compatible", "approved", "answered"),
    ("✕", "red"): ("error", "failed", "invalid", "breaking"),
    ("⊘", "magenta"): ("blocked", "denied"),
    ("!", "yellow"): ("degraded", "stale", "risky", "pending", "suspended", "waiting"),
    ("…", "cyan"): ("running",),
}
_LOOK_OF = {state: look for look, states in _LOOKS.items() for state in states}


def plain(text: object, style: str = "") -> Text:
    return Text(one_line("" if text is None else str(text)), style)


def state(name: str, text: str | None = None) -> Text:
    symbol, colour = _LOOK_OF.get(name, ("–", "dim"))
    return plain(f"{symbol} {text or name.replace('_', ' ')}", colour)


def table(*headings: str) -> Table:
    result = Table(box=None, pad_edge=False, header_style="dim")
    for heading in headings:
        result.add_column(heading, overflow="fold")
    return result


def print_json(value: Any) -> None:
    # ASCII only, so that no control character in a string reaches the terminal.
    click.echo(json.dumps(msgspec.to_builtins(value), indent=2))
