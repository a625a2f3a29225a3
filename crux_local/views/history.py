"""Reads a server's history from the database, and keeps it up without reading it all again."""

from operator import attrgetter

from msgspec.structs import replace

from crux_local.catalog.definitions import ListingEntry
from crux_local.catalog.discoveries import (
    INDEX_UPDATE_PREFIX,
    DiscoveryOutcome,
    IndexedListing,
    ResolvedDiscovery,
    ResolvedOutcome,
    ToolNames,
)
from crux_local.catalog.history import DefinitionParts, ServerHistory, build_history
from crux_local.store import discoveries, listings
from crux_local.views.reader import Reader

# The latest discoveries are read again each time, since their runs may still be arriving. The timeline draws on them.
_RECENT = 200


class _Loader:
    """A server can have any number of discoveries, of which nearly all repeat an earlier one.

    The older ones are remembered without their repeats, for as long as their rows stay the same.
    """

    def __init__(self, reader: Reader, server: str) -> None:
        self._reader, self._server = reader, server
        self._revision: int | None = None
        self._history = ServerHistory(discoveries=[], changes=[], versions={}, dropped={}, settled={}, not_listed_to={})
        self._listed: dict[str, IndexedListing] = {}
        self._findings: dict[tuple[int, int], ResolvedOutcome] = {}
        self._start_again()

    def _start_again(self) -> None:
        self._older: list[ResolvedDiscovery] = []
        self._older_until = -1
        self._checksum: tuple[int, ...] | None = None
        self._taking_turns: set[frozenset[ToolNames]] = set()
        # For each list fingerprint, an outcome that has its list.
        self._lists: dict[str, int] = {}

    def history(self) -> ServerHistory:
        revision = self._reader.revisions.get(self._server)
        if revision != self._revision:
            self._history = self._load()
            self._revision = revision
        return self._history

    def _load(self) -> ServerHistory:
        db = self._reader.db
        if self._checksum != discoveries.checksum(db, self._server, self._older_until):
            self._start_again()
        newer = self._read_newer()
        # A fingerprint names a list whenever that list was reported, even afterwards.
        if any(each.listed is None and each.outcome.fingerprint in self._lists for each in self._older):
            self._start_again()
            newer = self._read_newer()
        elif self._only_repeats(newer):
            return replace(self._history, discoveries=self._older + newer)

        history = build_history(self._server, self._older + newer, self._parts_of, self._taking_turns)
        if len(newer) > _RECENT:
            self._older_until = newer[-_RECENT].at - 1
        self._older = [each for each in history.discoveries if each.at <= self._older_until]
        self._checksum = discoveries.checksum(db, self._server, self._older_until)
        recent = [each for each in newer if each.at > self._older_until]
        return replace(history, discoveries=self._older + recent)

    def _only_repeats(self, newer: list[ResolvedDiscovery]) -> bool:
        """Whether the history stands as it is, which is so after nearly every run."""
        known, settled = self._history.discoveries[len(self._older) :], self._history.settled
        if not self._older or len(newer) > 2 * _RECENT:
            return False
        differing = set(known).symmetric_difference(newer)
        return all(each.resolved in settled and each.at > settled[each.resolved] for each in differing)

    def _read_newer(self) -> list[ResolvedDiscovery]:
        rows = discoveries.discoveries_after(self._reader.db, self._server, self._older_until)
        numbers = sorted({n for _, _, n, _ in rows})
        for n in numbers:
            self._note_list(n)
        list_of = {n: self._list_of(n) for n in numbers}
        # Crux reports an attempt twice. Its spans know the run and the prompt, and its index update has the tools.
        updates = {
            attempt.removeprefix(INDEX_UPDATE_PREFIX): (at, n)
            for at, attempt, n, _ in rows
            if attempt.startswith(INDEX_UPDATE_PREFIX)
        }
        traced = {attempt for _, attempt, _, _ in rows if attempt in updates}
        observations = []
        for at, attempt, n, run in rows:
            if attempt in traced:
                updated_at, with_list = updates[attempt]
                observations.append(self._observation(min(at, updated_at), attempt, run, (n, with_list)))
            elif not traced or attempt.removeprefix(INDEX_UPDATE_PREFIX) not in traced:
                observations.append(self._observation(at, attempt, run, (n, list_of[n])))
        if traced:
            observations.sort(key=attrgetter("at", "attempt"))
        return observations

    def _note_list(self, n: int) -> None:
        outcome = self._reader.outcome(n)
        if not outcome.fingerprint or not outcome.listing or not outcome.listing.complete:
            return
        if outcome.listing.scope == "selection" or outcome.fingerprint not in self._lists:
            self._lists[outcome.fingerprint] = n

    def _list_of(self, n: int) -> int:
        outcome = self._reader.outcome(n)
        return n if outcome.listing else self._lists.get(outcome.fingerprint or "", n)

    def _observation(self, at: int, attempt: str, run: int, key: tuple[int, int]) -> ResolvedDiscovery:
        """`key` has the numbers of its own outcome, and of the one that has its list."""
        if key not in self._findings:
            self._findings[key] = ResolvedOutcome.from_outcome(*self._join(*map(self._reader.outcome, key)))
        return ResolvedDiscovery(at, attempt, run, self._findings[key])

    def _join(
        self, outcome: DiscoveryOutcome, with_list: DiscoveryOutcome
    ) -> tuple[DiscoveryOutcome, IndexedListing | None]:
        if outcome.listing:
            return outcome, self._listed_by_id(outcome.listing.id)
        if outcome.kind == "failed" or with_list.listing is None:
            return outcome, None
        listed = self._listed_by_id(with_list.listing.id)
        joined = replace(outcome, listing=with_list.listing)
        return joined, listed if listed.scope == "selection" else listed.exposed_only()

    def _listed_by_id(self, id: str) -> IndexedListing:
        if id not in self._listed:
            self._listed[id] = IndexedListing.from_stored(self._reader.outline(id))
        return self._listed[id]

    def _parts_of(self, entry: ListingEntry) -> DefinitionParts:
        def work_out() -> DefinitionParts:
            return DefinitionParts.from_definition(
                listings.definitions(self._reader.db, [entry.definition])[entry.definition], entry.digest
            )

        return self._reader.worked_out_once(("parts", entry.definition), work_out)


def read_history(reader: Reader, server: str) -> ServerHistory:
    return reader.kept(server, "history", lambda: _Loader(reader, server)).history()
