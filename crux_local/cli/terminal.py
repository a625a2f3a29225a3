"""Printing. Outside text reaches the terminal only through `plain`."""

import json
from typing import Any

import click
import msgspec
from rich.console import Console
from rich.table import Table
from rich.text import Text

from crux_local.privacy.escaping import one_line
from crux_local.states import tone_for

out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)


def plain(text: object, style: str = "") -> Text:
    return Text(one_line("" if text is None else str(text)), style)


def state(name: str, text: str | None = None) -> Text:
    tone = tone_for(name)
    return plain(f"{tone.mark} {text or name.replace('_', ' ')}", tone.colour)


def table(*headings: str) -> Table:
    result = Table(box=None, pad_edge=False, header_style="dim")
    for heading in headings:
        result.add_column(heading, overflow="fold")
    return result


def print_json(value: Any) -> None:
    # ASCII only, so that no control character in a string reaches the terminal.
    click.echo(json.dumps(msgspec.to_builtins(value), indent=2))
