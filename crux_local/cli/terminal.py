"""Prints to the terminal. Outside text must pass through `plain`, which makes control characters visible.

A `str` that is given to the functions here passes through it. A `Text` is taken to be made of safe parts already.
"""

import json
from collections.abc import Iterable
from typing import Any

import click
import msgspec
from rich.console import Console
from rich.table import Table
from rich.text import Text

from crux_local.privacy.escaping import one_line
from crux_local.states import Tone, tone_for

# Long lines are left for the terminal to wrap, so that a path or a command in them can be copied whole.
out = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
err = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)


def plain(text: object, style: str = "") -> Text:
    return Text(one_line("" if text is None else str(text)), style)


def say(line: str | Text = "", style: str = "") -> None:
    out.print(line if isinstance(line, Text) else plain(line, style))


def say_on_stderr(line: str | Text = "", style: str = "") -> None:
    err.print(line if isinstance(line, Text) else plain(line, style))


def print_error(message: str) -> None:
    say_on_stderr(f"crux: {message}")


def print_json(value: Any) -> None:
    # The JSON is ASCII, so that no control character in a string reaches the terminal.
    click.echo(json.dumps(msgspec.to_builtins(value), indent=2))


def joined(separator: str, parts: Iterable[str | Text]) -> Text:
    return Text(separator).join(part if isinstance(part, Text) else plain(part) for part in parts)


def state(name: str, text: str | None = None) -> Text:
    """The state's name, or the text in its place, with the mark and the colour of that state."""
    return marked(tone_for(name), text or name.replace("_", " "))


def marked(tone: Tone, text: str) -> Text:
    return plain(f"{tone.mark} {text}", tone.colour)


def table(*headings: str) -> Table:
    result = Table(box=None, pad_edge=False, header_style="dim")
    for heading in headings:
        result.add_column(heading, overflow="fold")
    return result
