"""`crux.toml`, whose `[[mcp.servers]]` also takes Crucible's entries unchanged."""

import re
from collections import Counter
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, TypeVar

from msgspec import Meta, Struct, structs

from crux_local import limits
from crux_local.errors import CruxError
from crux_local.privacy.settings import parse_capture
from crux_local.project.config.references import ReferenceExpander, crux_syntax, path_from
from crux_local.project.config.server import Scalar, Server, TransportTemplate, as_text
from crux_local.project.config_file import ConfigFile, ConfigLocation
from crux_local.project.settings import GatewaySettings, Text
from crux_local.runtime.failure import Failure
from crux_local.runtime.patterns import glob
from crux_local.runtime.selection import Selection
from crux_local.runtime.sources import DEFAULT_TIMEOUT_SECS
from crux_local.runtime.transports import Grant, Http, OAuth, Redirect, Stdio

# `{file:x.toml}` and `{dir:path}`, which stand for a whole table.

_INCLUDE = re.compile(r"\{(?:file:([^{}]+\.toml)|dir:([^{}]+))\}")


class _TableInFile(dict[str, Any]):
    """A table that knows which file it is written in."""

    document: ConfigFile


def included(value: Any, document: ConfigFile, folder: Path, chain: tuple[Path, ...] = ()) -> Any:
    """The value with every include in it replaced. Relative paths start from `folder`."""
    if isinstance(value, list):
        return [included(each, document, folder, chain) for each in value]
    if isinstance(value, dict):
        table = _TableInFile({key: included(each, document, folder, chain) for key, each in value.items()})
        table.document = document
        return table
    if not isinstance(value, str) or not (match := _INCLUDE.fullmatch(value)):
        return value
    place = f"{document.path}:{document.line_of(re.escape(value))}"
    target = path_from(folder, (match[1] or match[2]).strip())
    if not (target.is_file() if match[1] else target.is_dir()):
        raise CruxError(f"{place}: the {'file' if match[1] else 'folder'} {target} does not exist")
    merged = included({}, document, folder)
    for path in [target] if match[1] else sorted(target.glob("[!.]*.toml")):
        if path.resolve() in chain or len(chain) > limits.NESTING:
            raise CruxError(f"{place}: {path} includes itself")
        part = ConfigFile.read(path)
        merged = _merge(merged, included(part.data, part, folder, (*chain, path.resolve())))
    return merged


def _merge(earlier: Any, later: Any) -> Any:
    if isinstance(earlier, dict) and isinstance(later, dict):
        for key, value in earlier.items():
            later[key] = _merge(value, later[key]) if key in later else value
    return earlier + later if isinstance(earlier, list) and isinstance(later, list) else later


class _ServerEntry(Struct):
    name: Text
    transport: dict[str, Any]
    prefix: str = ""
    allowed_tools: tuple[str, ...] | None = None
    blocked_tools: tuple[str, ...] = ()
    require_approval: tuple[str, ...] = ()
    timeout_secs: Annotated[float, Meta(ge=0, le=1e9)] = DEFAULT_TIMEOUT_SECS
    auto_reconnect: bool = True
    capture: tuple[str, ...] = ()


class _StdioEntry(Struct):
    command: Text
    type: str = "stdio"
    args: tuple[Scalar, ...] = ()
    env: dict[str, Scalar] = {}
    cwd: str | None = None


class _HttpEntry(Struct):
    url: Text
    type: str = "http"
    headers: dict[str, Scalar] = {}
    auth_header: str | None = None
    redirect: Redirect = "error"
    oauth: dict[str, Any] = {}


class _OAuthEntry(Struct):
    client_id: Text | None = None
    client_secret: Text | None = None
    client_metadata_url: Text | None = None
    redirect_uri: Text | None = None
    scopes: tuple[Annotated[str, Meta(pattern=r"^[!#-\[\]-~]+$")], ...] | None = None
    issuer: Text | None = None
    resource: Text | None = None
    grant: Grant = "authorization_code"
    assume_pkce: bool = False


