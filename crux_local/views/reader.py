"""The reader, through which every view reads the database and caches what it has worked out."""

import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import closing, contextmanager
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from msgspec import Struct

from crux_local.catalog.definitions import Definition
from crux_local.errors import NotFound
from crux_local.runs.run import SILENCE_NS, RunStatus, assemble
from crux_local.runs.spans import REPORTED, server_name
from crux_local.store import discoveries, listings, reports, run_queries, search_index
from crux_local.store.changes import StoredDiff
from crux_local.store.database import Connection, explain_sqlite_errors, open_for_reading, transaction
from crux_local.store.run_queries import RunRow
from crux_local.units import to_datetime
from crux_local.views.declarations import ProjectDeclarations
from crux_local.views.run_index import RunIndex

T = TypeVar("T")
_MOST_CACHED_BY_CONTENT = 30_000
_NO_PROJECT = ProjectDeclarations()


class RunLink(Struct):
    """What a page needs to link to a run."""

    id: str
    name: str
    status: RunStatus
    started_at: datetime

    @classmethod
    def from_row(cls, row: RunRow) -> "RunLink":
        return cls(row.id, row.name, row.status, to_datetime(row.started))


class Reader:
    """Reads one database. Only one thread at a time may use a reader, and only inside `snapshot`."""

    def __init__(self, path: Path, declared: Callable[[], ProjectDeclarations] = lambda: _NO_PROJECT) -> None:
        self.path = path
        self._db: Connection | None = None
        # Which database was read last, and how many commits it had then.
        self._last_read = ("", 0)
        self._read_declared = declared
        self.declared = _NO_PROJECT
        self._revisions: dict[str, int] | None = None
        self._by_revision: dict[tuple[str, Hashable], tuple[object, Any]] = {}
        self._by_database: dict[tuple[str, str], Any] = {}
        # The diffs that were worked out, by server and key. A reader cannot write, so `crux local` stores them.
        self.unsaved_diffs: dict[tuple[str, str], StoredDiff] = {}
        self._by_content: dict[Hashable, Any] = {}
        # Listings and outcomes are stored once and never changed, so they are safe to cache.
        self.listing = lru_cache(1024)(lambda listing_id: listings.read_entries(self.db, listing_id))
        self.outcome = lru_cache(8192)(lambda n: discoveries.outcome(self.db, n))
        # The run on the page, and the few that answered its requests for approval.
        self._assembled = lru_cache(4)(self._assemble)

    @property
    def db(self) -> Connection:
        if self._db is None:
            self._db = open_for_reading(self.path)
        return self._db

    def close(self) -> None:
        if self._db is not None:
            self._db.close()
            self._db = None

    @contextmanager
    def snapshot(self) -> Iterator["Reader"]:
        """Everything read inside sees the database at one moment.

        The file is open only that long, so one that was since made, deleted or replaced is read as it is now.
        """
        self._revisions = None
        declared = self._read_declared()
        if declared is not self.declared:
            self.declared = declared
            self._by_revision.clear()
        with closing(self), explain_sqlite_errors(self.path), transaction(self.db, "DEFERRED"):
            self._forget_if_replaced()
            yield self

    def update_search_index(self, must_stop: Callable[[], bool] = lambda: False) -> bool:
        """Call this first in a snapshot, since it begins the snapshot again. Returns False if it was stopped."""
        if not search_index.is_behind(self.db):
            return True
        self.db.rollback()
        is_done = search_index.catch_up(self.path, must_stop)
        self.db.execute("BEGIN")
        return is_done

    def _forget_if_replaced(self) -> None:
        last_id, last_commits = self._last_read
        database_id, commits = run_queries.identity(self.db)
        self._last_read = (database_id, commits)
        if database_id != last_id or commits < last_commits:
            self._by_revision.clear()
            self._by_database.clear()
            self.outcome.cache_clear()
            self._assembled.cache_clear()

    def run_index(self, row: RunRow) -> RunIndex:
        is_silent = row.ended < time.time_ns() - SILENCE_NS
        return self._assembled(row.n, row.revision, is_silent)

    def _assemble(self, n: int, _revision: int, is_silent: bool) -> RunIndex:
        return RunIndex(assemble(reports.spans_of_run(self.db, n), is_silent=is_silent))

    def definition(self, id: str) -> Definition:
        return listings.definitions(self.db, [id])[id]

    def fingerprints(self, definition_id: str) -> tuple[str | None, str | None]:
        """The fingerprints of the definition's input schema and of its output schema."""
        return self.cache_by_content(definition_id, lambda: self.definition(definition_id).fingerprints())

    def input_fingerprint(self, definition_id: str) -> str | None:
        return self.fingerprints(definition_id)[0]

    def run_links(self, numbers: list[int]) -> dict[int, RunLink]:
        return {n: RunLink.from_row(row) for n, row in run_queries.by_numbers(self.db, numbers).items()}

    @property
    def revisions(self) -> dict[str, int]:
        """For each server in the database, a number that changes with its discoveries and calls."""
        if self._revisions is None:
            self._revisions = discoveries.revisions(self.db)
        return self._revisions

    def servers(self) -> list[str]:
        """The key of each server that is in the database or is declared. A self-reported name has a prefix here."""
        keys = self.revisions.keys() | self.declared.by_server.keys()
        return sorted(keys, key=lambda key: (server_name(key), key))

    def knows(self, server: str) -> bool:
        return server in self.revisions or server in self.declared.by_server

    def public_id(self, server: str) -> str:
        """A self-reported name stands for its server only while no author has taken it."""
        name = server_name(server)
        return server if name != server and self.knows(name) else name

    def server_key(self, public_id: str) -> str:
        for key in (public_id, REPORTED + public_id):
            if self.knows(key):
                return key
        raise NotFound(f"there is no server {public_id!r} in the Catalog")

    def cache_for_server(self, server: str, what: Hashable, compute: Callable[[], T], basis: object = None) -> T:
        """Caches a value until the project's files or `basis` change. The default basis is the server's revision."""
        if basis is None:
            basis = self.revisions.get(server)
        cached = self._by_revision.get((server, what))
        if cached is None or cached[0] != basis:
            cached = (basis, compute())
            self._by_revision[server, what] = cached
        result: T = cached[1]
        return result

    def cache_for_database(self, server: str, what: str, make: Callable[[], T]) -> T:
        """Caches an object that keeps itself up to date, for as long as the database is the same one."""
        if (server, what) not in self._by_database:
            self._by_database[server, what] = make()
        result: T = self._by_database[server, what]
        return result

    def cache_by_content(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Caches a value that depends only on its key."""
        if key not in self._by_content:
            if len(self._by_content) > _MOST_CACHED_BY_CONTENT:
                self._by_content.clear()
            self._by_content[key] = compute()
        result: T = self._by_content[key]
        return result
