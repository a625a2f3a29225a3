"""Tool lists and tool definitions, each stored once by content."""

from collections.abc import Mapping
from hashlib import blake2b

import msgspec
from msgspec import Struct

from crux_local.catalog.definitions import Definition, ListedTool, Listing, Scope
from crux_local.catalog.digest import definition_digest
from crux_local.runs.diagnosis import Diagnosis
from crux_local.runs.spans import ListingRef
from crux_local.store.database import Connection
from crux_local.store.shared import IN_LIST, as_list, encode


class _Entry(Struct, array_like=True, omit_defaults=True):
    definition: str
    exposed_name: str
    hidden_by: str | None = None
    problem: Diagnosis | None = None


class _StoredListing(Struct):
    scope: Scope
    complete: bool
    entries: list[_Entry]


class PackedListing(Struct):
    ref: ListingRef
    json: bytes
    definitions: Mapping[str, bytes]


def _content_id(json: bytes) -> str:
    return blake2b(json, digest_size=12).hexdigest()


def pack(listing: Listing) -> PackedListing:
    definitions, entries, meanings = {}, [], []
    for tool in listing.tools:
        json = encode(tool.definition)
        definitions[definition_id := _content_id(json)] = json
        entries.append(_Entry(definition_id, tool.exposed_name, tool.hidden_by, tool.problem))
        problem = tool.problem and tool.problem.cause
        meanings.append(
            encode(
                [tool.definition.name, definition_digest(tool.definition), tool.exposed_name, tool.hidden_by, problem]
            )
        )
    json = encode(_StoredListing(listing.scope, listing.complete, entries))
    signature = _content_id(encode([listing.scope, listing.complete]) + b"".join(sorted(meanings)))
    return PackedListing(ListingRef(_content_id(json), signature, listing.scope, listing.complete), json, definitions)


def save(db: Connection, packed: PackedListing) -> None:
    if db.execute("INSERT OR IGNORE INTO listings VALUES (?, ?)", (packed.ref.id, packed.json)).rowcount:
        db.executemany("INSERT OR IGNORE INTO definitions VALUES (?, ?)", packed.definitions.items())


def load(db: Connection, listing_id: str, known: dict[str, Definition]) -> Listing:
    """`known` holds definitions already read, by id, and gains the others."""
    (json,) = db.execute("SELECT json FROM listings WHERE id = ?", (listing_id,)).fetchone()
    stored = msgspec.json.decode(json, type=_StoredListing)
    missing = as_list({entry.definition for entry in stored.entries} - known.keys())
    for definition_id, json in db.execute(f"SELECT id, json FROM definitions WHERE id {IN_LIST}", (missing,)):
        known[definition_id] = msgspec.json.decode(json, type=Definition)
    tools = (ListedTool(known[e.definition], e.exposed_name, e.hidden_by, e.problem) for e in stored.entries)
    return Listing(tuple(tools), stored.scope, stored.complete)
