"""Finds the JSON-RPC messages in one direction of a connection, whatever else is sent along with them."""

import json
import re
from collections.abc import Callable
from typing import Any

import msgspec

from crux_local import limits
from crux_local.surrogates import replace_lone_surrogates

Message = dict[str, Any]

# A decoded message takes several times its size in memory, so only the two ends of a longer message are read.
LONGEST_READ = 8 * limits.MIB
_END_BYTES = 512
_LONGEST_NOISE = 4000
_ID = rb'"id"\s*:\s*(-?\d{1,20}|"[^"\\]*")'
_VERSION = rb'"jsonrpc"\s*:\s*"2\.0"'
_METHOD = re.compile(rb'"method"\s*:\s*"([\w/]+)"')
_TOOL = re.compile(rb'"params"\s*:\s*\{\s*"name"\s*:\s*"([\w./:-]+)"')
# The message's own id is before the first inner object or after the last. An id anywhere else is not trusted.
_ID_AT_START = re.compile(rb"\s*\{[^{\[]*?" + _ID)
_ID_AT_END = re.compile(_ID + rb"\s*(?:,\s*" + _VERSION + rb"\s*)?\}\s*\Z")
_MESSAGE_START = re.compile(rb'\{\s*"(?:jsonrpc|result|id|method)"')
# This key marks a message of which only the id, the method and a tool's name are known.
UNREAD = "crux/unread"


class MessageReader:
    """Takes a stream in pieces of any size. `on_noise` gets the text that is no message."""

    def __init__(self, on_noise: Callable[[str], None] = lambda _: None) -> None:
        self._on_noise = on_noise
        self._line = bytearray()
        self._is_cut = False
        self._is_mid_line = False

    def skip(self) -> None:
        """Notes that some bytes were lost, so that the next bytes may be the rest of a line."""
        self._line.clear()
        self._is_cut = False
        self._is_mid_line = True

    def read(self, data: bytes) -> list[Message]:
        *endings, rest = data.split(b"\n")
        found = []
        for ending in endings:
            line = bytes(self._line) + ending if self._line else ending
            found += _read_ends(line) if self._is_cut else self._parse(line)
            self._line.clear()
            self._is_cut = False
            self._is_mid_line = False
        self._line += rest
        if len(self._line) > LONGEST_READ:
            del self._line[_END_BYTES:-_END_BYTES]
            self._is_cut = True
        return found

    def _parse(self, line: bytes) -> list[Message]:
        if not line.strip():
            return []
        if limits.has_too_many_values(line):
            return _read_ends(line)
        try:
            found = _decode_messages(line)
            if not found and not self._is_mid_line:
                # Text printed without a newline ends up in front of the next message.
                start = _MESSAGE_START.search(line, 1)
                found = _decode_messages(line[start.start() :]) if start else []
                noise = line[: start.start()] if start and found else line
                self._on_noise(noise[:_LONGEST_NOISE].decode(errors="replace"))
        except RecursionError:
            return _read_ends(line)
        return found


def _decode_messages(line: bytes) -> list[Message]:
    try:
        value = msgspec.json.decode(line)
    except ValueError:
        # Clients read what a strict parser refuses: half a surrogate pair, bad UTF-8, a number too large for a float.
        try:
            value = json.loads(replace_lone_surrogates(line).decode(errors="replace"))
        except ValueError:
            return []
    batch = value if isinstance(value, list) else [value]
    return [each for each in batch if isinstance(each, dict) and ("jsonrpc" in each or "method" in each)]


def _read_ends(line: bytes) -> list[Message]:
    """Finds the id, the method and the tool's name of a message that is too large or too deep to decode."""
    start = line[:_END_BYTES]
    end = line[-_END_BYTES:]
    id = _ID_AT_START.match(start) or _ID_AT_END.search(end)
    if id is None:
        return []
    text = id[1].decode(errors="replace")
    message: Message = {"id": text[1:-1] if text.startswith('"') else int(text), UNREAD: True}
    method = _METHOD.search(start[1:].partition(b"{")[0])
    if method:
        tool = _TOOL.search(start)
        message |= {"method": method[1].decode(), "params": {"name": tool[1].decode()} if tool else {}}
    return [message]
