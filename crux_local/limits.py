"""The limits that docs/reference.md states, and the checks of JSON against them. A refusal names the limit."""

from typing import Any

from crux_local.errors import CruxError

MIB = 1024 * 1024
MCP_MESSAGE_BYTES = 64 * MIB
BINARY_PART_BYTES = 20 * MIB
NESTING = 128
LISTING_PAGES = 64
LISTING_TOOLS = 10_000

# The limits on one request. Its size says little about its cost, since two bytes can decode into a hundred.
REQUEST_BYTES = 64 * MIB
REQUEST_SPANS = 1_000_000
# The spans of one run in a request, since a run is assembled in memory. A step takes more, and counts as two spans.
# Four warnings count as one.
REQUEST_RUN_SPANS = 100_000
REQUEST_RESOURCES = 100_000
REQUEST_SCOPES = 100_000
REQUEST_RECORDS = 100_000
REJECTED_SPANS = 100_000

# The limits on one span or record. Python needs four bytes for every character of a text that has one emoji in it.
SPAN_BYTES = 16 * MIB
SPAN_ATTRIBUTES = 50_000
SPAN_EVENTS = 50_000
SPAN_LINKS = 10_000
# The values of a span's attributes, with all that their arrays and maps hold.
SPAN_VALUES = 120_000
RESOURCE_BYTES = 2 * MIB

# The values of the JSON in one attribute's text.
JSON_VALUES = 200_000
# The values in one Project Index update.
UPDATE_VALUES = 500_000
# The different words of one run that a search can find.
SEARCHED_WORDS = 500_000

_SCANNED_BYTES = 64 * 1024


class TooDeep(CruxError):
    def __init__(self) -> None:
        super().__init__(f"nested deeper than the limit of {NESTING} levels")


def is_too_deep(value: Any) -> bool:
    """Goes down a level at a time, since recursion is what a deep value would break."""
    level = [value]
    for _ in range(NESTING + 1):
        children: list[Any] = []
        has_containers = False
        for each in level:
            if type(each) is dict:
                children += each.values()
                has_containers = True
            elif type(each) is list:
                children += each
                has_containers = True
        if not has_containers:
            return False
        level = children
    return True


def check_nesting(value: Any) -> None:
    """Raises `TooDeep` unless recursive code can safely walk this JSON value."""
    if is_too_deep(value):
        raise TooDeep


def has_too_many_values(json: str | bytes | memoryview, limit: int = JSON_VALUES) -> bool:
    """Counts without building anything. Parsed, JSON such as `[[],[]]` takes over twenty times its size."""
    if len(json) < 2 * limit:
        return False
    structure = _without_strings(json.encode(errors="replace") if isinstance(json, str) else bytes(json))
    # Every value but the outermost follows a comma, or the opening bracket of something that is not empty.
    empty = structure.count(b"[]") + structure.count(b"{}")
    return 1 + structure.count(b",") + structure.count(b"[") + structure.count(b"{") - empty > limit


def _without_strings(json: bytes) -> bytearray:
    """JSON without its white space, and with a zero in place of each string."""
    json = json.replace(rb"\\", b"").replace(rb"\"", b"")
    structure = bytearray()
    in_string = False
    # Splitting all of it at once would make an object for each of millions of strings.
    for start in range(0, len(json), _SCANNED_BYTES):
        parts = json[start : start + _SCANNED_BYTES].split(b'"')
        outside = parts[1::2] if in_string else parts[::2]
        structure += b"0".join(outside).translate(None, b" \t\r\n")
        if len(parts) % 2 == 0:
            in_string = not in_string
        if in_string:
            structure += b"0"
    return structure
