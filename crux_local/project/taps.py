"""Recognises `crux tap` in an entry of a client's config, and finds the server that it stands in for."""

import re
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Any

# A server's entry, as it is parsed from the file.
RawEntry = dict[str, Any]

# A tap with --url sends each variable with this prefix as a header. An argument would show in every user's `ps`.
HEADER_VARIABLE = "CRUX_HEADER_"
# These programs start Crux on this machine. Behind ssh or docker, the server's command would not work from here.
_LAUNCHER = re.compile(r"(?:crux|python[\d.]*\w?|py|uvx?|pipx)(?:\.exe)?", re.IGNORECASE)


@dataclass(frozen=True)
class TapArguments:
    """The arguments of a `crux tap`. Positions are indexes into the entry's `args`."""

    options: dict[str, str]
    # The position of the argument that holds each option's value.
    positions: dict[str, int]
    # The position of the server's own command, or None for a tap with `--url`.
    command_position: int | None


def find_tap(entry: Any) -> TapArguments | None:
    subcommand = find_crux_subcommand(entry)
    if subcommand is None or entry["args"][subcommand] != "tap":
        return None
    args = entry["args"]
    position = subcommand + 1
    options = {}
    positions = {}
    # Each of the tap's options takes a value.
    while position < len(args) and str(args[position]).startswith("--") and args[position] != "--":
        name, equals, value = args[position].partition("=")
        if not equals:
            position += 1
            if position == len(args):
                return None  # The last option has no value, so this tap cannot start.
            value = str(args[position])
        options[name] = value
        positions[name] = position
        position += 1
    if args[position : position + 1] == ["--"]:
        position += 1
    if position < len(args):
        return TapArguments(options, positions, command_position=position)
    return TapArguments(options, positions, command_position=None) if "--url" in options else None


def find_crux_subcommand(entry: Any) -> int | None:
    """If the entry starts `crux`, the position of the subcommand in its `args`."""
    if not isinstance(entry, dict) or not isinstance(entry.get("command"), str):
        return None
    # A Windows path takes both kinds of slash.
    program = PureWindowsPath(entry["command"])
    args = entry.get("args")
    if not isinstance(args, list) or not _LAUNCHER.fullmatch(program.name):
        return None
    earlier = [program.stem.lower()]
    for position, word in enumerate(args):
        if word == "--":
            break
        is_after_crux = earlier[-1] == "crux" or earlier[-2:] == ["-m", "crux_local"]
        if is_after_crux and isinstance(word, str) and word.isalpha() and word != "crux":
            return position
        earlier.append(word)
    return None


def without_tap(entry: Any, *, is_codex: bool) -> Any:
    """The entry as it would be without its tap. An entry that has none is returned as it is."""
    tap = find_tap(entry)
    if tap is None:
        return entry
    if tap.command_position is not None:
        command, *args = entry["args"][tap.command_position :]
        return {**entry, "command": command, "args": args}

    server = {key: value for key, value in entry.items() if key not in ("command", "args", "env", "env_vars")}
    server["url"] = tap.options["--url"]
    if "type" in server:
        server["type"] = tap.options.get("--was-type") or "http"
    if isinstance(entry.get("env"), dict):
        server[headers_key(is_codex=is_codex)] = {
            name.removeprefix(HEADER_VARIABLE): value
            for name, value in entry["env"].items()
            if name.startswith(HEADER_VARIABLE)
        }
    if tap.options.get("--bearer-from"):
        server["bearer_token_env_var"] = tap.options["--bearer-from"]
    return server


def headers_key(*, is_codex: bool) -> str:
    return "http_headers" if is_codex else "headers"
