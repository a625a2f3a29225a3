"""Why a server that works in its client might not work through a tap. In doubt, the server is left alone."""

import ipaddress
import os
import re
from pathlib import Path
from urllib.parse import urlsplit

from crux_local.advised_commands import shell_quoted
from crux_local.privacy.secrets import is_secret_key, safe_url
from crux_local.project.config.clients import DESKTOP_FILE, read_merged_codex_entries
from crux_local.project.config.references import NEVER_SENT
from crux_local.project.config_file import is_toml
from crux_local.project.taps import RawEntry, find_crux_subcommand, without_tap
from crux_local.runtime.oauth.saved import SignInFolder
from crux_local.runtime.transports import Http

_HTTP_TYPES = ("http", "streamable-http", "streamableHttp", "streamable_http")
# These keys ask the client for something that it does only for a server on HTTP.
_SIGN_IN_KEYS = ("oauth", "auth", "scopes", "oauth_resource")
_HEADER_KEYS = ("headersHelper", "http_headers_helper", "env_http_headers", "bearer_token", "requestInit")
# With these keys, Codex starts the command on another machine.
_OTHER_MACHINE_KEYS = ("experimental_environment", "environment_id")
# A tap rewrites these keys of Codex's, or cannot stand beside them.
_TRANSPORT_KEYS = {"command", "args", "url", "http_headers", "bearer_token_env_var", *_SIGN_IN_KEYS, *_HEADER_KEYS}
_PROXY_VARIABLES = ("HTTPS_PROXY", "ALL_PROXY")
_REFERENCE = re.compile(r"\$\{[^{}]*\}")
_BARE_VARIABLE = re.compile(r"\$\{(\w+)")
_HEADER_NAME = re.compile(r"[A-Za-z0-9_-]+")
_PROBE_SECONDS = 2


def find_obstacle(name: str, entry: RawEntry, file: Path, root: Path) -> str | None:
    """Why this entry of the file must not get a tap, as a clause in lower case. None if it may.

    `root` is the current project.
    """
    if _REFERENCE.search(name) or name.startswith("-"):
        return "among the tap's arguments, its name would be taken for a reference or an option"
    if "url" in entry and "command" in entry:
        return "it has both a command and a url"
    if "url" in entry and file.name == DESKTOP_FILE:
        return "Claude Desktop starts only commands from this file"
    if is_toml(file) and _is_split_in_codex(name, file, root):
        return "Codex merges your own entry for it with the project's, and a tap in one would not fit the other"
    if "url" in entry:
        return _check_url(entry) or _check_proxy(entry, file) or _check_sign_in(name, entry, file)
    return _check_command(entry)


def _is_split_in_codex(name: str, file: Path, root: Path) -> bool:
    """Whether the personal config and the project's each have a say in how the server is reached."""
    entries = read_merged_codex_entries(name, file, root)
    if not all(isinstance(entry, dict) for entry in entries):
        return False
    personal, project = (_TRANSPORT_KEYS & without_tap(entry, is_codex=True).keys() for entry in entries)
    replaces_whole_command = project == {"command", "args"} and personal <= project
    return bool(personal and project) and not replaces_whole_command


def _check_command(entry: RawEntry) -> str | None:
    command = entry["command"]
    position = find_crux_subcommand(entry)
    if position is not None:
        subcommand = entry["args"][position]
        return "the gateway records its own calls" if subcommand == "gateway" else f"it is `crux {subcommand}` itself"
    if entry.get("type", "stdio") not in ("stdio", "local"):
        return "its type is not stdio"
    if not isinstance(entry.get("args", []), list):
        return "its args is not a list"
    if isinstance(entry.get("dev"), dict) and entry["dev"].get("debug"):
        return "VS Code's debugger needs to start the command itself"
    for key in _OTHER_MACHINE_KEYS:
        if entry.get(key, "local") != "local":
            return f"its {key} starts it on another machine"
    if command.startswith("~"):
        return "the tap does not expand the ~ in its command. Write the full path"
    # A path may have a space in it. Anything else with one is a whole command line.
    is_path = os.path.lexists(command) or re.fullmatch(r"[A-Za-z]:[\\/].*\.(?:exe|cmd|bat)", command, re.IGNORECASE)
    if not is_path and re.search(r"\s", _REFERENCE.sub("", command)):
        return "its command has a space, and a tap does not split it. Put each argument in args"
    return None


