"""Reads the servers of `crux.toml`, with the files that it includes. It also takes Crucible's entries unchanged."""

import re
from collections import Counter
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct, structs

from crux_local import limits
from crux_local.errors import CruxError
from crux_local.privacy.settings import parse_capture
from crux_local.project.config.references import ReferenceExpander, ReferenceSyntax, crux_syntax, resolve_path
from crux_local.project.config.server import Scalar, Server, TransportTemplate, scalar_to_text
from crux_local.project.config_file import ConfigFile, ConfigLocation
from crux_local.project.settings import GatewaySettings, NonEmptyText
from crux_local.runtime.failure import Failure
from crux_local.runtime.patterns import glob
from crux_local.runtime.selection import Selection
from crux_local.runtime.sources import DEFAULT_TIMEOUT_SECS
from crux_local.runtime.transports import Grant, Http, OAuth, Redirect, Stdio


class _ServerEntry(Struct):
    name: NonEmptyText
    transport: dict[str, Any]
    prefix: str = ""
    allowed_tools: tuple[str, ...] | None = None
    blocked_tools: tuple[str, ...] = ()
    require_approval: tuple[str, ...] = ()
    timeout_secs: Annotated[float, Meta(ge=0, le=1e9)] = DEFAULT_TIMEOUT_SECS
    auto_reconnect: bool = True
    capture: tuple[str, ...] = ()


class _StdioEntry(Struct):
    command: NonEmptyText
    type: str = "stdio"
    args: tuple[Scalar, ...] = ()
    env: dict[str, Scalar] = {}
    cwd: str | None = None


class _HttpEntry(Struct):
    url: NonEmptyText
    type: str = "http"
    headers: dict[str, Scalar] = {}
    auth_header: str | None = None
    redirect: Redirect = "error"
    oauth: dict[str, Any] = {}


class _OAuthEntry(Struct):
    client_id: NonEmptyText | None = None
    client_secret: NonEmptyText | None = None
    client_metadata_url: NonEmptyText | None = None
    redirect_uri: NonEmptyText | None = None
    scopes: tuple[Annotated[str, Meta(pattern=r"^[!#-\[\]-~]+$")], ...] | None = None
    issuer: NonEmptyText | None = None
    resource: NonEmptyText | None = None
    grant: Grant = "authorization_code"
    assume_pkce: bool = False


class _TableInFile(dict[str, Any]):
    """A table that knows which file it is written in, which may be one that `crux.toml` includes."""

    file: ConfigFile


_TRANSPORT_KEYS = (*_StdioEntry.__struct_fields__, *_HttpEntry.__struct_fields__)
_RULE_KEYS = ("allowed_tools", "blocked_tools", "require_approval")
# Any other table may be Crucible's, with keys of the same names as ours.
_SETTINGS_TABLES = ("gateway", "privacy", "retention")

# The advice for a key that is written in the wrong table.
_MISPLACED_IN_TRANSPORT = {
    **dict.fromkeys(_OAuthEntry.__struct_fields__, "It belongs under [mcp.servers.transport.oauth]."),
    **dict.fromkeys(_ServerEntry.__struct_fields__, "It belongs to the server: move it above the transport's heading."),
    **dict.fromkeys(GatewaySettings.__struct_fields__, "It belongs under [gateway]."),
}
_MISPLACED_IN_SERVER = {
    **_MISPLACED_IN_TRANSPORT,
    **dict.fromkeys(_TRANSPORT_KEYS, "It belongs under [mcp.servers.transport]."),
}

_SERVER_HEADING = re.compile(r"(?m)^[ \t]*\[\[[ \t]*(?:mcp[ \t]*\.[ \t]*)?servers[ \t]*\]\]")
# `{file:x.toml}` and `{dir:path}` stand for a whole table.
_INCLUDE = re.compile(r"\{(?:file:(?P<file>[^{}]+\.toml)|dir:(?P<folder>[^{}]+))\}")


def read_servers(file: ConfigFile) -> tuple[Server, ...]:
    servers: dict[str, Server] = {}
    entries_by_file: Counter[Path] = Counter()
    for entry in _find_entries(file):
        location = _locate_entry(entry, index=entries_by_file[entry.file.path])
        entries_by_file[entry.file.path] += 1
        server = _read_server(entry, location, file.path.parent)
        if server.id in servers:
            first = servers[server.id]
            raise location.error(f"this name is already used at {first.file}:{first.line}")
        servers[server.id] = server
    return tuple(servers.values())


