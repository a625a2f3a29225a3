"""Times the pages of one server with a long history. Run: python -m benchmarks.catalog

It has 50 tools, 10,000 discoveries by three prompts on two wires, 500 changes, and a lock.
"""

import sqlite3
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

from benchmarks.ingest import timed
from crux_local.project.lock import LOCK_NAME, Lock, lockable
from tests.support.listings import by_devtools, by_runtime, deliver, spans_of
from tests.support.servers import wait_until
from tests.support.site import Site
from tests.support.spans import CruxRun, Local, tool

TOOLS, CHANGES, DISCOVERIES_A_CHANGE = 50, 500, 20
NAMES = [f"tool_{n}" for n in range(TOOLS)]
PROMPTS = (
    partial(by_runtime, prompt="support", prefix="crm_", allow=NAMES[:30]),
    partial(by_runtime, prompt="billing"),
    partial(by_devtools, prompt="web", allow=NAMES[20:]),
)


def release(number: int) -> list[dict]:
    """Each changes one tool: in turn its description, and a parameter's type, which breaks callers."""
    tools = []
    for place, name in enumerate(NAMES):
        edits = (number - place + TOOLS - 1) // TOOLS
        kind = ("string", "integer")[edits // 2 % 2]
        tools.append(tool(name, f"Finds record {place}, revision {(edits + 1) // 2}.", id=kind, query="string"))
    return tools


def again(run: CruxRun, report: partial, at: float) -> CruxRun:
    """The same discovery later, without the cost of fingerprinting its list anew."""
    copy = report([], at)
    for span, original in zip(copy.spans, run.spans, strict=True):
        span.attributes = original.attributes | {"connectSpanId": copy.spans[0].id}
    for update, original in zip(copy.updates, run.updates, strict=True):
        update |= {key: original[key] for key in ("definitions", "revision")}
    return copy


def fill(folder: Path) -> None:
    with closing(Local(folder / ".crux/local.db")) as local:
        for number in range(CHANGES + 1):
            firsts = [report(release(number), 0) for report in PROMPTS]
            turns = range(number * DISCOVERIES_A_CHANGE, (number + 1) * DISCOVERIES_A_CHANGE)
            deliver(local, [again(firsts[turn % 3], PROMPTS[turn % 3], turn) for turn in turns])
    Lock({"crm": lockable(release(0))}).write(folder / LOCK_NAME)


def first_drift_page(folder: Path) -> float:
    with Site(folder) as site:
        site.api("/status")
        took = timed(lambda: site.page("/drift"))
        assert sum(site.api("/drift")["counts"].values()) >= CHANGES
        with closing(sqlite3.connect(folder / ".crux/local.db")) as db:
            wait_until(lambda: db.execute("SELECT 1 FROM diffs").fetchone())
        return took


def measure() -> Iterator[tuple[str, str, str]]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        fill(folder)
        what = "First Drift page after a start, 10,000 discoveries and 500 changes"
        yield f"{what}, none of them judged before", f"{1000 * first_drift_page(folder):.0f} ms", "–"
        yield what, f"{1000 * statistics.median(first_drift_page(folder) for _ in range(5)):.0f} ms", "300 ms"

        paths = ("/catalog", "/catalog/crm", "/catalog/crm/tools/tool_25", "/drift", "/drift?page=40")
        with Site(folder) as site:
            unchanged = [statistics.median(timed(partial(site.page, path)) for _ in range(15)) for path in paths]
            yield "That server's slowest page, median", f"{1000 * max(unchanged):.0f} ms", "50 ms"
            latest = PROMPTS[1](release(CHANGES), 0)

            def after_a_discovery(path: str) -> float:
                site.send(*spans_of([again(latest, PROMPTS[1], time.time() % 10**6 + 10**5)]))
                return timed(partial(site.page, path))

            changed = [statistics.median(after_a_discovery(path) for _ in range(15)) for path in paths]
            yield "The same, straight after another discovery", f"{1000 * max(changed):.0f} ms", "50 ms"


if __name__ == "__main__":
    for row in measure():
        print(*row, sep=" | ", flush=True)
