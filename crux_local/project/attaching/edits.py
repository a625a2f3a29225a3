"""Puts a tap into one entry of a config, or takes it out, by changing as few characters as possible.

A tap's entry holds all of the original, as it was written. So taking a tap out needs no saved copy, gives the same
bytes again, and keeps whatever was edited in between.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

from crux_local.project.attaching.layout import KeyPath, LayoutMember, TextLayout, TextRange
from crux_local.project.taps import HEADER_VARIABLE, RawEntry, TapArguments


@dataclass(frozen=True)
class TextEdit:
    start: int
    end: int
    text: str


def edited(text: str, edits: Iterable[TextEdit]) -> str:
    pieces, copied = [], 0
    for edit in sorted(edits, key=lambda each: (each.start, each.end)):
        pieces += [text[copied : edit.start], edit.text]
        copied = edit.end
    return "".join(pieces) + text[copied:]


def _quoted(word: str) -> str:
    """A string that is the same in JSON and in TOML."""
    return json.dumps(word, ensure_ascii=False)


def _replacing(extent: TextRange, text: str) -> TextEdit:
    return TextEdit(extent.start, extent.end, text)


@dataclass(frozen=True)
class EntryEditor:
    """One server's entry in the text of its file."""

    text: str
    layout: TextLayout
    is_toml: bool
    path: KeyPath
    entry: RawEntry

    def attach(self, launcher: list[str], options: dict[str, str]) -> list[TextEdit]:
        """`launcher` starts `crux tap`, and `options` follow it."""
        program, *words = map(_quoted, [*launcher, *chain.from_iterable(options.items())])
        if "url" in self.entry:
            return self._attach_to_url(program, words)
        command = self._member("command")
        prefix = ", ".join([*words, '"--"', self._written("command")])
        edits = [_replacing(command.value, program)]
        if "args" not in self.entry:
            return [*edits, self._adding_after("command", "args", f"[{prefix}]")]
        inside = self._member("args").value.start + 1
        if self.entry["args"]:
            prefix += "," if self.text[inside] in "\r\n" else ", "
        else:
            # This space tells `detach` that there was a list before, though an empty one.
            prefix += " "
        return [*edits, TextEdit(inside, inside, prefix)]

    def _attach_to_url(self, program: str, words: list[str]) -> list[TextEdit]:
        edits = []
        if "type" in self.entry:
            edits.append(self._replacing_string("type", "stdio"))
            if self.entry["type"] != "http":
                words += ['"--was-type"', _quoted(self.entry["type"])]
        if "bearer_token_env_var" in self.entry:
            variable = self._written("bearer_token_env_var")
            words += ['"--bearer-from"', variable]
            edits += self._renaming(("bearer_token_env_var",), "env_vars")
            edits.append(_replacing(self._member("bearer_token_env_var").value, f"[{variable}]"))
        # The client expands references in `env` as it did in the headers, and the values stay out of `ps`.
        if self._headers_key in self.entry:
            edits += self._renaming((self._headers_key,), "env")
            for name in self.entry[self._headers_key]:
                edits += self._renaming((self._headers_key, name), HEADER_VARIABLE + name)
        arguments = ", ".join([*words, '"--url"', self._written("url")])
        return [
            *edits,
            *self._renaming(("url",), "command"),
            _replacing(self._member("url").value, program),
            self._adding_after("url", "args", f"[{arguments}]"),
        ]

    def redirect(self, tap: TapArguments, program: str, options: dict[str, str]) -> list[TextEdit]:
        """Gives a tap that `attach` wrote another Python, or these options. Its other options stay."""
        edits = []
        if self.entry["command"] != program:
            edits.append(_replacing(self._member("command").value, _quoted(program)))
        for name, value in options.items():
            if name not in tap.options:
                end = self._member("args", tap.options["--db"][1]).value.end
                edits.append(TextEdit(end, end, f", {_quoted(name)}, {_quoted(value)}"))
            elif tap.value(name) != value:
                position = tap.options[name][1]
                is_joined = self.entry["args"][position] != tap.value(name)
                word = f"{name}={value}" if is_joined else value
                edits.append(_replacing(self._member("args", position).value, _quoted(word)))
        return edits

    def detach(self, tap: TapArguments) -> list[TextEdit]:
        if tap.command_at is None:
            return self._detach_from_url(tap)
        args, own_command = self._member("args"), self._member("args", tap.command_at)
        edits = [_replacing(self._member("command").value, self._written("args", tap.command_at))]
        if own_command.value.end + 1 == args.value.end:
            return [*edits, *self._removing(args)]
        end = own_command.value.end if own_command.comma_after is None else own_command.comma_after + 1
        end += self.text[end] == " "
        return [*edits, TextEdit(args.value.start + 1, end, "")]

    def _detach_from_url(self, tap: TapArguments) -> list[TextEdit]:
        url, position = tap.options["--url"]
        written_url = self._written("args", position) if self.entry["args"][position] == url else _quoted(url)
        edits = [
            *self._renaming(("command",), "url"),
            _replacing(self._member("command").value, written_url),
            *self._removing(self._member("args")),
        ]
        if "type" in self.entry:
            edits.append(self._replacing_string("type", tap.value("--was-type") or "http"))
        if "--bearer-from" in tap.options:
            edits += self._renaming(("env_vars",), "bearer_token_env_var")
            variable = self._written("args", tap.options["--bearer-from"][1])
            edits.append(_replacing(self._member("env_vars").value, variable))
        if "env" in self.entry:
            edits += self._renaming(("env",), self._headers_key)
            for name in self.entry["env"]:
                edits += self._renaming(("env", name), name.removeprefix(HEADER_VARIABLE))
        return edits

    @property
    def _headers_key(self) -> str:
        return "http_headers" if self.is_toml else "headers"

    def _member(self, *keys: str | int) -> LayoutMember:
        return self.layout.members[*self.path, *keys]

    def _written(self, *keys: str | int) -> str:
        value = self._member(*keys).value
        return self.text[value.start : value.end]

    def _in_same_quotes(self, extent: TextRange, word: str) -> TextEdit:
        quote = self.text[extent.start] if self.text[extent.start] in "'\"" else ""
        return _replacing(extent, f"{quote}{word}{quote}")

    def _replacing_string(self, key: str, word: str) -> TextEdit:
        return self._in_same_quotes(self._member(key).value, word)

    def _renaming(self, keys: tuple[str, ...], name: str) -> list[TextEdit]:
        return [self._in_same_quotes(extent, name) for extent in self.layout.keys[*self.path, *keys]]

    def _adding_after(self, key: str, name: str, value: str) -> TextEdit:
        """Adds a member that is laid out as the one before it."""
        member, written_key = self._member(key), self.layout.keys[*self.path, key][-1]
        tables = self.text[member.start : written_key.start]
        assignment = " = " if self.is_toml else ": "
        new = tables + self._in_same_quotes(written_key, name).text + assignment + value
        line_break = self._line_break_before(member)
        separator = "," + (line_break or " ") if member.is_bracketed else line_break
        return TextEdit(member.value.end, member.value.end, separator + new)

    def _line_break_before(self, member: LayoutMember) -> str:
        """With the indentation. Empty unless the member begins a line."""
        newline = self.text.rfind("\n", 0, member.start)
        found = re.search(r"\r?\n[ \t]*\Z", self.text[max(0, newline - 1) : member.start])
        return found[0] if found else ""

    def _removing(self, member: LayoutMember) -> list[TextEdit]:
        if not member.is_bracketed:
            return [TextEdit(member.start - len(self._line_break_before(member)), member.value.end, "")]
        if member.comma_before is not None and not self.text[member.comma_before + 1 : member.start].strip():
            return [TextEdit(member.comma_before, member.value.end, "")]
        # It comes first, or after a comment that has to stay.
        comma = member.comma_before if member.comma_after is None else member.comma_after
        without_comma = [] if comma is None else [TextEdit(comma, comma + 1, "")]
        return [TextEdit(member.start, member.value.end, ""), *without_comma]