def _find_entries(file: ConfigFile) -> list[_TableInFile]:
    # A file that `mcp = "{file:...}"` points to has `[[servers]]` at its top, and can be named directly.
    top_level = {"servers": file.data["servers"]} if isinstance(file.data.get("servers"), list) else {}
    mcp = _expand_includes(file.data.get("mcp", top_level), file, folder=file.path.parent)
    written_in = mcp.file if isinstance(mcp, _TableInFile) else file
    location = ConfigLocation(written_in, written_in.find_line(r"\bmcp\b"), "mcp")
    if not isinstance(mcp, _TableInFile):
        raise location.error("expected a table, or a {file:...toml} or {dir:...} reference to one")
    for key in mcp.keys() - {"servers"}:
        if key in (*_ServerEntry.__struct_fields__, *_TRANSPORT_KEYS) or get_close_matches(key, ["servers"]):
            raise location.error(f"unknown key {key!r}. Each server goes under its own [[mcp.servers]].", key)
    _refuse_stray_rules(file, mcp)
    entries = mcp.get("servers", [])
    if not isinstance(entries, list) or not all(isinstance(entry, _TableInFile) for entry in entries):
        raise location.error("write each server under [[mcp.servers]], with two pairs of brackets")
    return entries


def _refuse_stray_rules(file: ConfigFile, mcp: _TableInFile) -> None:
    """A rule that is added at the top or the end of the file lands outside its server, where it would do nothing."""
    tables = [file.data, mcp, *(file.data.get(name) for name in _SETTINGS_TABLES)]
    keys = [key for table in tables if isinstance(table, dict) for key in table]
    for key in keys:
        if get_close_matches(key.casefold(), _RULE_KEYS, cutoff=0.85):
            problem = f"{key} applies to no server here. Put it under [[mcp.servers]]."
            raise ConfigLocation(file, 1, "mcp").error(problem, key)


def _locate_entry(entry: _TableInFile, index: int) -> ConfigLocation:
    """`index` counts the entries before this one in the same file."""
    file = entry.file
    name = entry.get("name")
    headings = list(_SERVER_HEADING.finditer(file.text))
    if index < len(headings):
        line = file.text.count("\n", 0, headings[index].start()) + 1
    else:
        line = file.find_line(rf"""\bname\s*=\s*["']{re.escape(str(name))}["']""")
    return ConfigLocation(file, line, f"server {name!r}" if isinstance(name, str) else f"server {index + 1}")


def _read_server(table: _TableInFile, location: ConfigLocation, folder: Path) -> Server:
    entry = location.convert_strictly(table, _ServerEntry, misplaced=_MISPLACED_IN_SERVER)
    syntax = crux_syntax(folder)
    selection = _read_selection(entry, syntax, location)
    try:
        capture = parse_capture(entry.capture)
    except CruxError as error:
        raise location.error(str(error), "capture") from None
    timeout = entry.timeout_secs or None
    template = TransportTemplate(_read_transport(entry.transport, location), syntax, folder)
    id = _expand_now(entry.name, "name", syntax, location)
    source = template.source(id, selection=selection, timeout_secs=timeout, call_timeout_secs=timeout, capture=capture)
    return Server(source, file=location.file.path, line=location.line, auto_reconnect=entry.auto_reconnect)


def _read_selection(entry: _ServerEntry, syntax: ReferenceSyntax, location: ConfigLocation) -> Selection:
    def read_globs(rules: tuple[str, ...], key: str) -> tuple[str, ...]:
        patterns = tuple(_expand_now(rule, key, syntax, location) for rule in rules)
        for pattern in patterns:
            try:
                glob(pattern)
            except CruxError as error:
                raise location.error(f"{key}: {error}", key) from None
        return patterns

    prefix = _expand_now(entry.prefix, "prefix", syntax, location)
    if not re.fullmatch(r"([A-Za-z_][A-Za-z0-9_-]*)?", prefix):
        raise location.error("prefix must start with a letter or _, and hold only letters, digits, _ and -", "prefix")
    return Selection(
        prefix=prefix,
        allow=None if entry.allowed_tools is None else read_globs(entry.allowed_tools, "allowed_tools"),
        deny=read_globs(entry.blocked_tools, "blocked_tools"),
        require_approval=read_globs(entry.require_approval, "require_approval"),
        globs=True,
    )


