"""Renders templates. Every value is escaped, and its invisible characters are spelled out."""

import re
from contextlib import suppress
from contextvars import ContextVar
from datetime import UTC, datetime, timedelta
from pathlib import Path
from secrets import token_hex
from typing import Any

from jinja2 import Environment, FileSystemBytecodeCache, FileSystemLoader, StrictUndefined
from jinja2.bccache import Bucket
from markupsafe import Markup

from crux_local import paths
from crux_local.advised_commands import CommandCompleter
from crux_local.privacy.escaping import visible
from crux_local.runs.call_values import parsed_if_json
from crux_local.views import run_words, words
from crux_local.views.run_detail import SharedRun
from crux_local.views.run_steps import PHASES
from crux_local.views.side_by_side import side_by_side
from crux_local.web import STATIC, TEMPLATES, filters, links
from crux_local.web.catalog_graph import lay_out_graph
from crux_local.web.json_tree import json_tree

# This is in the address of each static file, so that a browser never keeps the file of an older release.
_STATIC_VERSION = token_hex(4)
# The address of the page's JSON twin. Macros cannot see a page's variables, so they get it from here.
_json_url: ContextVar[str] = ContextVar("json_url")


def render(template: str, context: dict[str, Any], *, json_url: str, commands: CommandCompleter | None) -> str:
    _json_url.set(json_url)
    filters.command_completer.set(commands)
    return _environment.get_template(template).render(context)


def render_standalone(shared: SharedRun) -> str:
    """A run as one HTML file that needs no server."""
    styles = "".join((STATIC / name).read_text("utf-8") for name in ("app.css", "run.css", "catalog.css"))
    context = {"shared": shared, "styles": Markup(styles), "saved_at": datetime.now(UTC)}
    page = render("export.html", context, json_url="/", commands=None)
    # Links into this server would lead nowhere. Outside text cannot match, as its quotes are escaped.
    return re.sub(r' href="/[^"]*"', "", page)


def compile_templates() -> None:
    for name in _environment.list_templates():
        _environment.get_template(name)


class _TemplateCache(FileSystemBytecodeCache):
    """Keeps compiled templates in the user's state folder, since compiling takes longer than the rest of a first page.

    Where that folder cannot be used, templates are compiled at each start.
    """

    def __init__(self) -> None:
        super().__init__(directory="", pattern="%s")

    def get_source_checksum(self, source: str) -> str:
        # Compiled code also depends on the environment and its filters.
        setup = Path(__file__).read_text("utf-8") + Path(filters.__file__).read_text("utf-8")
        return super().get_source_checksum(source + setup)

    def load_bytecode(self, bucket: Bucket) -> None:
        with suppress(OSError, EOFError):
            self._find_folder()
            super().load_bytecode(bucket)

    def dump_bytecode(self, bucket: Bucket) -> None:
        with suppress(OSError):
            self._find_folder()
            super().dump_bytecode(bucket)

    def _find_folder(self) -> None:
        folder = paths.state_folder() / "templates"
        folder.mkdir(exist_ok=True)
        self.directory = str(folder)


def _finalize(value: Any) -> Any:
    """Jinja passes every value through this before it escapes it. `Markup` has been made safe already."""
    if type(value) is str:
        # A page has thousands of values, and this check is much quicker than the search that it saves.
        return value if value.isascii() and value.isprintable() else visible(value)
    return "" if value is None else value


_environment = Environment(
    loader=FileSystemLoader(TEMPLATES),
    autoescape=True,
    undefined=StrictUndefined,
    finalize=_finalize,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
    bytecode_cache=_TemplateCache(),
)
_environment.filters.update(filters.FILTERS)
_environment.globals.update(
    PHASES=PHASES,
    find_client_config=filters.find_client_config,
    from_base64=filters.from_base64,
    is_base64=filters.is_base64,
    json_tree=json_tree,
    json_url=_json_url.get,
    lay_out_graph=lay_out_graph,
    parsed_if_json=parsed_if_json,
    repeat_url=links.repeat_url,
    run_url=links.run_url,
    run_words=run_words,
    server_url=links.server_url,
    side_by_side=side_by_side,
    static_url=lambda name: f"/static/{name}?{_STATIC_VERSION}",
    timedelta=timedelta,
    tool_url=links.tool_url,
    with_query=links.with_query,
    words=words,
)
