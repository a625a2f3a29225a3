"""The stated limits. Input past one is refused by name."""

from typing import Any

from crux_local.errors import CruxError

MIB = 1024 * 1024
REQUEST_BYTES = 64 * MIB
MCP_MESSAGE_BYTES = 64 * MIB
BINARY_PART_BYTES = 20 * MIB
NESTING = 128
LISTING_PAGES = 64
LISTING_TOOLS = 10_000
REJECTED_SPANS = 100_000


class TooDeep(CruxError):
    def __init__(self) -> None:
        super().__init__(f"nested deeper than the limit of {NESTING} levels")


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(NESTING + 1):
        containers = [each for each in level if type(each) in (dict, list)]
        if not containers:
            return False
        level = [child for each in containers for child in (each.values() if type(each) is dict else each)]
    return True


def check_nesting(value: Any) -> None:
    """Raise `TooDeep` unless recursive code can safely walk this JSON value."""
    if is_too_deep(value):
        raise TooDeep
