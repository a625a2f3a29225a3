"""What a request brings for the Catalog apart from its spans: listings, discoveries, and tools that were called."""

from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from crux_local.catalog.definitions import Definition, ListedTool, Listing, Scope
from crux_local.catalog.discoveries import CalledTool, Discovery
from crux_local.ingest.redaction import ReportRedactor, safe_diagnosis
from crux_local.limits import LISTING_TOOLS, MIB, TooDeep, check_nesting
from crux_local.runs.spans import Fact, ListingRef
from crux_local.store import discoveries, inference, listings
from crux_local.store.database import Connection
from crux_local.store.listings import PackedListing

_LONGEST_CACHED_LISTING = 256 * 1024
_CACHED_CHARACTERS = 4 * MIB


@dataclass
class CatalogUpdates:
    """Most discoveries and called tools are derived from runs. These are the ones that no run gives."""

    listings: dict[str, PackedListing] = field(default_factory=dict)
    discoveries: list[Discovery] = field(default_factory=list)
    # Discoveries whose server is named only as Crux's Project Index spells it.
    discoveries_by_safe_id: list[Discovery] = field(default_factory=list)
    # The time of each tool's last call.
    called_tools: dict[CalledTool, int] = field(default_factory=dict)
    # The listings that an export has brought so far, by the ids that it gives them.
    exported_listings: dict[str, ListingRef | None] = field(default_factory=dict)

    def add_listing(self, listing: object) -> ListingRef | None:
        """Takes a `Listing` or its JSON. Returns None if it is neither, or is past a limit."""
        packed = None
        if isinstance(listing, Listing):
            packed = _pack(listing)
        elif isinstance(listing, str):
            packed = _recent_listings.pack_json(listing)
        if packed is None:
            return None
        self.listings[packed.ref.id] = packed
        return packed.ref

    def add_tools(self, fact: Fact, definitions: list[Definition], scope: Scope) -> None:
        """Adds a listing of tools that are exposed under their own names, and notes it on the fact."""
        tools = tuple(ListedTool(definition, definition.name) for definition in definitions)
        fact.listing = self.add_listing(Listing(tools, scope))
        if fact.listing:
            fact.names = tuple(definition.name for definition in definitions)

    def take_redacted(self, redactor: ReportRedactor) -> "CatalogUpdates":
        """Moves all that is to be stored into a new object, ready to be saved."""
        taken = CatalogUpdates(
            listings=self.listings,
            discoveries=[redactor.safe_discovery(each) for each in self.discoveries],
            discoveries_by_safe_id=[redactor.safe_discovery(each) for each in self.discoveries_by_safe_id],
            called_tools={redactor.safe_called_tool(tool): at for tool, at in self.called_tools.items()},
        )
        self.listings = {}
        self.discoveries = []
        self.discoveries_by_safe_id = []
        self.called_tools = {}
        return taken

    def extend(self, other: "CatalogUpdates") -> None:
        self.listings |= other.listings
        self.discoveries += other.discoveries
        self.discoveries_by_safe_id += other.discoveries_by_safe_id
        for tool, at in other.called_tools.items():
            self.called_tools[tool] = max(at, self.called_tools.get(tool, 0))

    def save(self, db: Connection) -> None:
        for packed in self.listings.values():
            listings.save(db, packed)
        resolved = [
            replace(each, server=discoveries.server_for_safe_id(db, each.server))
            for each in self.discoveries_by_safe_id
        ]
        found = [(discoveries.NO_RUN, each) for each in (*self.discoveries, *resolved)]
        called = {(discoveries.NO_RUN, tool): at for tool, at in self.called_tools.items()}
        if found or called:
            discoveries.save(db, found, called)
            inference.infer_servers(db)


def check_listing_nesting(listing: Listing) -> None:
    """Raises `TooDeep` if a schema is nested too deeply to be walked."""
    for tool in listing.tools:
        definition = tool.definition
        for part in (definition.input_schema, definition.output_schema, definition.annotations):
            check_nesting(part)


def _pack(listing: Listing) -> PackedListing | None:
    if len(listing.tools) > LISTING_TOOLS:
        return None
    tools = [replace(tool, problem=safe_diagnosis(tool.problem)) if tool.problem else tool for tool in listing.tools]
    return listings.pack(replace(listing, tools=tuple(tools)))


def _pack_json(json: str) -> PackedListing | None:
    try:
        listing = msgspec.json.decode(json, type=Listing)
        check_listing_nesting(listing)
    except (ValueError, RecursionError, TooDeep):
        return None
    return _pack(listing)


class _ListingCache:
    """Every invocation of a prompt sends the same listings again, and packing one takes as long as a hundred spans.

    The cache is bounded by the listings' size and not by their number, since an app can have hundreds of servers.
    """

    def __init__(self) -> None:
        self._packed: dict[str, PackedListing] = {}
        self._characters = 0

    def pack_json(self, json: str) -> PackedListing | None:
        if len(json) > _LONGEST_CACHED_LISTING:
            return _pack_json(json)
        packed = self._packed.get(json)
        if packed is None:
            packed = _pack_json(json)
            if packed is not None:
                self._add(json, packed)
        return packed

    def _add(self, json: str, packed: PackedListing) -> None:
        if self._characters + len(json) > _CACHED_CHARACTERS:
            self._packed = {}
            self._characters = 0
        self._packed[json] = packed
        self._characters += len(json)


_recent_listings = _ListingCache()
