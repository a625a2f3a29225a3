"""Reads a server's history from the database, and keeps it up to date without reading it all again."""

from bisect import bisect_left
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
from crux_local.store import discoveries
from crux_local.views.reader import Reader

# The latest discoveries are read again each time, since their runs may still be arriving. The timeline draws on them.
_RECENT = 200


def read_history(reader: Reader, server: str) -> ServerHistory:
    return reader.cache_for_database(server, "history", lambda: _HistoryLoader(reader, server)).history()


def find_last_listed(history: ServerHistory, remote: str, before: int | None) -> int | None:
    """When a discovery last listed the tool, before the given time if there is one."""
    end = len(history.discoveries)
    if before is not None:
        end = bisect_left(history.discoveries, before, key=attrgetter("at"))
    for place in reversed(range(end)):
        discovery = history.discoveries[place]
        if discovery.comparable is not None and remote in discovery.comparable.names:
            return discovery.at
    return None


class _HistoryLoader:
    """A server can have any number of discoveries, of which nearly all repeat an earlier one.

    The older discoveries are remembered without their repeats, for as long as their rows stay the same. An outcome is
    known here by its number in the store.
    """

    def __init__(self, reader: Reader, server: str) -> None:
        self._reader = reader
        self._server = server
        self._revision: int | None = None
        self._history = ServerHistory(discoveries=[], changes=[], versions={}, dropped={}, settled={}, not_listed_to={})
        # Discoveries that found the same share one object, by which they are then compared.
        self._listings: dict[str, IndexedListing] = {}
        self._outcomes: dict[tuple[int, int], ResolvedOutcome] = {}
        self._forget_older()

    def _forget_older(self) -> None:
        self._older: list[ResolvedDiscovery] = []
        self._older_until = -1
        self._older_checksum: tuple[int, ...] | None = None
        # `SelectionTracker` keeps here the pairs of selections that it has seen to alternate.
        self._taking_turns: set[frozenset[ToolNames]] = set()
        # For each list fingerprint, an outcome that has the listing.
        self._outcome_by_fingerprint: dict[str, int] = {}

    def history(self) -> ServerHistory:
        revision = self._reader.revisions.get(self._server)
        if revision != self._revision:
            self._history = self._load()
            self._revision = revision
        return self._history

    def _load(self) -> ServerHistory:
        db = self._reader.db
        if self._older_checksum != discoveries.checksum(db, self._server, self._older_until):
            self._forget_older()
        newer = self._read_newer()
        # A fingerprint stands for its listing whenever that listing was reported, even afterwards.
        if any(
            each.listed is None and each.outcome.fingerprint in self._outcome_by_fingerprint for each in self._older
        ):
            self._forget_older()
            newer = self._read_newer()
        elif self._has_only_repeats(newer):
            return replace(self._history, discoveries=self._older + newer)

        history = build_history(self._server, self._older + newer, self._read_parts, self._taking_turns)
        if len(newer) > _RECENT:
            self._older_until = newer[-_RECENT].at - 1
        self._older = [discovery for discovery in history.discoveries if discovery.at <= self._older_until]
        self._older_checksum = discoveries.checksum(db, self._server, self._older_until)
        recent = [discovery for discovery in newer if discovery.at > self._older_until]
        return replace(history, discoveries=self._older + recent)

    def _has_only_repeats(self, newer: list[ResolvedDiscovery]) -> bool:
        """Whether the history stands as it is, which is so after nearly every run."""
        if not self._older or len(newer) > 2 * _RECENT:
            return False
        known = self._history.discoveries[len(self._older) :]
        settled = self._history.settled
        differing = set(known).symmetric_difference(newer)
        return all(each.resolved in settled and each.at > settled[each.resolved] for each in differing)

    def _read_newer(self) -> list[ResolvedDiscovery]:
        """Crux reports a discovery twice. Its spans know the run and the prompt, and its index update has the tools."""
        rows = discoveries.discoveries_after(self._reader.db, self._server, self._older_until)
        outcomes = sorted({outcome for _, _, outcome, _ in rows})
        for outcome in outcomes:
            self._note_fingerprint(outcome)
        with_listing = {outcome: self._find_outcome_with_listing(outcome) for outcome in outcomes}
        index_updates = {
            attempt.removeprefix(INDEX_UPDATE_PREFIX): (at, outcome)
            for at, attempt, outcome, _ in rows
            if attempt.startswith(INDEX_UPDATE_PREFIX)
        }
        reported_twice = {attempt for _, attempt, _, _ in rows if attempt in index_updates}
        newer = []
        for at, attempt, outcome, run in rows:
            if attempt in reported_twice:
                updated_at, update = index_updates[attempt]
                newer.append(ResolvedDiscovery(min(at, updated_at), attempt, run, self._resolve(outcome, update)))
            elif not reported_twice or attempt.removeprefix(INDEX_UPDATE_PREFIX) not in reported_twice:
                newer.append(ResolvedDiscovery(at, attempt, run, self._resolve(outcome, with_listing[outcome])))
        if reported_twice:
            newer.sort(key=attrgetter("at", "attempt"))
        return newer

    def _note_fingerprint(self, number: int) -> None:
        outcome = self._reader.outcome(number)
        if not outcome.fingerprint or not outcome.listing or not outcome.listing.complete:
            return
        # A fingerprint is of the selected tools, so a selection stands for it better than a whole listing does.
        if outcome.listing.scope == "selection" or outcome.fingerprint not in self._outcome_by_fingerprint:
            self._outcome_by_fingerprint[outcome.fingerprint] = number

    def _find_outcome_with_listing(self, number: int) -> int:
        outcome = self._reader.outcome(number)
        return number if outcome.listing else self._outcome_by_fingerprint.get(outcome.fingerprint or "", number)

    def _resolve(self, own: int, with_listing: int) -> ResolvedOutcome:
        key = (own, with_listing)
        if key not in self._outcomes:
            self._outcomes[key] = self._join(self._reader.outcome(own), self._reader.outcome(with_listing))
        return self._outcomes[key]

    def _join(self, own: DiscoveryOutcome, with_listing: DiscoveryOutcome) -> ResolvedOutcome:
        if own.listing:
            return ResolvedOutcome.from_outcome(own, self._read_listing(own.listing.id))
        if own.kind == "failed" or with_listing.listing is None:
            return ResolvedOutcome.from_outcome(own, None)
        listing = self._read_listing(with_listing.listing.id)
        if listing.scope != "selection":
            listing = listing.exposed_only()
        return ResolvedOutcome.from_outcome(replace(own, listing=with_listing.listing), listing)

    def _read_listing(self, id: str) -> IndexedListing:
        if id not in self._listings:
            self._listings[id] = IndexedListing.from_stored(self._reader.listing(id))
        return self._listings[id]

    def _read_parts(self, entry: ListingEntry) -> DefinitionParts:
        def compute() -> DefinitionParts:
            return DefinitionParts.from_definition(self._reader.definition(entry.definition), entry.digest)

        return self._reader.cache_by_content(("parts", entry.definition), compute)
