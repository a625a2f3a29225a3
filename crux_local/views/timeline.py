"""A server's tools against time: one column for each moment at which something changed."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

from crux_local.catalog.availability import ToolState, replay
from crux_local.store import catalog_queries
from crux_local.views.common import RunLink, moment
from crux_local.views.evidence import as_discoveries, state_of
from crux_local.views.history import stretches_of
from crux_local.views.reader import Reader

COLUMNS = 30
ROWS = 40
Cell = Literal["absent", "active", "changed", "stale", "removed"]


class Column(Struct):
    at: datetime
    failed: bool
    run: RunLink | None


class Timeline(Struct):
    columns: list[Column]
    # By tool name. Tools that changed come first.
    rows: dict[str, list[Cell]]
    tool_count: int


def _cells(reader: Reader, server: str) -> tuple[list[Column], dict[str, list[Cell]]]:
    state = state_of(reader, server)
    pairs = [(s.first, s.last) for s in stretches_of(reader, server)]
    pairs += catalog_queries.stretches(reader.db, server, None, COLUMNS)
    rows = {(row.at, row.attempt): row for row in (*state.rows, *(row for pair in pairs for row in pair))}
    # Only the latest changes are drawn; the first and last of each kind are enough to start from.
    starts = sorted({first.at for first, _ in pairs})[-COLUMNS:]
    chosen = [row for row in rows.values() if row in state.rows or row.at >= starts[0]]
    columns: list[tuple[int, bool, int, dict[str, Cell]]] = []
    versions: dict[tuple[str, str | None], str] = {}
    for discovery, tools in replay(as_discoveries(reader, server, chosen), state.proofs, reader.outline):
        if discovery is None:
            continue
        cells: dict[str, Cell] = {}
        for remote, tool in tools.items():
            cells[remote] = "active" if tool.availability == "expected" else tool.availability
            lane, version = _version(tool)
            if version and versions.setdefault((remote, lane), version) != version:
                versions[remote, lane], cells[remote] = version, "changed"
        failed = discovery.outcome.kind == "failed"
        previous = (
            {r: "active" if cell == "changed" else cell for r, cell in columns[-1][3].items()} if columns else None
        )
        if cells != previous or failed != columns[-1][1]:
            columns.append((discovery.at, failed, rows[discovery.at, discovery.attempt].run, cells))
    columns = columns[-COLUMNS:]
    links = reader.run_links([run for _, _, run, _ in columns])
    return (
        [Column(moment(at), failed, links.get(run)) for at, failed, run, _ in columns],
        {
            remote: [cells.get(remote, "absent") for *_, cells in columns]
            for remote in (columns[-1][3] if columns else ())
        },
    )


def _version(tool: ToolState) -> tuple[str | None, str | None]:
    if tool.proof:
        return "proof", tool.proof.input_fingerprint
    if tool.listed and tool.listed.has_schema and tool.scope != "glimpse":
        return tool.scope, tool.listed.digest
    return None, None


def timeline_of(reader: Reader, server: str, tools: list[ToolState]) -> Timeline | None:
    if not state_of(reader, server).rows:
        return None
    columns, cells = reader.remembered(server, "timeline", lambda: _cells(reader, server))
    rows = {tool.name: cells[tool.remote] for tool in tools if tool.remote in cells}
    if len(columns) < 2 or not rows:
        return None
    eventful = sorted(rows, key=lambda name: set(rows[name]) <= {"active", "stale"})
    return Timeline(columns, {name: rows[name] for name in eventful[:ROWS]}, len(rows))
