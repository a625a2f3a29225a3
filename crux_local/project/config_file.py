"""A config file as data, and errors that say where in it."""

import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import pyjson5

from crux_local import limits
from crux_local.errors import CruxError
from crux_local.project.files import read_text

T = TypeVar("T")


@dataclass(frozen=True, repr=False)
class ConfigFile:
    path: Path
    text: str
    data: dict[str, Any]

    @property
    def is_toml(self) -> bool:
        return self.path.suffix.lower() == ".toml"

    @classmethod
    def read(cls, path: Path) -> "ConfigFile":
        return cls.parse(path, read_text(path))

    @classmethod
    def parse(cls, path: Path, text: str) -> "ConfigFile":
        try:
            is_toml = path.suffix.lower() == ".toml"
            data = tomllib.loads(text) if is_toml else pyjson5.decode(text, limits.NESTING)
            limits.check_nesting(data)
        except (RecursionError, limits.TooDeep, pyjson5.Json5NestingTooDeep):
            raise CruxError(f"{path} is {limits.TooDeep()}") from None
        except pyjson5.Json5Exception as error:
            if not text.strip():
                raise CruxError(f"{path} is empty") from None
            # Its own message can quote the file, which may hold a secret.
            offset = re.search(r"near (\d+)", error.message or "")
            line = text.count("\n", 0, int(offset[1]) - 1) + 1 if offset else 1
            raise CruxError(f"{path}:{line}: not valid JSON. Check its commas, quotes and brackets.") from None
        except ValueError as error:
            raise CruxError(f"{path}: not valid TOML: {error}") from None
        if not isinstance(data, dict):
            raise CruxError(f"{path}: expected an object at the top level")
        return cls(path, text, data)

    def line_of(self, pattern: str, start: int = 1) -> int:
        """The first line from `start` that matches and is no comment, else `start`. The parsers keep no lines."""
        lines = enumerate(self.text.split("\n")[start - 1 :], start)
        code = ((number, line) for number, line in lines if not line.lstrip().startswith(("#", "//")))
        return next((number for number, line in code if re.search(pattern, line)), start)


@dataclass(frozen=True)
class ConfigLocation:
    """Where an entry starts, and what to call it."""

    document: ConfigFile
    line: int
    label: str

    def error(self, problem: str, key: str = "") -> CruxError:
        assignment = rf"""(?<![\w-]){re.escape(key)}["']?\s*[=:\].]"""
        line = self.document.line_of(assignment, self.line) if key else self.line
        return CruxError(f"{self.document.path}:{line}: {self.label}: {problem}")

    def convert(self, entry: Any, kind: type[T], within: str = "") -> T:
        try:
            converted = msgspec.convert(entry, kind)
            if _holds_nul(msgspec.to_builtins(converted)):
                raise self.error("holds a NUL character, which no command, variable or URL can")
            return converted
        except UnicodeEncodeError:
            raise self.error("holds half of a surrogate pair") from None
        except msgspec.ValidationError as error:
            problem, _, path = str(error).partition(" - at `$.")
            field = within + path.rstrip("`").replace("[...]", "")
            problem = problem[0].lower() + problem[1:].replace(" | null", "")
            key = re.split(r"[.\[]", path.rstrip("`"))[0]
            raise self.error(f"{field.rstrip('.')}: {problem}" if field else problem, key) from None


def _holds_nul(value: Any) -> bool:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    return any(map(_holds_nul, value)) if isinstance(value, list | tuple) else isinstance(value, str) and "\0" in value
