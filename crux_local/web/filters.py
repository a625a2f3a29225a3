"""The filters with which templates show text. Those that give HTML escape it, and spell out what is invisible."""

import base64
import json
import re
from collections.abc import Iterable
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

import msgspec
from jinja2 import pass_context
from jinja2.runtime import Context
from markupsafe import Markup, escape

from crux_local.advised_commands import CommandCompleter, shell_quoted
from crux_local.privacy.escaping import INVISIBLE, code_point, reveal_hidden_messages, visible
from crux_local.states import tone_for
from crux_local.units import format_size
from crux_local.views import words

_LONGEST_TEXT = 200_000
# MCP allows 128 characters in a tool's name, and most model providers allow 64.
_LONGEST_TOOL_NAME = 80
# This many words are kept at each end of a long passage that did not change.
_CONTEXT_WORDS = 30
_HIDDEN_MESSAGE = re.compile("⟨hidden: [^⟨⟩]*⟩")

# Macros cannot see a page's variables, so the filters get this from here. An exported page has no completer.
command_completer: ContextVar[CommandCompleter | None] = ContextVar("command_completer", default=None)


def clipped(text: str, most: int = _LONGEST_TEXT) -> str:
    return text if len(text) <= most else text[:most] + "…"


def shortened(name: str, most: int) -> str:
    """A long name loses its middle, since names of one family often differ only at the end. A tooltip has it all."""
    if len(name) <= most:
        return name
    tail = most // 3
    short = f"{name[: most - tail - 1]}…{name[-tail:]}"
    return Markup('<span title="{}">{}</span>').format(visible(clipped(name, 1000)), visible(short))


def tool_name(name: str) -> str:
    return shortened(name, _LONGEST_TOOL_NAME) or "(no name)"


def prose(text: str | None) -> Markup:
    """Text that a model reads, with each invisible character marked and each hidden message spelled out."""
    revealed = clipped(reveal_hidden_messages(text or "")).replace("\r\n", "\n")
    html = _HIDDEN_MESSAGE.sub(r"<mark>\g<0></mark>", str(escape(revealed)))
    return Markup(INVISIBLE.sub(lambda match: f"<mark>⟨{code_point(match[0])}⟩</mark>", html))


def marked_words(word_diff: Iterable[tuple[str, str]]) -> Markup:
    """A changed text, with the words that were deleted and inserted marked."""
    parts = []
    for operation, text in word_diff:
        if operation == "insert":
            parts.append(Markup("<ins>{}</ins>").format(prose(text)))
        elif operation == "delete":
            parts.append(Markup("<del>{}</del>").format(prose(text)))
        else:
            parts.append(_unchanged_words(text))
    return Markup().join(parts)


def _unchanged_words(text: str) -> Markup:
    """Leaves out the middle of a long passage, so that the change beside it stands out. Hidden text always stays."""
    pieces = text.split(" ")
    left_out = len(pieces) - 2 * _CONTEXT_WORDS
    if left_out < _CONTEXT_WORDS or INVISIBLE.search(text) or _HIDDEN_MESSAGE.search(text):
        return prose(text)
    head = prose(" ".join(pieces[:_CONTEXT_WORDS]))
    tail = prose(" ".join(pieces[-_CONTEXT_WORDS:]))
    return Markup('{} <span class="unchanged">{:,} unchanged words</span> {}').format(head, left_out, tail)


# Taking the context keeps Jinja from running these two filters just once, when it compiles a template.
@pass_context
def advice(context: Context, text: str, complete_commands: bool = True) -> Markup:
    """One of our own sentences, in which code stands between backticks."""
    html = Markup()
    for number, part in enumerate(re.split(r"`([^`]+)`", text)):
        is_code = number % 2 == 1
        if is_code:
            code = command(context, part) if complete_commands else part
            html += Markup('<code class="wraps-whole">{}</code>').format(visible(code))
        else:
            html += visible(part)
    return html


@pass_context
def command(_context: Context, text: str) -> str:
    """A `crux` command with the options that make it act on the database and the config of this page."""
    completer = command_completer.get()
    return completer.complete(text) if completer else text


def find_client_config(server: str) -> str | None:
    """For a project without a config: the path of another client's config that has this server."""
    completer = command_completer.get()
    ids_by_config = completer.read_client_configs() if completer else {}
    return next((str(config) for config, ids in ids_by_config.items() if server in ids), None)


def to_json(value: Any, indent: int | None = None) -> str:
    return clipped(json.dumps(msgspec.to_builtins(value), indent=indent, ensure_ascii=False))


def estimate(count: int | None) -> str:
    return f"≈ {count:,}" if count else "–"


def is_base64(text: str) -> bool:
    return len(text) % 4 == 0 and re.fullmatch(r"[A-Za-z0-9+/]*+={0,2}", text) is not None


def from_base64(text: str) -> str:
    return base64.b64decode(text).decode(errors="replace")


FILTERS: dict[str, Any] = {
    "advice": advice,
    "change": words.describe_change,
    "clipped": clipped,
    "clock": words.clock_time,
    "command": command,
    "counted": words.counted,
    "difference": words.describe_difference,
    "duration": words.duration,
    "estimate": estimate,
    "exact": words.exact_time,
    "is_past": lambda moment: moment < datetime.now(UTC),
    "json": to_json,
    "marked_words": marked_words,
    "number": "{:,}".format,
    "prose": prose,
    "relative": words.relative_time,
    "sentence": words.sentence,
    "shell_words": shell_quoted,
    "short_fingerprint": words.short_fingerprint,
    "shortened": shortened,
    "size": format_size,
    "state_word": words.state_word,
    "tone": lambda state: tone_for(state).name,
    "tool_name": tool_name,
}
