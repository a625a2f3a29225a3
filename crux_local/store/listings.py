"""Listings and tool definitions, each stored once by content."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from hashlib import blake2b

import msgspec
from msgspec import Struct

from crux_local.catalog.definitions import Definition, ListedTool, Listing, ListingEntry, Scope, StoredListing
from crux_local.catalog.digest import entry_digest
from crux_local.runs.spans import ListingRef
from crux_local.store.database import Connection
from crux_local.store.sql import IN_LIST, encode, json_list


class PackedListing(Struct):
    """A listing that is ready to be written: its own JSON, and that of its definitions by their ids."""

    ref: ListingRef
    json: bytes
    definitions: Mapping[str, bytes]


def _content_id(json: bytes) -> str:
    return blake2b(json, digest_size=12).hexdigest()


def pack(listing: Listing) -> PackedListing:
    definitions = {}
    entries = []
    for tool in listing.tools:
        definition = tool.definition.without_credentials()
        definition_json = encode(definition)
        definition_id = _content_id(definition_json)
        definitions[definition_id] = definition_json
        entry = ListingEntry(
            remote=definition.name,
            name=tool.exposed_name,
            definition=definition_id,
            digest=entry_digest(definition),
            token_cost=definition.token_cost(tool.exposed_name),
            has_schema=definition.input_schema is not None,
            hidden_by=tool.hidden_by,
            problem=tool.problem,
        )
        entries.append(entry)
    json = encode(StoredListing(listing.scope, listing.complete, entries))
    ref = ListingRef(_content_id(json), _signature(listing, entries), listing.scope, listing.complete)
    return PackedListing(ref, json, definitions)


def _signature(listing: Listing, entries: list[ListingEntry]) -> str:
    """Equal for listings that differ only in the order of their tools, or in noise inside a definition."""
    tools = [
        encode([entry.remote, entry.name, entry.digest, entry.hidden_by, entry.problem and entry.problem.cause])
        for entry in entries
    ]
    return _content_id(encode([listing.scope, listing.complete]) + b"".join(sorted(tools)))


def save(db: Connection, packed: PackedListing) -> None:
    inserted = db.execute("INSERT OR IGNORE INTO listings VALUES (?, ?)", (packed.ref.id, packed.json.decode()))
    if inserted.rowcount:
        rows = [(definition_id, json.decode()) for definition_id, json in packed.definitions.items()]
        db.executemany("INSERT OR IGNORE INTO definitions VALUES (?, ?)", rows)


class _UndecodedListing(Struct):
    scope: Scope
    complete: bool
    entries: list[msgspec.Raw]


_decode_listing = msgspec.json.Decoder(_UndecodedListing).decode
# A server's listings differ in a few entries, so they share the objects of the rest.
_decode_entry = lru_cache(20_000)(msgspec.json.Decoder(ListingEntry).decode)


def read_entries(db: Connection, listing_id: str) -> StoredListing:
    """Reads a listing whose entries have only the ids of their definitions."""
    (json,) = db.execute("SELECT json FROM listings WHERE id = ?", (listing_id,)).fetchone()
    stored = _decode_listing(json)
    return StoredListing(stored.scope, stored.complete, [_decode_entry(bytes(each)) for each in stored.entries])


def definitions(db: Connection, ids: Iterable[str]) -> dict[str, Definition]:
    rows = db.execute(f"SELECT id, json FROM definitions WHERE id {IN_LIST}", (json_list(ids),))
    return {definition_id: msgspec.json.decode(json, type=Definition) for definition_id, json in rows}


def read_with_definitions(db: Connection, listing_id: str) -> Listing:
    stored = read_entries(db, listing_id)
    by_id = definitions(db, (entry.definition for entry in stored.entries))
    tools = [ListedTool(by_id[each.definition], each.name, each.hidden_by, each.problem) for each in stored.entries]
    return Listing(tuple(tools), stored.scope, stored.complete)
