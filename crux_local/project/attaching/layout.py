"""Where each key and value is in the text of a JSON or TOML file, so that one can be changed and the rest kept.

The text has already been parsed, so it is known to be valid.
"""

import re
import tomllib
from dataclasses import dataclass, field

import pyjson5

# Keys from the top of the file, and indexes into arrays.
KeyPath = tuple[str | int, ...]

_QUOTED = r'"(?:[^"\\]|\\.)*+"'
_JSON_TOKEN = re.compile(
    rf"""(?:[\s\ufeff]|//[^\r\n]*|/\*.*?\*/)*+({_QUOTED}|'(?:[^'\\]|\\.)*+'|[{{}}\[\],:]|[^\s{{}}\[\],:/]+|\Z)""",
    re.DOTALL,
)
_TOML_TOKEN = re.compile(
    r"(?:[\s\ufeff]|#[^\r\n]*)*+"
    r'("""(?:[^\\]|\\.)*?"{3,5}'
    r"|'''.*?'{3,5}"
    rf"|{_QUOTED}|'[^']*'|[{{}}\[\],=]"
    # A date and a time may have a space between them.
    r"""|\d{4}-\d\d-\d\d \d\d:[^\s{}\[\],#]*|[^\s{}\[\],="'#]+|\Z)""",
    re.DOTALL,
)


@dataclass(frozen=True)
class TextRange:
    start: int
    end: int


@dataclass
class LayoutMember:
    """A key with its value, or an item of an array."""

    # Where the key begins, with any tables that a dotted key names first. For an item, where its value does.
    start: int
    value: TextRange
    # Whether it is between brackets, and so set off by commas, as opposed to being a line of a TOML table.
    is_bracketed: bool
    comma_before: int | None = None
    comma_after: int | None = None


@dataclass
class TextLayout:
    members: dict[KeyPath, LayoutMember] = field(default_factory=dict)
    # Each place where a key is written. TOML repeats a table's key in dotted keys and in the headers of its tables.
    keys: dict[KeyPath, list[TextRange]] = field(default_factory=dict)


class _LayoutReader:
    def __init__(self, text: str, *, is_toml: bool) -> None:
        self.layout = TextLayout()
        self._text = text
        self._is_toml = is_toml
        self._pattern = _TOML_TOKEN if is_toml else _JSON_TOKEN
        self._next = TextRange(0, 0)
        self._take()

    @property
    def _token(self) -> str:
        return self._text[self._next.start : self._next.end]

    def _take(self) -> TextRange:
        taken = self._next
        match = self._pattern.match(self._text, taken.end)
        if match is None or (taken.start == len(self._text) and taken.start > 0):
            raise ValueError("the file has a form that cannot be edited")
        self._next = TextRange(*match.span(1))
        return taken

    def read_toml(self) -> None:
        table: KeyPath = ()
        while self._token:
            if self._token != "[":
                self._read_member(table, is_bracketed=False)
                continue
            while self._token == "[":
                self._take()
            table = self._read_key(())
            while self._token == "]":
                self._take()

    def read_value(self, path: KeyPath) -> TextRange:
        if self._token not in ("{", "["):
            return self._take()
        is_object = self._token == "{"
        start = self._take().start
        comma, index = None, 0
        while self._token not in ("}", "]"):
            if is_object:
                member = self._read_member(path, is_bracketed=True)
            else:
                value = self.read_value((*path, index))
                member = self.layout.members[*path, index] = LayoutMember(value.start, value, is_bracketed=True)
                index += 1
            member.comma_before = comma
            comma = member.comma_after = self._take().start if self._token == "," else None
        return TextRange(start, self._take().end)

    def _read_member(self, table: KeyPath, *, is_bracketed: bool) -> LayoutMember:
        start = self._next.start
        path = self._read_key(table)
        self._take()
        member = self.layout.members[path] = LayoutMember(start, self.read_value(path), is_bracketed)
        return member

    def _read_key(self, path: KeyPath) -> KeyPath:
        while self._token not in ("=", ":", "]"):
            token, place = self._token, self._take()
            if token[:1] in ("'", '"'):
                name = tomllib.loads(f"key = {token}")["key"] if self._is_toml else pyjson5.decode(token)
                parts = [(name, place)]
            else:
                names = re.finditer(r"[^.]+", token)
                parts = [(name[0], TextRange(place.start + name.start(), place.start + name.end())) for name in names]
            for name, extent in parts:
                path = (*path, name)
                # Where JSON repeats a key, only the last counts.
                earlier = self.layout.keys.get(path, []) if self._is_toml else []
                self.layout.keys[path] = earlier
                earlier.append(extent)
        return path


def layout_of(text: str, *, is_toml: bool) -> TextLayout:
    reader = _LayoutReader(text, is_toml=is_toml)
    if is_toml:
        reader.read_toml()
    else:
        reader.read_value(())
    return reader.layout