def _expand_now(text: str, key: str, syntax: ReferenceSyntax, location: ConfigLocation) -> str:
    """Names and rules are needed before any connection, so their references cannot wait for one."""
    try:
        return ReferenceExpander(syntax).expand(text, key)
    except Failure as failure:
        raise location.error(failure.summary, key) from None


def _read_transport(table: dict[str, Any], location: ConfigLocation) -> Stdio | Http:
    kind = table.get("type", "http" if "url" in table else "stdio")
    if kind == "stdio":
        entry = location.convert_strictly(table, _StdioEntry, "transport.", misplaced=_MISPLACED_IN_TRANSPORT)
        env = {name: scalar_to_text(value) for name, value in entry.env.items()}
        return Stdio(entry.command, tuple(map(scalar_to_text, entry.args)), env, entry.cwd)
    if kind not in ("http", "streamable-http", "sse"):
        raise location.error('transport.type must be "stdio", "http" or "sse"', "type")
    return _read_http(table, location)


def _read_http(table: dict[str, Any], location: ConfigLocation) -> Http:
    entry = location.convert_strictly(table, _HttpEntry, "transport.", misplaced=_MISPLACED_IN_TRANSPORT)
    headers = {name: scalar_to_text(value) for name, value in entry.headers.items()}
    if entry.auth_header is not None:
        if "authorization" in map(str.lower, headers):
            raise location.error("give auth_header or an Authorization header, not both", "auth_header")
        headers["Authorization"] = entry.auth_header
    for key, text in [("url", entry.url), *headers.items()]:
        # This is how other clients write a reference, and it means nothing here.
        placeholder = re.search(r"\$\{(\w+)(?::-[^{}]*)?\}", text)
        if placeholder:
            raise location.error(f"{key} would be sent with a placeholder in it. Write {{env:{placeholder[1]}}}.", key)
    keys = location.convert_strictly(entry.oauth, _OAuthEntry, "transport.oauth.", misplaced=_MISPLACED_IN_TRANSPORT)
    try:
        oauth = OAuth(**structs.asdict(keys))
    except CruxError as error:
        raise location.error(f"transport.oauth: {error}", "oauth") from None
    return Http("sse" if entry.type == "sse" else "streamable-http", entry.url, headers, entry.redirect, oauth=oauth)


def _expand_includes(value: Any, file: ConfigFile, *, folder: Path, including: tuple[Path, ...] = ()) -> Any:
    """The value with every include in it replaced, and every table made a `_TableInFile`.

    Relative paths start from `folder`. `including` has the files whose includes led to this one.
    """
    if isinstance(value, list):
        return [_expand_includes(item, file, folder=folder, including=including) for item in value]
    if isinstance(value, dict):
        table = _TableInFile()
        table.file = file
        for key, item in value.items():
            table[key] = _expand_includes(item, file, folder=folder, including=including)
        return table
    include = _INCLUDE.fullmatch(value) if isinstance(value, str) else None
    if include is None:
        return value

    place = f"{file.path}:{file.find_line(re.escape(value))}"
    merged = _expand_includes({}, file, folder=folder)
    for path in _find_included_files(include, folder, place):
        if path.resolve() in including or len(including) > limits.NESTING:
            raise CruxError(f"{place}: {path} includes itself")
        included = ConfigFile.read(path)
        content = _expand_includes(included.data, included, folder=folder, including=(*including, path.resolve()))
        merged = _merge(merged, content)
    return merged


def _find_included_files(include: re.Match[str], folder: Path, place: str) -> list[Path]:
    if include["file"]:
        path = resolve_path(folder, include["file"].strip())
        if not path.is_file():
            raise CruxError(f"{place}: the file {path} does not exist")
        return [path]
    path = resolve_path(folder, include["folder"].strip())
    if not path.is_dir():
        raise CruxError(f"{place}: the folder {path} does not exist")
    return sorted(path.glob("[!.]*.toml"))


def _merge(earlier: Any, later: Any) -> Any:
    """Tables are merged into the later one, arrays are joined, and any other later value wins."""
    if isinstance(earlier, list) and isinstance(later, list):
        return earlier + later
    if isinstance(earlier, dict) and isinstance(later, dict):
        for key, value in earlier.items():
            later[key] = _merge(value, later[key]) if key in later else value
    return later
