"""The addresses of pages. Ids come from outside, so every part is quoted."""

import json
from contextlib import suppress
from urllib.parse import quote, urlencode

import msgspec

TOOLS = "/tools/"


def with_query(path: str, /, **query: object) -> str:
    given = {name: value for name, value in query.items() if value}
    return f"{path}?{urlencode(given)}" if given else path


def _part(text: str) -> str:
    # A browser resolves dots and routing stops at a newline, so such a name goes as a JSON string.
    is_awkward = text in ("", ".", "..") or "\n" in text or text.startswith('"')
    return quote(json.dumps(text) if is_awkward else text, safe=":", errors="replace")


def name_in(part: str) -> str:
    """Takes a part of a path that routing has unquoted."""
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(part, type=str)
    return part


def run_url(id: str, **query: object) -> str:
    return with_query(f"/runs/{_part(id)}", **query)


def server_url(id: str, **query: object) -> str:
    return with_query(f"/catalog/{_part(id)}", **query)


def tool_url(server: str, name: str, **query: object) -> str:
    return with_query(f"/catalog/{_part(server)}{TOOLS}{_part(name)}", **query)


def repeat_url(run_id: str, span_id: str) -> str:
    """The form that runs a recorded call again."""
    return with_query("/call", run=run_id, span=span_id)
