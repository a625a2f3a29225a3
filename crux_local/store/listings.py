"""Tool lists and tool definitions, each stored once by content."""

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
    ref: ListingRef
    json: bytes
    definitions: Mapping[str, bytes]


def _content_id(json: bytes) -> str:
    return blake2b(json, digest_size=12).hexdigest()


def pack(listing: Listing) -> PackedListing:
    definitions, entries = {}, []
    for tool in listing.tools:
        definition = tool.definition.without_credentials()
        json = encode(definition)
        definitions[definition_id := _content_id(json)] = json
        entries.append(ListingEntry(
            definition.name, tool.exposed_name, definition_id, entry_digest(definition),
            definition.token_cost(tool.exposed_name), definition.input_schema is not None, tool.hidden_by, tool.problem,
        ))  # fmt: skip
    json = encode(StoredListing(listing.scope, listing.complete, entries))
    meanings = sorted(encode([e.remote, e.name, e.digest, e.hidden_by, e.problem and e.problem.cause]) for e in entries)
    signature = _content_id(encode([listing.scope, listing.complete]) + b"".join(meanings))
    return PackedListing(ListingRef(_content_id(json), signature, listing.scope, listing.complete), json, definitions)


def save(db: Connection, packed: PackedListing) -> None:
    if db.execute("INSERT OR IGNORE INTO listings VALUES (?, ?)", (packed.ref.id, packed.json.decode())).rowcount:
        rows = [(id, json.decode()) for id, json in packed.definitions.items()]
        db.executemany("INSERT OR IGNORE INTO definitions VALUES (?, ?)", rows)


class _StoredOutline(Struct):
    scope: Scope
    complete: bool
    entries: list[msgspec.Raw]


_decode_outline = msgspec.json.Decoder(_StoredOutline).decode
# A server's listings differ in a few entries, so they share the rest.
_entry = lru_cache(20_000)(msgspec.json.Decoder(ListingEntry).decode)


def outline(db: Connection, listing_id: str) -> StoredListing:
    (json,) = db.execute("SELECT json FROM listings WHERE id = ?", (listing_id,)).fetchone()
    stored = _decode_outline(json)
    return StoredListing(stored.scope, stored.complete, [_entry(bytes(each)) for each in stored.entries])


def definitions(db: Connection, ids: Iterable[str]) -> dict[str, Definition]:
    rows = db.execute(f"SELECT id, json FROM definitions WHERE id {IN_LIST}", (json_list(ids),))
    return {definition_id: msgspec.json.decode(json, type=Definition) for definition_id, json in rows}


def whole(db: Connection, listing_id: str) -> Listing:
    found = outline(db, listing_id)
    known = definitions(db, (entry.definition for entry in found.entries))
    tools = (ListedTool(known[e.definition], e.name, e.hidden_by, e.problem) for e in found.entries)
    return Listing(tuple(tools), found.scope, found.complete)
