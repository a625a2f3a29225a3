"""Turns views into HTML. Every value is escaped, and its invisible characters are spelled out."""

import base64
import json
import re
from contextlib import suppress
from contextvars import ContextVar
from datetime import UTC, datetime, timedelta
from pathlib import Path
from secrets import token_hex
from typing import Any

import msgspec
from jinja2 import Environment, FileSystemBytecodeCache, FileSystemLoader, StrictUndefined, pass_context
from jinja2.bccache import Bucket
from jinja2.runtime import Context
from markupsafe import Markup, escape

from crux_local import paths
from crux_local.advised_commands import CommandCompleter, shell_quoted
from crux_local.privacy.escaping import INVISIBLE, code_point, reveal_hidden_messages, visible
from crux_local.runs.call_values import parsed_if_json
from crux_local.units import format_size
from crux_local.views import call_words, words
from crux_local.views.run_detail import SharedRun
from crux_local.views.run_steps import PHASES
from crux_local.views.side_by_side import side_by_side
from crux_local.web import catalog_graph, links
from crux_local.web.assets import STATIC, TEMPLATES
from crux_local.web.json_tree import json_tree

# Keeps compiled templates between starts, since compiling them takes longer than the rest of a first page.


class CompiledTemplates(FileSystemBytecodeCache):
    """They are kept in the user's state folder. Where that cannot be used, they are compiled at each start."""

    def __init__(self, settings: Path) -> None:
        """`settings` is the file that sets up the environment, on which the compiled code also depends."""
        super().__init__(directory="", pattern="%s")
        self._settings = settings

    def get_source_checksum(self, source: str) -> str:
        return super().get_source_checksum(source + self._settings.read_text("utf-8"))

    def _find_folder(self) -> None:
        folder = paths.state_folder() / "templates"
        folder.mkdir(exist_ok=True)
        self.directory = str(folder)

    def load_bytecode(self, bucket: Bucket) -> None:
        with suppress(OSError, EOFError):
            self._find_folder()
            super().load_bytecode(bucket)

    def dump_bytecode(self, bucket: Bucket) -> None:
        with suppress(OSError):
            self._find_folder()
            super().dump_bytecode(bucket)


_LONGEST_TEXT = 200_000
_TONES = {
    "good": ("ok", "active", "connected", "compatible", "approved", "answered"),
    "bad": ("error", "failed", "invalid", "breaking"),
    "stopped": ("blocked", "denied"),
    "wary": ("degraded", "stale", "risky"),
    "waiting": ("pending", "suspended", "waiting"),
    "busy": ("running",),
    "gone": ("removed",),
}
_TONE_OF = {state: tone for tone, states in _TONES.items() for state in states}
# Macros do not see a page's variables, so the filters get these from here. An exported page has none.
_commands: ContextVar[CommandCompleter | None] = ContextVar("commands", default=None)


def _finalize(value: Any) -> Any:
    return visible(value) if type(value) is str else "" if value is None else value


def _clipped(text: str, most: int = _LONGEST_TEXT) -> str:
    return text if len(text) <= most else text[:most] + "…"


def _prose(text: str | None) -> Markup:
    """Text that a model reads, with each invisible character marked and each hidden message spelled out."""
    escaped = str(escape(_clipped(reveal_hidden_messages(text or "")).replace("\r\n", "\n")))
    escaped = re.sub("⟨hidden: [^⟨⟩]*⟩", r"<mark>\g<0></mark>", escaped)
    return Markup(INVISIBLE.sub(lambda match: f"<mark>⟨{code_point(match[0])}⟩</mark>", escaped))


# Taking the context keeps Jinja from working these two out once, when it compiles a template.
@pass_context
def _advice(context: Context, text: str) -> Markup:
    """Our own sentences, which put commands between backticks."""
    html = Markup()
    for number, part in enumerate(re.split(r"`([^`]+)`", text)):
        is_code = number % 2 == 1
        if is_code:
            html += Markup('<code class="whole">{}</code>').format(visible(_command(context, part)))
        else:
            html += visible(part)
    return html


@pass_context
def _command(_context: Context, text: str) -> str:
    """A `crux` command that acts on the database and the config of this page."""
    commands = _commands.get()
    return commands.complete(text) if commands else text


def _json(value: Any, indent: int | None = None) -> str:
    return _clipped(json.dumps(msgspec.to_builtins(value), indent=indent, ensure_ascii=False))


def _is_base64(text: str) -> bool:
    return len(text) % 4 == 0 and re.fullmatch(r"[A-Za-z0-9+/]*+={0,2}", text) is not None


def _from_base64(text: str) -> str:
    return base64.b64decode(text).decode(errors="replace")


_environment = Environment(
    loader=FileSystemLoader(TEMPLATES), autoescape=True, undefined=StrictUndefined, finalize=_finalize,
    trim_blocks=True, lstrip_blocks=True, auto_reload=False, bytecode_cache=CompiledTemplates(Path(__file__)),
)  # fmt: skip
_environment.filters.update(
    advice=_advice, change=words.change, clipped=_clipped, command=_command, shell_words=shell_quoted,
    counted=words.counted, difference=words.difference,
    duration=words.duration, is_past=lambda moment: moment < datetime.now(UTC),
    exact=words.exact, json=_json, number="{:,}".format, prose=_prose, relative=words.relative, sentence=words.sentence,
    short_fingerprint=words.short_fingerprint, size=format_size, state_word=words.state_word,
    tone=lambda state: _TONE_OF.get(state, "quiet"),
)  # fmt: skip
_environment.globals.update(
    # In the address of each static file, so that a browser never keeps an older release's.
    LAUNCH=token_hex(4),
    NOTHING_CHANGED=words.NOTHING_CHANGED, PHASES=PHASES,
    catalog_graph=catalog_graph.catalog_graph, phase_outcome=words.phase_outcome, run_url=links.run_url,
    server_url=links.server_url, side_by_side=side_by_side,
    step_outcome=words.step_outcome, timedelta=timedelta, tool_url=links.tool_url, with_query=links.with_query,
    words=words,
)  # fmt: skip
_environment.globals.update(
    call_words=call_words,
    from_base64=_from_base64,
    is_base64=_is_base64,
    json_tree=json_tree,
    parsed_if_json=parsed_if_json,
    repeat_url=links.repeat_url,
)


def render(template: str, commands: CommandCompleter | None = None, **context: Any) -> str:
    _commands.set(commands)
    return _environment.get_template(template).render(context)


def compile_templates() -> None:
    for name in _environment.list_templates():
        _environment.get_template(name)


def render_standalone(shared: SharedRun) -> str:
    styles = Markup("".join((STATIC / name).read_text("utf-8") for name in ("app.css", "call.css")))
    page = render("export.html", shared=shared, styles=styles, saved_at=datetime.now(UTC))
    # Links into this server would lead nowhere. Outside text cannot match, as its quotes are escaped.
    return re.sub(r' href="/[^"]*"', "", page)
