"""Where each key and value is in the text of a JSON or TOML file, so that one can be changed and the rest kept.

The text has already been parsed, so it is known to be valid.
"""

import re
import tomllib
from dataclasses import dataclass, field

import pyjson5

# The keys and array indexes that lead from the top of the file to a value.
KeyPath = tuple[str | int, ...]

_QUOTED = r'"(?:[^"\\]|\\.)*+"'
# Each of these two patterns skips white space and comments, and then captures one token.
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

    # Where the key begins, including any tables that a dotted key names first. An item begins with its value.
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


def read_layout(text: str, *, is_toml: bool) -> TextLayout:
    """Raises `ValueError` for a form that the parser takes but this module does not know."""
    reader = _LayoutReader(text, is_toml=is_toml)
    if is_toml:
        reader.read_toml()
    else:
        reader.read_value(())
    return reader.layout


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
        is_past_the_end = 0 < taken.start == len(self._text)
        if match is None or is_past_the_end:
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
        comma = None
        index = 0
        while self._token not in ("}", "]"):
            if is_object:
                member = self._read_member(path, is_bracketed=True)
            else:
                value = self.read_value((*path, index))
                member = LayoutMember(value.start, value, is_bracketed=True)
                self.layout.members[*path, index] = member
                index += 1
            member.comma_before = comma
            comma = self._take().start if self._token == "," else None
            member.comma_after = comma
        return TextRange(start, self._take().end)

    def _read_member(self, table: KeyPath, *, is_bracketed: bool) -> LayoutMember:
        start = self._next.start
        path = self._read_key(table)
        self._take()  # This is the colon or the equals sign.
        member = LayoutMember(start, self.read_value(path), is_bracketed)
        self.layout.members[path] = member
        return member

    def _read_key(self, path: KeyPath) -> KeyPath:
        while self._token not in ("=", ":", "]"):
            for name, written in self._take_key_parts():
                path = (*path, name)
                if self._is_toml:
                    self.layout.keys.setdefault(path, []).append(written)
                else:
                    # Where JSON repeats a key, only the last counts.
                    self.layout.keys[path] = [written]
        return path

    def _take_key_parts(self) -> list[tuple[str, TextRange]]:
        """The next token is one name or, in TOML, several bare names with dots between them."""
        token = self._token
        written = self._take()
        if not self._is_toml:
            # Even a bare key may have escapes in it, so the parser is asked.
            (name,) = pyjson5.decode(f"{{{token}: 0}}")
            return [(name, written)]
        if token.startswith(("'", '"')):
            return [(tomllib.loads(f"key = {token}")["key"], written)]
        names = re.finditer(r"[^.]+", token)
        return [(name[0], TextRange(written.start + name.start(), written.start + name.end())) for name in names]
