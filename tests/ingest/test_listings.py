"""A listing that comes again with every run is packed only once."""

import msgspec

from crux_local.catalog.definitions import Listing
from crux_local.ingest import catalog_updates
from crux_local.ingest.catalog_updates import CatalogUpdates
from tests.support.crux_runs import listed_tools, tool


def pack_each(names):
    updates = CatalogUpdates()
    for name in names:
        updates.add_listing(msgspec.json.encode(Listing(listed_tools([tool(name)]))).decode())
    return list(updates.listings.values())


def test_the_listings_of_hundreds_of_servers_are_all_cached(monkeypatch):
    monkeypatch.setattr(catalog_updates, "_recent_listings", catalog_updates._ListingCache())
    names = [f"tool_{n}" for n in range(300)]
    first, second = pack_each(names), pack_each(names)
    assert len(first) == 300
    assert list(map(id, first)) == list(map(id, second))


def test_a_full_cache_is_emptied_and_gives_the_same_result(monkeypatch):
    monkeypatch.setattr(catalog_updates, "_recent_listings", catalog_updates._ListingCache())
    monkeypatch.setattr(catalog_updates, "_CACHED_CHARACTERS", 1000)
    names = [f"tool_{n}" for n in range(30)]
    first, second = pack_each(names), pack_each(names)
    assert first == second
    assert first[0] is not second[0]
