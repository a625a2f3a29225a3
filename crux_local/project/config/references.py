"""References inside strings, in each client's syntax. They are resolved at every connection."""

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
_NEVER_SENT = (
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_AUTH_TOKEN",
    "CLAUDE_CODE_OAUTH_TOKEN",
    "AWS_BEARER_TOKEN_BEDROCK",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "HTTPS_PROXY",
    "NPM_TOKEN",
)


@dataclass(frozen=True)
class ConfigReference:
    # A variable's name or a file's path, for messages.
    origin: str
    # Given the field that holds the reference, gives its value or raises `Failure`.
    resolve: Callable[[str], str]
    # Folder names and separators are not worth masking in a server's output.
    private: bool = True


@dataclass(frozen=True)
class ReferenceSyntax:
    pattern: re.Pattern[str]
    # Given a match and its field. None leaves the text as it is.
    reference: Callable[[re.Match[str], str], ConfigReference | None] = dataclasses.field(compare=False)
    # Values for references that the config has outside its entries. A change to one can change what is started.
    defaults: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)


def goes_on_the_wire(field: str) -> bool:
    return field == "url" or field.startswith("headers.")


def variable(
    name: str, default: str | None = None, stands_for: str = "", overrides: Mapping[str, str] | None = None
) -> ConfigReference:
    def resolve(field: str) -> str:
        value = (overrides or {}).get(name, os.environ.get(name))
        if default is not None:
            return default if value is None else value
        # CI systems set a secret that they lack to the empty string.
        if value is None or (not value.strip() and goes_on_the_wire(field)):
            summary = (
                f"{field} needs the variable {name}{stands_for}, which is {'empty' if value is not None else 'not set'}"
            )
            fix = (
                f"Set {name} where Crux is started. An app opened from the desktop does not read your shell's profile."
            )
            if not goes_on_the_wire(field):
                fix += " If the server can do without it, set it to the empty string."
            raise Failure("missing_variable", summary, fix)
        return value

    return ConfigReference(name, resolve)


def path_from(folder: Path, written: str) -> Path:
    return folder / (Path.home() / written[2:] if written.startswith("~/") else written)


def file_text(folder: Path, written: str) -> ConfigReference:
    def resolve(field: str) -> str:
        try:
            return read_text(path_from(folder, written)).strip()
        except CruxError as error:
            summary = f"{field} needs the file {written}, which cannot be read"
            fix = "Create it as UTF-8 text. A relative path starts from the config file's folder."
            raise Failure("missing_variable", summary, fix, detail=str(error)) from None

    return ConfigReference(written, resolve)


def crux_syntax(folder: Path) -> ReferenceSyntax:
    """`{env:NAME}` and `{file:path}`. A `$` before them, as editors write it, is not kept as text."""

    def reference(match: re.Match[str], field: str) -> ConfigReference:
        return variable(match[2].strip()) if match[1] == "env" else file_text(folder, match[2].strip())

    return ReferenceSyntax(re.compile(r"\$?\{(env|file):([^{}]+)\}"), reference)


def dollar_syntax(
    workspace: Path,
    *,
    bare_names: bool,
    folders: Mapping[str, str] | None = None,
    overrides: Mapping[str, str] | None = None,
    input_defaults: Mapping[str, str] | None = None,
) -> ReferenceSyntax:
    """`${env:NAME}`, `${input:id}` and the editors' folders; with `bare_names`, `${NAME:-default}` too.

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
        **(folders or {}),
    }

    def reference(match: re.Match[str], field: str) -> ConfigReference | None:
        if (text := match[1]) in constants:
            return ConfigReference(text, lambda _: constants[text], private=False)
        named = re.fullmatch(r"(\w+)(?::-(.*))?", text, re.DOTALL)
        if bare_names and named:
            if named[1] in _NEVER_SENT and goes_on_the_wire(field):
                return _never_sent(named[1])
            return variable(named[1], named[2], overrides=overrides)
        kind, colon, name = text.replace("user_config.", "input:", 1).partition(":")
        if kind == "env" and name:
            return variable(name)
        if kind == "input" and name:  # The client keeps the answers to itself.
            stand_in = "CRUX_INPUT_" + re.sub(r"\W", "_", name).upper()
            default = (input_defaults or {}).get(name)
            return variable(stand_in, default, stands_for=f' in place of the editor\'s input "{name}"')
        if goes_on_the_wire(field) or (colon and kind in ("config", "command", "workspaceFolder")):
            return _unknown(f"${{{kind}:…}}" if colon else f"${{{kind}}}")
        return None  # for the server or its shell to expand

    return ReferenceSyntax(re.compile(r"\$\{([^{}]+)\}"), reference, input_defaults or {})


def _never_sent(name: str) -> ConfigReference:
    def resolve(field: str) -> str:
        summary = f"{field} names {name}, a credential that Claude Code never sends to a server"
        raise Failure("missing_variable", summary, "If this server should have it, copy it to a variable of its own.")

    return ConfigReference(name, resolve)


def _unknown(shown: str) -> ConfigReference:
    def resolve(field: str) -> str:
        summary = f"{field} holds {shown}, a reference that Crux cannot resolve"
        raise Failure("missing_variable", summary, "Write its value there, or write ${env:NAME} and set that variable.")

    return ConfigReference(shown, resolve)


# Marks a variable that a config names in a field of its own. Config text that holds a NUL is refused.
def by_name(name: str) -> str:
    return f"\0{name}\0"


NAMES_ONLY = ReferenceSyntax(re.compile(r"\0([^\0]+)\0"), lambda match, _: variable(match[1]))


class ReferenceExpander:
    """Expands the strings of one transport, and remembers what went into them."""

    def __init__(self, syntax: ReferenceSyntax):
        self._syntax = syntax
        self.values: list[str] = []
        self.origins: dict[str, str] = {}

    def __call__(self, text: str, field: str) -> str:
        def value(match: re.Match[str]) -> str:
            if (reference := self._syntax.reference(match, field)) is None:
                return match[0]
            resolved = reference.resolve(field)
            if reference.private:
                self.values.append(resolved)
                self.origins[field] = reference.origin
            return resolved

        return self._syntax.pattern.sub(value, text)
