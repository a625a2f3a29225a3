"""A parsed config file, TOML or JSON, and errors that name the line at fault."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from crux_local import limits
from crux_local.errors import CruxError
from crux_local.project.files import BYTE_ORDER_MARK, read_text

T = TypeVar("T")
S = TypeVar("S", bound=msgspec.Struct)


@dataclass(frozen=True, repr=False)
class ConfigFile:
    path: Path
    text: str
    data: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> "ConfigFile":
        return cls.parse(path, read_text(path))

    @classmethod
    def parse(cls, path: Path, text: str) -> "ConfigFile":
        """JSON may have comments and trailing commas, as editors allow. Raises `CruxError`."""
        content = text.removeprefix(BYTE_ORDER_MARK)
        try:
            data = tomllib.loads(content) if is_toml(path) else _decode_json(path, content)
            limits.check_nesting(data)
        except (RecursionError, limits.TooDeep):
            raise CruxError(f"{path} is {limits.TooDeep()}") from None
        except ValueError as error:
            raise CruxError(f"{path}: not valid TOML: {error}") from None
        if not isinstance(data, dict):
            raise CruxError(f"{path}: expected an object at the top level")
        return cls(path, text, data)

    @property
    def is_toml(self) -> bool:
        return is_toml(self.path)

    @property
    def is_crux_config(self) -> bool:
        """Codex is the only other client whose config is TOML."""
        return self.is_toml and "mcp_servers" not in self.data

    def find_line(self, pattern: str, start: int = 1) -> int:
        """The first line from `start` that matches and is no comment, or else `start`. The parsers keep no lines."""
        for number, line in enumerate(self.text.split("\n")[start - 1 :], start):
            if not line.lstrip().startswith(("#", "//")) and re.search(pattern, line):
                return number
        return start


def _decode_json(path: Path, content: str) -> Any:
    import pyjson5  # It takes 1.2 MB in every tap, which reads only crux.toml.

    try:
        return pyjson5.decode(content, limits.NESTING)
    except pyjson5.Json5NestingTooDeep:
        raise limits.TooDeep() from None
    except pyjson5.Json5Exception as error:
        if not content.strip():
            raise CruxError(f"{path} is empty") from None
        # The parser's own message can quote the file, which may hold a secret, so only the offset is taken.
        offset = re.search(r"near (\d+)", error.message or "")
        line = content.count("\n", 0, int(offset[1]) - 1) + 1 if offset else 1
        raise CruxError(f"{path}:{line}: not valid JSON. Check its commas, quotes and brackets.") from None


@dataclass(frozen=True)
class ConfigLocation:
    """Where a table or a server's entry starts, and what errors call it."""

    file: ConfigFile
    line: int
    label: str

    def error(self, problem: str, key: str = "") -> CruxError:
        """An error that names the line on which the key is written, or else this location's own."""
        assignment = rf"""(?<![\w-]){re.escape(key)}["']?\s*[=:\].]"""
        line = self.file.find_line(assignment, self.line) if key else self.line
        return CruxError(f"{self.file.path}:{line}: {self.label}: {problem}")

    def convert(self, value: Any, kind: type[T], key_prefix: str = "") -> T:
        """Checks the value against the type. Errors write `key_prefix`, such as `transport.`, before a key."""
        try:
            converted = msgspec.convert(value, kind)
            if _holds_nul(msgspec.to_builtins(converted)):
                raise self.error("holds a NUL character, which no command, variable or URL can")
            return converted
        except UnicodeEncodeError:
            raise self.error("holds half of a surrogate pair") from None
        except msgspec.ValidationError as error:
            # msgspec gives the place only in its text, as in "Expected `str`, got `int` - at `$.args[0]`".
            problem, _, path = str(error).partition(" - at `$.")
            path = path.rstrip("`")
            problem = problem[0].lower() + problem[1:].replace(" | null", "")
            field = (key_prefix + path.replace("[...]", "")).rstrip(".")
            outermost_key = re.split(r"[.\[]", path)[0]
            raise self.error(f"{field}: {problem}" if field else problem, outermost_key) from None

    def convert_strictly(
        self, table: dict[str, Any], kind: type[S], key_prefix: str = "", *, misplaced: Mapping[str, str] | None = None
    ) -> S:
        """As `convert`, but an unknown key is an error, since a misspelt `blocked_tools` would block nothing.

        `misplaced` has the advice for each key that belongs in another table.
        """
        known = kind.__struct_fields__
        for key in table:
            if key in known:
                continue
            similar = get_close_matches(key, known, n=1)
            if misplaced and key in misplaced:
                advice = misplaced[key]
            elif similar:
                advice = f"Did you mean {similar[0]!r}?"
            else:
                advice = f"The keys are {', '.join(known)}."
            raise self.error(f"unknown key {key_prefix + key!r}. {advice}", key)
        return self.convert(table, kind, key_prefix)


def is_toml(path: Path) -> bool:
    return path.suffix.lower() == ".toml"


def _holds_nul(value: Any) -> bool:
    if isinstance(value, dict):
        return _holds_nul([*value, *value.values()])
    if isinstance(value, list | tuple):
        return any(map(_holds_nul, value))
    return isinstance(value, str) and "\0" in value