def _check_url(entry: RawEntry) -> str | None:
    url = entry["url"]
    headers = entry.get("headers", entry.get("http_headers", {}))
    if entry.get("type") == "sse" or ("type" not in entry and url.partition("?")[0].rstrip("/").endswith("/sse")):
        return "it uses the legacy SSE transport"
    if entry.get("type", "http") not in _HTTP_TYPES or not re.match(r"https?://|\$\{", url):
        return "it does not use Streamable HTTP"
    for key in _SIGN_IN_KEYS:
        if key in entry:
            return f"the client signs in to it, as its {key} says, and would not give the tap its token"
    for key in _HEADER_KEYS:
        if key in entry:
            return f"the client works out its headers, by {key}"
    for key in ("args", "env", "env_vars", "envFile", "cwd"):
        if key in entry:
            return f"it has both a url and {key}"
    if not isinstance(headers, dict) or not all(map(_HEADER_NAME.fullmatch, headers)):
        return "the name of one of its headers cannot be part of a variable's"
    # The client would fill these in once they are among a command's arguments or variables.
    for variable in _BARE_VARIABLE.findall(" ".join(map(str, [url, *headers.values()]))):
        if variable in NEVER_SENT:
            return f"it names {variable}, which Claude Code never sends to a server, and the tap would"
    if _may_hold_a_credential(url):
        return "its url may hold a credential, which every user of this machine could read among the tap's arguments"
    return None


def _check_proxy(entry: RawEntry, file: Path) -> str | None:
    is_codex = is_toml(file)
    proxies = [name for name in _PROXY_VARIABLES if os.environ.get(name) or os.environ.get(name.lower())]
    if is_codex and proxies and not _is_loopback(entry["url"]):
        return f"it may be reached through {proxies[0]}, which Codex does not pass to a command"
    return None


def _check_sign_in(name: str, entry: RawEntry, file: Path) -> str | None:
    url = entry["url"]
    headers: dict[str, str] = entry.get("headers") or entry.get("http_headers") or {}
    if "bearer_token_env_var" in entry or any(map(_may_name_a_credential, headers)):
        return None
    if SignInFolder(url).sign_in() is not None:
        return None
    if not _is_loopback(url) or _asks_for_a_credential(url):
        login = shell_quoted(["crux", "login", name, "--config", str(file)])
        return f"the client may sign in to it, and keeps its token to itself. To tap it, first run `{login}`"
    return None


def _may_name_a_credential(name: str) -> bool:
    return is_secret_key(name) or "key" in name.lower()


def _may_hold_a_credential(url: str) -> bool:
    if any(_may_name_a_credential(reference[2:-1]) for reference in _REFERENCE.findall(url)):
        return True
    address = _REFERENCE.sub("x", url).partition("?")[0]
    return Http("streamable-http", url).has_credential() or ("://" in address and safe_url(address) != address)


def _is_loopback(url: str) -> bool:
    try:
        host = urlsplit(url).hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _asks_for_a_credential(url: str) -> bool:
    """Asks a server on this machine. If it is not running, it is taken to need no credential."""
    # This is slow to import, and most configs have no such server.
    import httpx2

    ping = {"jsonrpc": "2.0", "id": 0, "method": "ping"}
    headers = {"accept": "application/json, text/event-stream"}
    try:
        with httpx2.stream("POST", url, json=ping, headers=headers, timeout=_PROBE_SECONDS, trust_env=False) as reply:
            return reply.status_code in (401, 403)
    except (httpx2.HTTPError, httpx2.InvalidURL):
        return False
