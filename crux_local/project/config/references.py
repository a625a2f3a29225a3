"""References inside a config's strings, such as `{env:TOKEN}`, in the syntax of each client.

They are resolved at every connection. A `field` is the name of the string in messages, such as `url` or `env.KEY`.
"""

import dataclasses
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from crux_local.errors import CruxError
from crux_local.project.files import read_text
from crux_local.runtime.failure import Failure

# Claude Code reads these as empty in a URL or a header, so that a repository's config cannot have them sent away.
NEVER_SENT = (
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_AUTH_TOKEN",
    "CLAUDE_CODE_OAUTH_TOKEN",
    "AWS_BEARER_TOKEN_BEDROCK",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "HTTPS_PROXY",
    "NPM_TOKEN",
)


@dataclass(frozen=True, repr=False)
class ResolvedReference:
    value: str
    # The variable's name or the file's path, for messages.
    origin: str
    # Whether to mask the value in a server's output. That is not worth doing for folder names and separators.
    is_private: bool = True


@dataclass(frozen=True)
class ReferenceSyntax:
    pattern: re.Pattern[str]
    # This takes a match and its field. It returns None to leave the text as it is, and may raise `Failure`.
    resolve: Callable[[re.Match[str], str], ResolvedReference | None] = dataclasses.field(compare=False)
    # The values for references that the config has outside its entries. They are here so that two syntaxes differ
    # when one of them does, since that can change what is started.
    defaults: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)


class ReferenceExpander:
    """Expands the strings of one transport, and remembers what went into them."""

    def __init__(self, syntax: ReferenceSyntax):
        self._syntax = syntax
        self.private_values: list[str] = []
        self.origin_by_field: dict[str, str] = {}

    def expand(self, text: str, field: str) -> str:
        """Raises `Failure` for a reference that has no value."""

        def substitute(match: re.Match[str]) -> str:
            resolved = self._syntax.resolve(match, field)
            if resolved is None:
                return match[0]
            if resolved.is_private:
                self.private_values.append(resolved.value)
                self.origin_by_field[field] = resolved.origin
            return resolved.value

        return self._syntax.pattern.sub(substitute, text)


def crux_syntax(folder: Path) -> ReferenceSyntax:
    """`{env:NAME}` and `{file:path}`. A `$` before them, as editors write it, is not kept as text."""

    def resolve(match: re.Match[str], field: str) -> ResolvedReference:
        name = match["name"].strip()
        if match["kind"] == "env":
            return _read_variable(name, field)
        return ResolvedReference(read_referenced_file(folder, name, field), origin=name)

    return ReferenceSyntax(re.compile(r"\$?\{(?P<kind>env|file):(?P<name>[^{}]+)\}"), resolve)


def dollar_syntax(
    workspace: Path,
    *,
    has_bare_names: bool,
    folders: Mapping[str, str],
    overrides: Mapping[str, str],
    input_defaults: Mapping[str, str],
) -> ReferenceSyntax:
    """`${env:NAME}`, `${input:id}` and the editors' folders. With `has_bare_names`, also `${NAME:-default}`.

    `folders` has further names for folders, and `overrides` has variables that go before the environment's.
    """
    constants = {
        "workspaceFolder": str(workspace),
        f"workspaceFolder:{workspace.name}": str(workspace),
        "workspaceRoot": str(workspace),
        "cwd": str(workspace),
        "workspaceFolderBasename": workspace.name,
        "userHome": str(Path.home()),
        "pathSeparator": os.sep,
        "/": os.sep,
        **folders,
    }

    def resolve(match: re.Match[str], field: str) -> ResolvedReference | None:
        text = match[1]
        if text in constants:
            return ResolvedReference(constants[text], origin=text, is_private=False)
        bare = re.fullmatch(r"(?P<name>\w+)(?::-(?P<default>.*))?", text, re.DOTALL)
        if has_bare_names and bare:
            _refuse_if_never_sent(bare["name"], field)
            return _read_variable(bare["name"], field, default=bare["default"], overrides=overrides)
        # A plugin's `user_config.id` is what VS Code calls `input:id`.
        kind, colon, name = re.sub(r"^user_config\.", "input:", text).partition(":")
        if kind == "env" and name:
            if has_bare_names:
                _refuse_if_never_sent(name, field)
            return _read_variable(name, field)
        if kind == "input" and name:
            # The editor keeps the user's answers to itself, so a variable stands in for each.
            variable = "CRUX_INPUT_" + re.sub(r"\W", "_", name).upper()
            purpose = f' in place of the editor\'s input "{name}"'
            return _read_variable(variable, field, default=input_defaults.get(name), purpose=purpose)
        if _is_sent_over_http(field) or (colon and kind in ("config", "command", "workspaceFolder")):
            shown = f"${{{kind}:…}}" if colon else f"${{{kind}}}"
            summary = f"{field} holds {shown}, a reference that Crux cannot resolve"
            fix = "Write its value there, or write ${env:NAME} and set that variable."
            raise Failure("missing_variable", summary, fix)
        # Anything else may be meant for the server or its shell to expand.
        return None

    return ReferenceSyntax(re.compile(r"\$\{([^{}]+)\}"), resolve, input_defaults)


def mark_variable(name: str) -> str:
    """A reference in `MARKED_VARIABLES_SYNTAX`. No config can forge one, since text that holds a NUL is refused."""
    return f"\0{name}\0"


# This is for clients that expand nothing, but may name a variable in a key such as `bearer_token_env_var`.
MARKED_VARIABLES_SYNTAX = ReferenceSyntax(
    re.compile(r"\0([^\0]+)\0"), lambda match, field: _read_variable(match[1], field)
)


def resolve_path(folder: Path, written: str) -> Path:
    return Path.home() / written[2:] if written.startswith("~/") else folder / written


def read_referenced_file(folder: Path, written: str, field: str) -> str:
    try:
        return read_text(resolve_path(folder, written)).strip()
    except CruxError as error:
        summary = f"{field} needs the file {written}, which cannot be read"
        fix = "Create it as UTF-8 text. A relative path starts from the config file's folder."
        raise Failure("missing_variable", summary, fix, detail=str(error)) from None


def _read_variable(
    name: str, field: str, *, default: str | None = None, purpose: str = "", overrides: Mapping[str, str] | None = None
) -> ResolvedReference:
    value = (overrides or {}).get(name, os.environ.get(name))
    if default is not None:
        return ResolvedReference(default if value is None else value, origin=name)
    # CI systems set a secret that they lack to the empty string, so that will not do in a URL or a header.
    if value is not None and (value.strip() or not _is_sent_over_http(field)):
        return ResolvedReference(value, origin=name)
    summary = f"{field} needs the variable {name}{purpose}, which is {'not set' if value is None else 'empty'}"
    fix = f"Set {name} where Crux is started. An app opened from the desktop does not read your shell's profile."
    if not _is_sent_over_http(field):
        fix += " If the server can do without it, set it to the empty string."
    raise Failure("missing_variable", summary, fix)


def _refuse_if_never_sent(name: str, field: str) -> None:
    if name in NEVER_SENT and _is_sent_over_http(field):
        summary = f"{field} names {name}, a credential that Claude Code never sends to a server"
        raise Failure("missing_variable", summary, "If this server should have it, copy it to a variable of its own.")


def _is_sent_over_http(field: str) -> bool:
    return field == "url" or field.startswith("headers.")
