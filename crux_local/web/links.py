"""The addresses of pages. Ids come from outside, so every part of an address is quoted."""

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from urllib.parse import quote, urlencode

import msgspec

# In the path of a tool's page, this stands between the server and the tool.
TOOL_SEPARATOR = "/tools/"


def run_url(id: str, **query: object) -> str:
    return with_query(f"/runs/{_quote_name(id)}", query)


def server_url(id: str, **query: object) -> str:
    return with_query(f"/catalog/{_quote_name(id)}", query)


def tool_url(server: str, name: str, **query: object) -> str:
    return with_query(f"/catalog/{_quote_name(server)}{TOOL_SEPARATOR}{_quote_name(name)}", query)


def repeat_url(run_id: str, span_id: str) -> str:
    """The address of the form that runs a recorded call again."""
    return with_query("/call", run=run_id, span=span_id)


def with_query(path: str, query: Mapping[str, object] = {}, /, **changes: object) -> str:
    """Adds the query to the path, with the changes made to it. A parameter that is empty is left out."""
    parameters = {name: value for name, value in {**query, **changes}.items() if value}
    return f"{path}?{urlencode(parameters)}" if parameters else path


@lru_cache(maxsize=4096)
def _quote_name(name: str) -> str:
    # A browser resolves dots, and routing stops at a newline, so such a name goes as a JSON string.
    needs_json = name in ("", ".", "..") or "\n" in name or name.startswith('"')
    return quote(json.dumps(name) if needs_json else name, safe=":", errors="replace")


def parse_name(segment: str) -> str:
    """Gives back the name in a part of a path that routing has already unquoted."""
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(segment, type=str)
    return segment
