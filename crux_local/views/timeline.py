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

COLUMNS = 30
ROWS = 40
Cell = Literal["absent", "active", "changed", "stale", "removed"]


class TimelineColumn(Struct):
    at: datetime
    failed: bool
    run: RunLink | None


class Timeline(Struct):
    columns: list[TimelineColumn]
    # By remote name. Tools that changed come first.
    rows: dict[str, list[Cell]]
    tool_count: int


def _drawn_from(history: ServerHistory) -> int:
    """The time of the earliest event that can be among the columns."""
    events = {change.at for change in history.changes[-COLUMNS:]}
    events.update(
        later.at for earlier, later in pairwise(history.discoveries) if earlier.resolved.failed != later.resolved.failed
    )
    return sorted(events)[-COLUMNS] if len(events) >= COLUMNS else 0


def _without_repeats(history: ServerHistory, start: int) -> ServerHistory:
    """From `start` on, leaves out each discovery that found what another has found since anything last happened."""
    changed_at = {change.at for change in history.changes[-COLUMNS:]}
    met: set[ResolvedOutcome] = set()
    observations = []
    for observation in history.discoveries:
        found = observation.resolved
        if observation.at >= start:
            if found in met and observation.at not in changed_at:
                continue
            if observation.at in changed_at or found.comparable is None or any(not each.comparable for each in met):
                met.clear()
            met.add(found)
        observations.append(observation)
    return replace(history, discoveries=observations)


def _cells(reader: Reader, server: str) -> tuple[list[TimelineColumn], dict[str, list[Cell]]]:
    history = read_history(reader, server)
    start = _drawn_from(history)
    changed_in = {
        change.discovery.key: {remote for remote, step in change.tools.items() if step.old and step.new}
        for change in history.changes[-COLUMNS:]
    }
    columns: list[tuple[ResolvedDiscovery, dict[str, Cell]]] = []
    last_drawn: tuple[bool, dict[str, Cell]] | None = None
    # Where no list is reported, a call's fingerprint is the only sign that a schema changed.
    called_with: dict[str, str] = {}
    calls = read_server_state(reader, server).calls
    for observation, tools in replay_availability(_without_repeats(history, start), calls, in_full_from=start):
        if observation is None or observation.at < start:
            continue
        changed = set(changed_in.get(observation.key, ()))
        cells: dict[str, Cell] = {}
        for remote, tool in tools.items():
            cells[remote] = "active" if tool.availability == "expected" else tool.availability
            if tool.call:
                if called_with.get(remote, tool.call.input_fingerprint) != tool.call.input_fingerprint:
                    changed.add(remote)
                called_with[remote] = tool.call.input_fingerprint
        if changed or (observation.failed, cells) != last_drawn:
            last_drawn = (observation.failed, cells)
            columns.append((observation, cells | dict.fromkeys(changed, "changed")))

    columns = columns[-COLUMNS:]
    links = reader.run_links([observation.run for observation, _ in columns])
    remotes = columns[-1][1] if columns else {}
    return (
        [
            TimelineColumn(to_datetime(observation.at), observation.failed, links.get(observation.run))
            for observation, _ in columns
        ],
        {remote: [cells.get(remote, "absent") for _, cells in columns] for remote in remotes},
    )


def build_timeline(reader: Reader, server: str, remote_names: list[str]) -> Timeline | None:
    columns, cells = reader.remembered(server, "timeline", lambda: _cells(reader, server))
    rows = {remote: cells[remote] for remote in remote_names if remote in cells}
    if len(columns) < 2 or not rows:
        return None
    eventful = sorted(rows, key=lambda name: set(rows[name]) <= {"active", "stale"})
    return Timeline(columns, {name: rows[name] for name in eventful[:ROWS]}, len(rows))
