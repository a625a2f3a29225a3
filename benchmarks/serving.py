"""Times starting, and very large runs in a browser. Run: python -m benchmarks.serving"""

import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from playwright.sync_api import expect

from benchmarks.ingest import timed
from tests.support.chromium import chromium
from tests.support.site import CRUX, Site
from tests.support.spans import CruxRun, Span, tool


def to_first_page(folder: Path, *options: str) -> float:
    began = time.perf_counter()
    with Site(folder, *options) as site:
        site.page("/")
        return time.perf_counter() - began


def wide_run() -> list[Span]:
    run = CruxRun("wide")
    run.discover("crm", [tool("search")])
    for n in range(20_000):
        run.chat()
        run.call("crm", "search", status="error" if n == 15_555 else "ok")
    return run.otel()


def deep_run() -> list[Span]:
    chain = [Span("deep", took=6000)]
    for n in range(5000):
        chain.append(chain[-1].child(f"link {n}", status="ERROR" if n == 4999 else "UNSET"))
    return chain


def measure() -> Iterator[tuple[str, str, str]]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        helps = [timed(lambda: subprocess.run([*CRUX, "--help"], check=True, capture_output=True)) for _ in range(9)]
        yield "`crux --help`", f"{statistics.median(helps):.2f} s", "0.15 s"
        for what, options in (("with a new database", ()), ("with `--demo`", ("--demo",))):
            starts = [to_first_page(folder / f"start-{n}", *options) for n in range(5)]
            yield f"Start to first page, {what}", f"{statistics.median(starts):.2f} s", "1 s"

        with Site(folder) as site, chromium() as browser:
            page = browser.new_page()
            for what, spans in (("A 40,000-span run", wide_run()), ("A chain 5,000 deep", deep_run())):
                for first in range(0, len(spans), 512):
                    site.send(*spans[first : first + 512])
                time.sleep(3)  # for the run's summary to settle
                page.goto(site.url)
                began = time.perf_counter()
                page.goto(f"{site.url}/runs/{spans[0].trace}")
                expect(page.locator("#spans [aria-current] .bad").first).to_be_in_viewport()
                opened = time.perf_counter() - began
                again = timed(lambda: site.page(page.url))
                measured = f"{opened:.2f} s, then {1000 * again:.0f} ms a click"
                yield f"{what}, first opened in Chromium with the failure in view", measured, "1 s"


if __name__ == "__main__":
    for row in measure():
        print(*row, sep=" | ", flush=True)
