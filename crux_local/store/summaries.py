"""Writes what is derived from a run's spans: its row in the list, its calls and its approvals."""

from collections.abc import Iterable, Iterator
from itertools import islice

from msgspec import Struct

from crux_local.runs.run import Run
from crux_local.runs.spans import Span, server_name
from crux_local.runs.steps import Step
from crux_local.runs.verdict import verdict
from crux_local.store.database import Connection
from crux_local.store.shared import IN_LIST, as_list

_SEARCHABLE_NAMES = 24
# Each line of `tags` starts with a mark for its kind, or with a space if only a text search reads it.
_SERVER, _TOOL, _PHASE, _FAILED = "\x01", "\x02", "\x03", "\x04"
_MARKS = {"server": _SERVER, "tool": _TOOL, "phase": _PHASE, "failed": _FAILED}


class Stored(Struct, gc=False):
    """A run's row before this write. A run that is new has no reports."""

    n: int
    id: str
    status: str = "incomplete"
    span_count: int = 0
    report_count: int = 0


_STORED = "SELECT n, id, status, span_count, report_count FROM runs WHERE"


def find_or_number(db: Connection, ids: list[str], taken: int) -> list[Stored]:
    """The runs with these ids. New ones get numbers above `taken`, and never one that was used before."""
    found = {row[1]: Stored(*row) for row in db.execute(f"{_STORED} id {IN_LIST}", (as_list(ids),))}
    if new := [run_id for run_id in ids if run_id not in found]:
        used = db.execute("SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'runs'").fetchone()[0]
        found |= {run_id: Stored(n, run_id) for n, run_id in enumerate(new, max(used, taken) + 1)}
    return list(found.values())


def by_number(db: Connection, n: int) -> Stored:
    return Stored(*db.execute(f"{_STORED} n = ?", (n,)).fetchone())


def unsettled(db: Connection) -> list[Stored]:
    return [Stored(*row) for row in db.execute(f"{_STORED} unsettled")]


def tag(kind: str, value: str) -> str:
    """What a filter looks for in `tags`."""
    return f"\n{_MARKS[kind]}{value}\n"


def tagged(kind: str, tags: str) -> list[str]:
    return [line[1:] for line in tags.split("\n") if line.startswith(_MARKS[kind])]


def _tags(run: Run) -> str:
    tags = [" " + run.name, f" {run.service or ''}"]
    for step in run.steps:
        tags.append(_PHASE + step.phase)
        if step.server:
            tags.append(_SERVER + server_name(step.server))
        if step.tool:
            tags.append(_TOOL + step.tool)
        if step.remote:
            tags.append(_TOOL + step.remote)
        if step.status != "ok":
            tags.append(_FAILED + step.phase)
            if step.diagnosis:
                tags.append(f" {step.diagnosis.cause} {step.diagnosis.summary}")
            if policy := step.details.get("policy"):
                tags.append(f" {policy}")
    names = {" " + node.span.name: None for node in run.nodes if not node.span.facts}
    tags += islice(names, _SEARCHABLE_NAMES)
    return "\n" + "\n".join(dict.fromkeys(tags)) + "\n"


def _prefixes(run: Run) -> dict[str, str]:
    """Of the run's servers: as authored, or as a call shows it."""
    prefixes: dict[str, str] = {}
    for step in run.steps:
        if step.server and step.phase == "connect":
            prefixes.setdefault(step.server, step.details.get("authored", {}).get("prefix", ""))
        elif step.server and step.tool and step.remote:
            prefixes[step.server] = step.tool.removesuffix(step.remote)
    return prefixes


def _missed_calls(run: Run) -> Iterator[tuple[str, str, Step]]:
    """A call to a tool that was not offered names no server, so it counts for each whose prefix fits."""
    missed = [s for s in run.steps if s.phase == "call" and s.failed and not s.server and not s.inferred]
    for server, prefix in _prefixes(run).items() if missed else ():
        for step in missed:
            if step.tool and step.tool.startswith(prefix):
                yield server, step.tool.removeprefix(prefix), step


def save(db: Connection, runs: list[tuple[Stored, Run, int]]) -> None:
    """Takes each run with the number of its reports."""
    _delete_steps(db, [stored.n for stored, _, _ in runs if stored.report_count])
    rows, calls, approvals = [], [], []
    for stored, run, report_count in runs:
        rows.append((
            stored.n, stored.id, run.name, run.status, run.start, run.end, len(run.nodes), report_count,
            _tags(run), None if run.status == "ok" else verdict(run).headline,
        ))  # fmt: skip
        made = list(_missed_calls(run)) if run.status == "error" else []
        for n, step in enumerate(run.steps):
            if step.phase == "call" and step.server and step.tool:
                made.append((step.server, step.remote or step.tool, step))
            elif step.phase == "approval" and step.fact.ref:
                approvals.append((stored.n, n, step.fact.ref, step.tool, step.start, step.fact.status or "unknown"))
        for n, (server, tool, step) in enumerate(made):
            calls.append((stored.n, n, server, tool, step.start, step.end and step.end - step.start, step.status))
    db.executemany(
        """INSERT INTO runs VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, 0, 0) ON CONFLICT (n) DO UPDATE SET
           name = ?3, status = ?4, started = ?5, ended = ?6, span_count = ?7, report_count = ?8, tags = ?9,
           headline = ?10, unsettled = 0, revision = revision + 1""",
        rows,
    )
    db.executemany("INSERT INTO recent_calls VALUES (?, ?, ?, ?, ?, ?, ?)", calls)
    if approvals:
        db.executemany("INSERT INTO approvals VALUES (?, ?, ?, ?, ?, ?)", approvals)
    new_runs = sum(not stored.report_count for stored, _, _ in runs)
    _count(db, new_runs, sum(len(run.nodes) - stored.span_count for stored, run, _ in runs))


def estimate(db: Connection, stored: Stored, spans: list[Span]) -> None:
    """Bring a large run's row roughly up to date, without reading its spans."""
    started = sum(span.start is not None for span in spans)
    failed = any(span.status == "error" for span in spans)
    db.execute(
        """UPDATE runs SET span_count = span_count + ?, report_count = report_count + ?, ended = max(ended, ?),
           status = iif(?, 'error', status), unsettled = 1, revision = revision + 1 WHERE n = ?""",
        (started, len(spans), max([0, *(span.end or 0 for span in spans)]), failed, stored.n),
    )
    _count(db, 0, started)


def has_recent_calls(db: Connection) -> bool:
    return db.execute("SELECT 1 FROM recent_calls").fetchone() is not None


def index_recent_calls(db: Connection) -> None:
    db.execute("INSERT INTO indexed_calls SELECT * FROM recent_calls")
    db.execute("DELETE FROM recent_calls")


def delete(db: Connection, numbers: Iterable[int]) -> None:
    numbers = list(numbers)
    _delete_steps(db, numbers)
    counts = db.execute(f"DELETE FROM runs WHERE n {IN_LIST} RETURNING span_count", (as_list(numbers),)).fetchall()
    _count(db, -len(counts), -sum(count for (count,) in counts))


def _delete_steps(db: Connection, numbers: list[int]) -> None:
    if numbers:
        for table in ("indexed_calls", "recent_calls", "approvals"):
            db.execute(f"DELETE FROM {table} WHERE run {IN_LIST}", (as_list(numbers),))


def _count(db: Connection, runs: int, spans: int) -> None:
    db.execute("UPDATE totals SET runs = runs + ?, spans = spans + ?", (runs, spans))
