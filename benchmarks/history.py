"""Times the pages of one server with a long history: 50 tools, 10,000 discoveries by three prompts, 500 changes."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import count
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.tables import Row, milliseconds_row
from benchmarks.timing import median_of, time_command, timed, wait_until_idle
from tests.support.crux_runs import CruxRun, tool
from tests.support.listings import by_devtools, by_runtime, deliver, spans_of
from tests.support.local import Local
from tests.support.servers import Mock, wait_until
from tests.support.site import Site

_DISCOVERIES_PER_CHANGE = 20
_TOOL_NAMES = [f"tool_{n}" for n in range(50)]
# Each consumer makes the run of one discovery, from a listing and a time.
_CONSUMERS = (
    partial(by_runtime, prompt="support", prefix="crm_", allow=_TOOL_NAMES[:30]),
    partial(by_runtime, prompt="billing"),
    partial(by_devtools, prompt="web", allow=_TOOL_NAMES[20:]),
)


def measure(bench: Bench) -> Iterator[Row]:
    folder = bench.new_folder()
    changes = bench.scaled(500)
    _write_history(folder, changes)

    name = (
        f"First Drift page after a start, with {changes:,} changes in {changes * _DISCOVERIES_PER_CHANGE:,} discoveries"
    )
    time_first_page = partial(_time_first_drift_page, folder, changes)
    with_no_diff_stored = time_first_page()
    yield milliseconds_row(name, median_of(bench.scaled(3), time_first_page), target_ms=300)
    yield milliseconds_row("The same, with no diff stored", with_no_diff_stored)

    paths = ("/catalog", "/catalog/crm", "/catalog/crm/tools/tool_25", "/drift", f"/drift?page={bench.scaled(40)}")
    latest = _CONSUMERS[1](_listing(changes), 0)
    later_times = count((changes + 1) * _DISCOVERIES_PER_CHANGE)
    with Site(folder) as site:

        def time_page(path: str) -> float:
            return timed(site.page, path)

        def time_page_after_a_discovery(path: str) -> float:
            site.send(*spans_of([_repeat(latest, _CONSUMERS[1], next(later_times))]))
            return time_page(path)

        def slowest_median(trial: Callable[[str], float]) -> float:
            return max(median_of(bench.scaled(15), partial(trial, path)) for path in paths)

        wait_until_idle(site.process.pid)
        yield milliseconds_row("That server's slowest page, median", slowest_median(time_page), target_ms=50)
        seconds = slowest_median(time_page_after_a_discovery)
        yield milliseconds_row("The same, straight after another discovery", seconds, target_ms=50)


def _time_first_drift_page(folder: Path, changes: int) -> float:
    with Site(folder) as site:
        site.api("/status")
        seconds = timed(site.page, "/drift")
        assert sum(site.api("/drift")["counts"].values()) >= changes
        with closing(sqlite3.connect(folder / ".crux/local.db")) as db:
            wait_until(lambda: db.execute("SELECT 1 FROM diffs").fetchone())
        return seconds


def _write_history(folder: Path, changes: int) -> None:
    """Stores the discoveries without a running `crux local`, which would store their diffs too. Adds a lock."""
    with closing(Local(folder / ".crux/local.db")) as local:
        for release in range(changes + 1):
            firsts = [consumer(_listing(release), 0) for consumer in _CONSUMERS]
            runs = []
            for at in range(release * _DISCOVERIES_PER_CHANGE, (release + 1) * _DISCOVERIES_PER_CHANGE):
                turn = at % len(_CONSUMERS)
                runs.append(_repeat(firsts[turn], _CONSUMERS[turn], at))
            deliver(local, runs)
    (folder / "crux.toml").write_text(Mock(folder, tools=_listing(0)).toml("crm"))
    time_command(folder, "lock", "--db", "for-the-lock.db")


def _listing(release: int) -> list[dict]:
    """Each release changes one tool: in turn its description, and a parameter's type, which is breaking."""
    tools = []
    for position, name in enumerate(_TOOL_NAMES):
        edits = len(range(position, release, len(_TOOL_NAMES)))
        id_type = ("string", "integer")[edits // 2 % 2]
        tools.append(tool(name, f"Finds record {position}, revision {(edits + 1) // 2}.", id=id_type, query="string"))
    return tools


def _repeat(run: CruxRun, consumer: Callable[..., CruxRun], at: float) -> CruxRun:
    """The same discovery at another time, without the cost of fingerprinting its listing again."""
    copy = consumer([], at)
    for span, original in zip(copy.spans, run.spans, strict=True):
        span.attributes = original.attributes | {"connectSpanId": copy.spans[0].id}
    for update, original in zip(copy.updates, run.updates, strict=True):
        update |= {key: original[key] for key in ("definitions", "revision")}
    return copy