S = TypeVar("S", bound=Struct)
_TRANSPORT_KEYS = {*_StdioEntry.__struct_fields__, *_HttpEntry.__struct_fields__}
_RULE_KEYS = ("allowed_tools", "blocked_tools", "require_approval")
# Any other table may be Crucible's, with keys of the same names.
_OWN_TABLES = ("gateway", "privacy", "retention")


def read_servers(document: ConfigFile) -> tuple[Server, ...]:
    folder = document.path.parent
    # A file that `mcp = "{file:...}"` points to has `[[servers]]` at its top, and can be named directly.
    top = {"servers": document.data["servers"]} if isinstance(document.data.get("servers"), list) else {}
    section = included(document.data.get("mcp", top), document, folder)
    written_in = section.document if isinstance(section, _TableInFile) else document
    place = ConfigLocation(written_in, written_in.line_of(r"\bmcp\b"), "mcp")
    if not isinstance(section, _TableInFile):
        raise place.error("expected a table, or a {file:...toml} or {dir:...} reference to one")
    for key in section.keys() - {"servers"}:
        if key in (*_ServerEntry.__struct_fields__, *_TRANSPORT_KEYS) or get_close_matches(key, ["servers"]):
            raise place.error(f"unknown key {key!r}. Each server goes under its own [[mcp.servers]].", key)
    _refuse_stray_rules(document, section)
    entries = section.get("servers", [])
    if not isinstance(entries, list) or not all(isinstance(entry, _TableInFile) for entry in entries):
        raise place.error("write each server under [[mcp.servers]], with two pairs of brackets")

    servers: dict[str, Server] = {}
    seen: Counter[Path] = Counter()
    for entry in entries:
        place = _place_of(entry, seen[entry.document.path])
        seen[entry.document.path] += 1
        server = _server(entry, place, folder)
        if first := servers.get(server.id):
            raise place.error(f"this name is already used at {first.file}:{first.line}")
        servers[server.id] = server
    return tuple(servers.values())


def _refuse_stray_rules(document: ConfigFile, section: _TableInFile) -> None:
    """A rule that is added at the top or the end of the file lands outside its server, where it would do nothing."""
    tables = [document.data, section, *(document.data.get(name) for name in _OWN_TABLES)]
    for key in [key for table in tables if isinstance(table, dict) for key in table]:
        if get_close_matches(key.casefold(), _RULE_KEYS, cutoff=0.85):
            problem = f"{key} applies to no server here. Put it under [[mcp.servers]]."
            raise ConfigLocation(document, 1, "mcp").error(problem, key)


def read_gateway(document: ConfigFile) -> GatewaySettings:
    """Hooks in a misspelt or misplaced table would guard nothing, so that is an error."""
    place = ConfigLocation(document, document.line_of(r"^\W*gateway\b"), "gateway")
    section = document.data.get("mcp")
    for key in (*document.data.keys() - {"gateway"}, *(section if isinstance(section, dict) else ())):
        if key in GatewaySettings.__struct_fields__ or get_close_matches(key.casefold(), ["gateway"], cutoff=0.8):
            advice = "The gateway's settings go under [gateway]."
            raise ConfigLocation(document, 1, "gateway").error(f"unknown key {key!r}. {advice}", key)
    if not isinstance(table := document.data.get("gateway", {}), dict):
        raise place.error("expected a table: write [gateway], with one pair of brackets")
    return _strictly(table, GatewaySettings, place)


def _place_of(entry: _TableInFile, index: int) -> ConfigLocation:
    document, name = entry.document, entry.get("name")
    headers = list(re.finditer(r"(?m)^[ \t]*\[\[[ \t]*(?:mcp[ \t]*\.[ \t]*)?servers[ \t]*\]\]", document.text))
    if index < len(headers):
        line = document.text.count("\n", 0, headers[index].start()) + 1
    else:
        line = document.line_of(rf"""\bname\s*=\s*["']{re.escape(str(name))}["']""")
    return ConfigLocation(document, line, f"server {name!r}" if isinstance(name, str) else f"server {index + 1}")


