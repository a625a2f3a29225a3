"""A server's tools against time: one column for each moment at which something changed."""

from datetime import datetime
from itertools import pairwise
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from crux_local.catalog.availability import replay_availability
from crux_local.catalog.discoveries import ResolvedDiscovery, ResolvedOutcome
from crux_local.catalog.history import ServerHistory
from crux_local.units import to_datetime
from crux_local.views.history import read_history
from crux_local.views.reader import Reader, RunLink
from crux_local.views.server_state import read_server_state

_MOST_COLUMNS = 30
_MOST_ROWS = 40
Cell = Literal["absent", "active", "changed", "stale", "removed"]


class TimelineColumn(Struct):
    at: datetime
    failed: bool
    run: RunLink | None


class Timeline(Struct):
    columns: list[TimelineColumn]
    # By remote name. Tools that changed come first.
    rows: dict[str, list[Cell]]
    # How many rows there would be without the limit.
    tool_count: int

    @property
    def is_full(self) -> bool:
        """Whether there was no room for any earlier column."""
        return len(self.columns) == _MOST_COLUMNS


def build_timeline(reader: Reader, server: str, remote_names: list[str]) -> Timeline | None:
    """Has rows only for the tools that are named. Returns None if nothing has changed yet."""
    columns, cells = reader.cache_for_server(server, "timeline", lambda: _build_grid(reader, server))
    rows = {remote: cells[remote] for remote in remote_names if remote in cells}
    if len(columns) < 2 or not rows:
        return None
    changed_first = sorted(rows, key=lambda name: set(rows[name]) <= {"active", "stale"})
    return Timeline(columns, {name: rows[name] for name in changed_first[:_MOST_ROWS]}, len(rows))


def _build_grid(reader: Reader, server: str) -> tuple[list[TimelineColumn], dict[str, list[Cell]]]:
    """Returns the columns, and the cells of every tool by its remote name."""
    history = read_history(reader, server)
    start = _earliest_column_time(history)
    changed_in = {
        change.discovery.key: {remote for remote, tool in change.tools.items() if tool.old and tool.new}
        for change in history.changes[-_MOST_COLUMNS:]
    }
    columns: list[tuple[ResolvedDiscovery, dict[str, Cell]]] = []
    last_drawn: tuple[bool, dict[str, Cell]] | None = None
    # Where no list is reported, a call's fingerprint is the only sign that a schema changed.
    called_with: dict[str, str] = {}
    calls = read_server_state(reader, server).calls
    for discovery, tools in replay_availability(_without_repeats(history, start), calls, in_full_from=start):
        if discovery is None or discovery.at < start:
            continue
        changed = set(changed_in.get(discovery.key, ()))
        cells: dict[str, Cell] = {}
        for remote, tool in tools.items():
            cells[remote] = "active" if tool.availability == "expected" else tool.availability
            if tool.call:
                if called_with.get(remote, tool.call.input_fingerprint) != tool.call.input_fingerprint:
                    changed.add(remote)
                called_with[remote] = tool.call.input_fingerprint
        if changed or (discovery.failed, cells) != last_drawn:
            last_drawn = (discovery.failed, cells)
            columns.append((discovery, cells | dict.fromkeys(changed, "changed")))

    columns = columns[-_MOST_COLUMNS:]
    links = reader.run_links([discovery.run for discovery, _ in columns])
    remotes = columns[-1][1] if columns else {}
    headings = [TimelineColumn(to_datetime(each.at), each.failed, links.get(each.run)) for each, _ in columns]
    rows = {remote: [cells.get(remote, "absent") for _, cells in columns] for remote in remotes}
    return headings, rows


def _earliest_column_time(history: ServerHistory) -> int:
    """The time of the earliest event that can be among the columns."""
    events = {change.at for change in history.changes[-_MOST_COLUMNS:]}
    events.update(
        later.at for earlier, later in pairwise(history.discoveries) if earlier.resolved.failed != later.resolved.failed
    )
    return sorted(events)[-_MOST_COLUMNS] if len(events) >= _MOST_COLUMNS else 0


def _without_repeats(history: ServerHistory, start: int) -> ServerHistory:
    """From `start` on, leaves out each discovery that repeats an outcome with no change or failure in between."""
    changed_at = {change.at for change in history.changes[-_MOST_COLUMNS:]}
    seen: set[ResolvedOutcome] = set()
    kept = []
    for discovery in history.discoveries:
        outcome = discovery.resolved
        if discovery.at >= start:
            if outcome in seen and discovery.at not in changed_at:
                continue
            follows_failure = any(not earlier.comparable for earlier in seen)
            if discovery.at in changed_at or outcome.comparable is None or follows_failure:
                seen.clear()
            seen.add(outcome)
        kept.append(discovery)
    return replace(history, discoveries=kept)
