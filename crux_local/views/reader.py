"""A connection for reading, and what has been worked out from it so far. For one thread at a time."""

import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, TypeVar

from crux_local.runs.run import SILENCE_NS, assemble
from crux_local.runs.spans import REPORTED, server_name
from crux_local.store import catalog_queries, listings, run_queries, spans
from crux_local.store.database import explained, open_for_reading, transaction
from crux_local.store.run_queries import RunRow
from crux_local.views.authorship import Authorship
from crux_local.views.common import NotFound, RunLink
from crux_local.views.run_index import RunIndex

T = TypeVar("T")
_REMEMBERED = 30_000


class Reader:
    def __init__(self, path: Path, authorship: Callable[[], Authorship] = Authorship) -> None:
        self.path = path
        self.db = open_for_reading(path)
        self._authorship = authorship
        self.authorship = Authorship()
        self._revisions: dict[str, int] | None = None
        self._by_server: dict[tuple[str, Hashable], tuple[Hashable, Any]] = {}
        self._once: dict[Hashable, Any] = {}
        # Stored once and never changed, so safe to keep.
        self.outline = lru_cache(1024)(partial(listings.outline, self.db))
        self.outcome = lru_cache(8192)(partial(catalog_queries.outcome, self.db))
        # The run on the page, and the few that answered its requests for approval.
        self._assembled = lru_cache(4)(self._assemble)

    def close(self) -> None:
        self.db.close()

    @contextmanager
    def snapshot(self) -> Iterator["Reader"]:
        """Everything read inside sees the database at one moment."""
        self._revisions, self.authorship = None, self._authorship()
        with explained(self.path), transaction(self.db, "DEFERRED"):
            yield self

    def run_index(self, row: RunRow) -> RunIndex:
        is_silent = row.ended < time.time_ns() - SILENCE_NS
        return self._assembled(row.n, row.revision, is_silent)

    def _assemble(self, n: int, _revision: int, is_silent: bool) -> RunIndex:
        return RunIndex(assemble(spans.heads(self.db, n), is_silent=is_silent))

    def run_links(self, numbers: list[int]) -> dict[int, RunLink]:
        return {n: RunLink.of(row) for n, row in run_queries.by_numbers(self.db, numbers).items()}

    @property
    def revisions(self) -> dict[str, int]:
        if self._revisions is None:
            self._revisions = catalog_queries.revisions(self.db)
        return self._revisions

    def servers(self) -> list[str]:
        return sorted(
            self.revisions.keys() | self.authorship.declarations.keys(), key=lambda key: (server_name(key), key)
        )

    def knows(self, server: str) -> bool:
        return server in self.revisions or server in self.authorship.declarations

    def public_id(self, server: str) -> str:
        """A self-reported name stands for its server only while no author has taken it."""
        name = server_name(server)
        return server if name != server and self.knows(name) else name

    def server_key(self, public_id: str) -> str:
        for key in (public_id, REPORTED + public_id):
            if self.knows(key):
                return key
        raise NotFound(f"there is no server {public_id!r} in the Catalog")

    def remembered(self, server: str, what: Hashable, work_out: Callable[[], T]) -> T:
        """Kept until the server's evidence, or what its author wrote, changes."""
        basis = (self.revisions.get(server), self.authorship.declarations.get(server))
        kept = self._by_server.get((server, what))
        if kept is None or kept[0] != basis:
            kept = self._by_server[server, what] = (basis, work_out())
        result: T = kept[1]
        return result

    def worked_out_once(self, key: Hashable, work_out: Callable[[], T]) -> T:
        """For what depends only on content that never changes."""
        if key not in self._once:
            if len(self._once) > _REMEMBERED:
                self._once.clear()
            self._once[key] = work_out()
        result: T = self._once[key]
        return result
