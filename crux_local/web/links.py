"""The addresses of pages. Ids come from outside, so every part is quoted."""

from urllib.parse import quote, urlencode

TOOLS = "/tools/"


def with_query(path: str, /, **query: object) -> str:
    given = {name: value for name, value in query.items() if value}
    return f"{path}?{urlencode(given)}" if given else path


def _part(text: str) -> str:
    return quote(text, safe=":", errors="replace")


def run_url(id: str, **query: object) -> str:
    return with_query(f"/runs/{_part(id)}", **query)


def server_url(id: str, **query: object) -> str:
    return with_query(f"/catalog/{_part(id)}", **query)


def tool_url(server: str, name: str, **query: object) -> str:
    return with_query(f"/catalog/{_part(server)}{TOOLS}{_part(name)}", **query)