def _strictly(table: dict[str, Any], kind: type[S], place: ConfigLocation, within: str = "") -> S:
    """An unknown key is an error, since a misspelt `blocked_tools` would block nothing."""
    known = kind.__struct_fields__
    for key in table:
        if key in known:
            continue
        if kind is not GatewaySettings and key in GatewaySettings.__struct_fields__:
            advice = "It belongs under [gateway]."
        elif within and key in _ServerEntry.__struct_fields__:
            advice = "It belongs to the server: move it above the transport's heading."
        elif kind is _ServerEntry and key in _TRANSPORT_KEYS:
            advice = "It belongs under [mcp.servers.transport]."
        elif kind is not _OAuthEntry and key in _OAuthEntry.__struct_fields__:
            advice = "It belongs under [mcp.servers.transport.oauth]."
        elif close := get_close_matches(key, known, 1):
            advice = f"Did you mean {close[0]!r}?"
        else:
            advice = f"The keys are {', '.join(known)}."
        raise place.error(f"unknown key {within + key!r}. {advice}", key)
    return place.convert(table, kind, within)


def _server(table: _TableInFile, place: ConfigLocation, folder: Path) -> Server:
    entry = _strictly(table, _ServerEntry, place)
    syntax = crux_syntax(folder)

    def now(text: str, field: str) -> str:
        """Names and rules are needed before any connection, so their references cannot wait for one."""
        try:
            return ReferenceExpander(syntax)(text, field)
        except Failure as failure:
            raise place.error(failure.summary, field) from None

    def globs(rules: tuple[str, ...], field: str) -> tuple[str, ...]:
        patterns = tuple(now(rule, field) for rule in rules)
        for pattern in patterns:
            try:
                glob(pattern)
            except CruxError as error:
                raise place.error(f"{field}: {error}", field) from None
        return patterns

    selection = Selection(
        prefix=now(entry.prefix, "prefix"),
        allow=None if entry.allowed_tools is None else globs(entry.allowed_tools, "allowed_tools"),
        deny=globs(entry.blocked_tools, "blocked_tools"),
        require_approval=globs(entry.require_approval, "require_approval"),
        globs=True,
    )
    if not re.fullmatch(r"([A-Za-z_][A-Za-z0-9_-]*)?", selection.prefix):
        raise place.error("prefix must start with a letter or _, and hold only letters, digits, _ and -", "prefix")
    try:
        capture = parse_capture(entry.capture)
    except CruxError as error:
        raise place.error(str(error), "capture") from None
    timeout = entry.timeout_secs or None
    source = TransportTemplate(_transport(entry.transport, place), syntax, folder).source(
        now(entry.name, "name"), selection=selection, timeout_secs=timeout, call_timeout_secs=timeout, capture=capture
    )
    return Server(source, place.document.path, place.line, entry.auto_reconnect)


def _transport(table: dict[str, Any], place: ConfigLocation) -> Stdio | Http:
    kind = table.get("type", "http" if "url" in table else "stdio")
    if kind == "stdio":
        child = _strictly(table, _StdioEntry, place, "transport.")
        env = {name: as_text(value) for name, value in child.env.items()}
        return Stdio(child.command, tuple(map(as_text, child.args)), env, child.cwd)
    if kind not in ("http", "streamable-http", "sse"):
        raise place.error('transport.type must be "stdio", "http" or "sse"', "type")
    remote = _strictly(table, _HttpEntry, place, "transport.")
    headers = {name: as_text(value) for name, value in remote.headers.items()}
    if remote.auth_header is not None:
        if "authorization" in map(str.lower, headers):
            raise place.error("give auth_header or an Authorization header, not both", "auth_header")
        headers["Authorization"] = remote.auth_header
    for key, text in [("url", remote.url), *headers.items()]:
        if foreign := re.search(r"\$\{(\w+)(?::-[^{}]*)?\}", text):
            raise place.error(f"{key} would be sent with a placeholder in it. Write {{env:{foreign[1]}}}.", key)
    settings = _strictly(remote.oauth, _OAuthEntry, place, "transport.oauth.")
    try:
        oauth = OAuth(**structs.asdict(settings))
    except CruxError as error:
        raise place.error(f"transport.oauth: {error}", "oauth") from None
    return Http("sse" if kind == "sse" else "streamable-http", remote.url, headers, remote.redirect, oauth=oauth)
