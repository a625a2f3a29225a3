"""Tools for reading attributes, which can be of any type whatever their key."""

from functools import lru_cache
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from crux_local.catalog.definitions import Listing
from crux_local.catalog.discoveries import CalledTool, Discovery
from crux_local.ingest.redaction import safe_diagnosis
from crux_local.limits import LISTING_TOOLS, TooDeep, check_nesting, has_too_many_values
from crux_local.runs.spans import ListingRef
from crux_local.store.listings import PackedListing, pack

T = TypeVar("T")

_LONGEST_REMEMBERED_LISTING = 256 * 1024


def text(value: object) -> str | None:
    return value if type(value) is str and value else None


def integer(value: object) -> int | None:
    if type(value) is int:
        return value if -(2**53) < value < 2**53 else None
    if type(value) is str and len(value) < 16 and value.isascii() and value.removeprefix("-").isdigit():
        return int(value)
    return None


def parsed(value: object, kind: type[T]) -> T | None:
    """JSON of the given type, or None if it is anything else, such as JSON that was cut short."""
    if isinstance(value, str) and has_too_many_values(value):
        return None
    try:
        decoded = msgspec.json.decode(value) if isinstance(value, str) else value
        check_nesting([*decoded.values()] if isinstance(decoded, dict) else decoded)
        return msgspec.convert(decoded, kind)
    except (ValueError, RecursionError, TooDeep):
        return None


def _pack(listing: Listing) -> PackedListing | None:
    if len(listing.tools) > LISTING_TOOLS:
        return None
    tools = tuple(replace(t, problem=safe_diagnosis(t.problem)) if t.problem else t for t in listing.tools)
    return pack(replace(listing, tools=tools))


def _pack_json(json: str) -> PackedListing | None:
    try:
        listing = msgspec.json.decode(json, type=Listing)
        for tool in listing.tools:
            for part in (tool.definition.input_schema, tool.definition.output_schema, tool.definition.annotations):
                check_nesting(part)
    except (ValueError, RecursionError, TooDeep):
        return None
    return _pack(listing)


# Every invocation of a prompt sends the same list again.
_pack_json_cached = lru_cache(maxsize=32)(_pack_json)


class Findings:
    """What spans carried for the Catalog, to be stored beside them."""

    def __init__(self) -> None:
        self.listings: dict[str, PackedListing] = {}
        self.discoveries: list[Discovery] = []
        self.called_tools: dict[CalledTool, int] = {}
        # The listings that an export has brought so far, by the ids that it gives them.
        self.exported_listings: dict[str, ListingRef | None] = {}

    def add_listing(self, listing: Any) -> ListingRef | None:
        """Takes a `Listing`, or its JSON."""
        packed = None
        if isinstance(listing, Listing):
            packed = _pack(listing)
        elif isinstance(listing, str):
            packed = _pack_json_cached(listing) if len(listing) <= _LONGEST_REMEMBERED_LISTING else _pack_json(listing)
        if packed is None:
            return None
        self.listings[packed.ref.id] = packed
        return packed.ref
