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
from crux_local.project.taps import HEADER_VARIABLE, RawEntry, TapArguments, headers_key


@dataclass(frozen=True)
class TextEdit:
    """Replaces the characters from `start` up to `end` with the text."""

    start: int
    end: int
    text: str


def apply_edits(text: str, edits: Iterable[TextEdit]) -> str:
    pieces = []
    copied_to = 0
    for edit in sorted(edits, key=lambda edit: (edit.start, edit.end)):
        pieces += [text[copied_to : edit.start], edit.text]
        copied_to = edit.end
    return "".join(pieces) + text[copied_to:]


@dataclass(frozen=True)
class EntryEditor:
    """Works out the edits for one server's entry. `text` and `layout` are those of the whole file."""

    text: str
    layout: TextLayout
    is_toml: bool
    path: KeyPath
    entry: RawEntry

    @property
    def name(self) -> str:
        return str(self.path[-1])

    def attach(self, launcher: list[str], options: dict[str, str]) -> list[TextEdit]:
        """`launcher` is the command line that starts `crux tap`, and `options` follow it."""
        program, *words = map(_quote, [*launcher, *chain.from_iterable(options.items())])
        if "url" in self.entry:
            return self._attach_to_url(program, words)
        return self._attach_to_command(program, words)

    def detach(self, tap: TapArguments) -> list[TextEdit]:
        if tap.command_position is None:
            return self._detach_from_url(tap)
        return self._detach_from_command(tap.command_position)

    def update(self, tap: TapArguments, program: str, options: dict[str, str]) -> list[TextEdit]:
        """Gives a tap that `attach` wrote another Python, or these options. Its other options stay."""
        edits = []
        if self.entry["command"] != program:
            edits.append(self._replace_value("command", _quote(program)))
        for name, value in options.items():
            if name not in tap.options:
                after_database = self._find("args", tap.positions["--db"]).value.end
                edits.append(_insert(after_database, f", {_quote(name)}, {_quote(value)}"))
            elif tap.options[name] != value:
                word = f"{name}={value}" if self._has_equals_sign(tap, name) else value
                edits.append(_replace(self._find("args", tap.positions[name]).value, _quote(word)))
        return edits

    def _attach_to_command(self, program: str, words: list[str]) -> list[TextEdit]:
        new_command = self._replace_value("command", program)
        first_args = ", ".join([*words, '"--"', self._read_written("command")])
        if "args" not in self.entry:
            return [new_command, self._add_after("command", "args", f"[{first_args}]")]
        after_bracket = self._find("args").value.start + 1
        if not self.entry["args"]:
            # This space tells `detach` that there was a list before, though an empty one.
            separator = " "
        elif self.text[after_bracket] in "\r\n":
            separator = ","
        else:
            separator = ", "
        return [new_command, _insert(after_bracket, first_args + separator)]

    def _detach_from_command(self, command_position: int) -> list[TextEdit]:
        args = self._find("args")
        own_command = self._find("args", command_position)
        old_command = self._replace_value("command", self._read_written("args", command_position))
        was_without_args = own_command.value.end + 1 == args.value.end
        if was_without_args:
            return [old_command, *self._remove(args)]
        end = own_command.value.end if own_command.comma_after is None else own_command.comma_after + 1
        if self.text[end] == " ":
            end += 1
        return [old_command, TextEdit(args.value.start + 1, end, "")]

    def _attach_to_url(self, program: str, words: list[str]) -> list[TextEdit]:
        edits = []
        if "type" in self.entry:
            edits.append(self._replace_in_same_quotes(self._find("type").value, "stdio"))
            if self.entry["type"] != "http":
                words += ['"--was-type"', _quote(self.entry["type"])]
        if "bearer_token_env_var" in self.entry:
            variable = self._read_written("bearer_token_env_var")
            words += ['"--bearer-from"', variable]
            edits += self._rename("bearer_token_env_var", to="env_vars")
            edits.append(self._replace_value("bearer_token_env_var", f"[{variable}]"))
        # The client expands references in `env` as it did in the headers, and the values stay out of `ps`.
        headers = headers_key(is_codex=self.is_toml)
        if headers in self.entry:
            edits += self._rename(headers, to="env")
            for name in self.entry[headers]:
                edits += self._add_header_prefix(headers, name)
        arguments = ", ".join([*words, '"--url"', self._read_written("url")])
        edits += self._rename("url", to="command")
        edits.append(self._replace_value("url", program))
        edits.append(self._add_after("url", "args", f"[{arguments}]"))
        return edits

    def _detach_from_url(self, tap: TapArguments) -> list[TextEdit]:
        edits = self._rename("command", to="url")
        edits.append(self._replace_value("command", self._read_written_option(tap, "--url")))
        edits += self._remove(self._find("args"))
        if "type" in self.entry:
            old_type = tap.options.get("--was-type") or "http"
            edits.append(self._replace_in_same_quotes(self._find("type").value, old_type))
        if "--bearer-from" in tap.options:
            edits += self._rename("env_vars", to="bearer_token_env_var")
            edits.append(self._replace_value("env_vars", self._read_written_option(tap, "--bearer-from")))
        if "env" in self.entry:
            edits += self._rename("env", to=headers_key(is_codex=self.is_toml))
            for name in self.entry["env"]:
                edits += self._remove_header_prefix(name)
        return edits

    def _find(self, *keys: str | int) -> LayoutMember:
        return self.layout.members[*self.path, *keys]

    def _read_written(self, *keys: str | int) -> str:
        """A value as the file spells it, with its own quotes and escapes."""
        value = self._find(*keys).value
        return self.text[value.start : value.end]

    def _read_written_option(self, tap: TapArguments, name: str) -> str:
        if self._has_equals_sign(tap, name):
            return _quote(tap.options[name])
        return self._read_written("args", tap.positions[name])

    def _has_equals_sign(self, tap: TapArguments, name: str) -> bool:
        """Whether the option and its value are one argument, as in `--db=path`."""
        return bool(self.entry["args"][tap.positions[name]] != tap.options[name])

    def _replace_value(self, key: str, written: str) -> TextEdit:
        return _replace(self._find(key).value, written)

    def _replace_in_same_quotes(self, old: TextRange, word: str) -> TextEdit:
        quote = self.text[old.start : self._skip_quote(old)]
        return _replace(old, f"{quote}{word}{quote}")

    def _rename(self, key: str, *, to: str) -> list[TextEdit]:
        return [self._replace_in_same_quotes(written, to) for written in self.layout.keys[*self.path, key]]

    def _add_header_prefix(self, table: str, name: str) -> list[TextEdit]:
        """The name itself is not written again, so that any escapes in it stay as they are."""
        return [_insert(self._skip_quote(key), HEADER_VARIABLE) for key in self.layout.keys[*self.path, table, name]]

    def _remove_header_prefix(self, name: str) -> list[TextEdit]:
        starts = map(self._skip_quote, self.layout.keys[*self.path, "env", name])
        return [TextEdit(start, start + len(HEADER_VARIABLE), "") for start in starts]

    def _skip_quote(self, written: TextRange) -> int:
        """Where a key or a string starts, after its opening quote if it has one."""
        return written.start + 1 if self.text[written.start] in "'\"" else written.start

    def _add_after(self, key: str, new_key: str, written_value: str) -> TextEdit:
        """Adds a member that is laid out like the one before it."""
        member = self._find(key)
        written_key = self.layout.keys[*self.path, key][-1]
        dotted_prefix = self.text[member.start : written_key.start]
        assignment = " = " if self.is_toml else ": "
        added = dotted_prefix + self._replace_in_same_quotes(written_key, new_key).text + assignment + written_value
        line_break = self._find_line_break_before(member)
        separator = "," + (line_break or " ") if member.is_bracketed else line_break
        return _insert(member.value.end, separator + added)

    def _remove(self, member: LayoutMember) -> list[TextEdit]:
        if not member.is_bracketed:
            return [TextEdit(member.start - len(self._find_line_break_before(member)), member.value.end, "")]
        if member.comma_before is not None and not self.text[member.comma_before + 1 : member.start].strip():
            return [TextEdit(member.comma_before, member.value.end, "")]
        # The member comes first, or after a comment that has to stay.
        edits = [TextEdit(member.start, member.value.end, "")]
        comma = member.comma_before if member.comma_after is None else member.comma_after
        if comma is not None:
            edits.append(TextEdit(comma, comma + 1, ""))
        return edits

    def _find_line_break_before(self, member: LayoutMember) -> str:
        """The line break and indentation before the member. Empty unless the member begins a line."""
        newline = self.text.rfind("\n", 0, member.start)
        found = re.search(r"\r?\n[ \t]*\Z", self.text[max(0, newline - 1) : member.start])
        return found[0] if found else ""


def _quote(word: str) -> str:
    """The word as a string that means the same in JSON and in TOML."""
    return json.dumps(word, ensure_ascii=False)


def _replace(old: TextRange, text: str) -> TextEdit:
    return TextEdit(old.start, old.end, text)


def _insert(position: int, text: str) -> TextEdit:
    return TextEdit(position, position, text)
