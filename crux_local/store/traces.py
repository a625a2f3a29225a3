"""Which runs hold a trace's spans, and which traces were joined."""

from collections.abc import Iterable

import msgspec

from crux_local.runs.joining import TRACES_IN_A_RUN, Cue
from crux_local.store.database import Connection
from crux_local.store.shared import IN_LIST, as_list, encode

_decode_cue = msgspec.json.Decoder(Cue).decode
# Enough traces on either side of the new ones to hold a whole run.
NEIGHBOURS = TRACES_IN_A_RUN + 20


def holders(db: Connection, traces: Iterable[str], *, loose: bool) -> list[tuple[str, int]]:
    # A run is deleted when its last span moves to another, which can leave a row here that names it.
    query = f"SELECT trace, run FROM traces CROSS JOIN runs ON n = run WHERE trace {IN_LIST} AND loose = ?"
    return db.execute(query, (as_list(traces), loose)).fetchall()


def add(db: Connection, rows: Iterable[tuple[str, int, int]]) -> None:
    db.executemany("INSERT OR IGNORE INTO traces VALUES (?, ?, ?)", rows)


def forget_loose(db: Connection, trace: str) -> None:
    db.execute("DELETE FROM traces WHERE trace = ? AND loose = 1", (trace,))


def forget_runs(db: Connection, runs: list[int], traces: Iterable[str]) -> None:
    """`traces` are those that the runs hold."""
    where = f"trace {IN_LIST} AND +run {IN_LIST}"
    gone = db.execute(f"DELETE FROM traces WHERE {where} RETURNING trace", (as_list(traces), as_list(runs))).fetchall()
    for table in ("cues", "joins"):
        unheld = f"NOT EXISTS (SELECT 1 FROM traces WHERE trace = {table}.trace)"
        db.execute(f"DELETE FROM {table} WHERE trace {IN_LIST} AND {unheld}", (as_list(row[0] for row in gone),))


def stored_cues(db: Connection, process: str, traces: Iterable[str]) -> list[Cue]:
    rows = db.execute(f"SELECT cue FROM cues WHERE trace {IN_LIST} AND +process = ?", (as_list(traces), process))
    return [_decode_cue(cue) for (cue,) in rows]


def save_cues(db: Connection, process: str, cues: list[Cue]) -> None:
    rows = [(process, cue.start, cue.trace_id, encode(cue)) for cue in cues]
    db.executemany("INSERT OR REPLACE INTO cues VALUES (?, ?, ?, ?)", rows)


def cues_around(db: Connection, process: str, first: int, last: int) -> list[tuple[Cue, str | None]]:
    """In order of start, each with the leader that it has now."""
    select = "SELECT cue, leader FROM cues LEFT JOIN joins USING (trace) WHERE process = ? AND start"
    before = db.execute(f"{select} < ? ORDER BY start DESC, trace DESC LIMIT {NEIGHBOURS}", (process, first))
    during = db.execute(f"{select} BETWEEN ? AND ? ORDER BY start, trace", (process, first, last))
    after = db.execute(f"{select} > ? ORDER BY start, trace LIMIT {NEIGHBOURS}", (process, last))
    return [(_decode_cue(cue), leader) for cue, leader in (*reversed(before.fetchall()), *during, *after)]


def sizes_before(db: Connection, process: str, cues: list[tuple[Cue, str | None]]) -> dict[str, int]:
    """For each leader of these traces, how many more of its run's came before them."""
    own = {cue.trace_id for cue, _ in cues}
    if not (earlier := {leader for _, leader in cues if leader and leader not in own}):
        return {}
    query = f"""SELECT leader, 1 + total((start, trace) < (?, ?)) FROM joins CROSS JOIN cues USING (trace)
                WHERE leader {IN_LIST} AND process = ? GROUP BY leader"""
    rows = db.execute(query, (cues[0][0].start, cues[0][0].trace_id, as_list(earlier), process))
    return {leader: int(size) for leader, size in rows}


def set_leaders(db: Connection, leaders: dict[str, str]) -> None:
    db.execute(f"DELETE FROM joins WHERE trace {IN_LIST}", (as_list(leaders),))
    db.executemany("INSERT INTO joins VALUES (?, ?)", [pair for pair in leaders.items() if pair[0] != pair[1]])


def leaders(db: Connection, traces: Iterable[str]) -> dict[str, str]:
    return dict(db.execute(f"SELECT trace, leader FROM joins WHERE trace {IN_LIST}", (as_list(traces),)))


def followers(db: Connection, traces: Iterable[str]) -> list[str]:
    return [trace for (trace,) in db.execute(f"SELECT trace FROM joins WHERE leader {IN_LIST}", (as_list(traces),))]
