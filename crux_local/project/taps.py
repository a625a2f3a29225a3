"""Recognises `crux tap` in a client's config, and finds the server that it stands in for."""

import re
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Any

RawEntry = dict[str, Any]

# With --url, each variable of this name and more is a header. An argument would show its value to every user's `ps`.
HEADER_VARIABLE = "CRUX_HEADER_"
# Programs that start Crux on this machine. Behind ssh or docker, the server's command would not work from here.
_LAUNCHER = re.compile(r"(?:crux|python[\d.]*\w?|py|uvx?|pipx)(?:\.exe)?", re.IGNORECASE)


@dataclass(frozen=True)
class TapArguments:
    """Positions are indexes into the entry's `args`."""

    # The value of each option, and the position of the argument that holds it.
    options: dict[str, tuple[str, int]]
    # Where the server's own command is. None for a tap with `--url`.
    command_at: int | None

    def value(self, option: str) -> str | None:
        return self.options[option][0] if option in self.options else None


def crux_command(entry: Any) -> tuple[str, int] | None:
    """If the entry starts `crux`: the subcommand, and its position in `args`."""
    if not isinstance(entry, dict) or not isinstance(entry.get("command"), str):
        return None
    program, args = PureWindowsPath(entry["command"]), entry.get("args")
    if not isinstance(args, list) or not _LAUNCHER.fullmatch(program.name):
        return None
    words = [program.stem.lower(), *args]
    for position, word in enumerate(args):
        if word == "--":
            break
        is_after_crux = words[position] == "crux" or words[position - 1 : position + 1] == ["-m", "crux_local"]
        if is_after_crux and isinstance(word, str) and word.isalpha() and word != "crux":
            return word, position
    return None


def find_tap(entry: Any) -> TapArguments | None:
    found = crux_command(entry)
    if found is None or found[0] != "tap":
        return None
    args, position = entry["args"], found[1] + 1
    options = {}
    # Each of the tap's options takes a value.
    while position < len(args) and str(args[position]).startswith("--") and args[position] != "--":
        name, equals, value = args[position].partition("=")
        if not equals:
            position += 1
            value = str(args[position]) if position < len(args) else ""
        options[name] = (value, position)
        position += 1
    if args[position : position + 1] == ["--"]:
        position += 1
    if position < len(args):
        return TapArguments(options, command_at=position)
    return TapArguments(options, command_at=None) if "--url" in options else None


def without_tap(entry: Any, *, is_codex: bool) -> Any:
    """The entry as it would be without its tap. Any other entry is returned as it is."""
    tap = find_tap(entry)
    if tap is None:
        return entry
    if tap.command_at is not None:
        command, *args = entry["args"][tap.command_at :]
        return {**entry, "command": command, "args": args}

    server = {key: value for key, value in entry.items() if key not in ("command", "args", "env", "env_vars")}
    server["url"] = tap.value("--url")
    if "type" in server:
        server["type"] = tap.value("--was-type") or "http"
    if isinstance(entry.get("env"), dict):
        headers = {name: value for name, value in entry["env"].items() if name.startswith(HEADER_VARIABLE)}
        headers = {name.removeprefix(HEADER_VARIABLE): value for name, value in headers.items()}
        server["http_headers" if is_codex else "headers"] = headers
    if tap.value("--bearer-from"):
        server["bearer_token_env_var"] = tap.value("--bearer-from")
    return server
