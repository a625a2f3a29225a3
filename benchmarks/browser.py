"""Times the opening of very large runs in Chromium."""

import time
from collections.abc import Iterator

from playwright.sync_api import Page, expect

from benchmarks.bench import Bench
from benchmarks.ingest import post_each
from benchmarks.tables import Row, row
from benchmarks.timing import timed, wait_until_idle
from benchmarks.workloads import request_bodies
from tests.support.chromium import chromium
from tests.support.crux_runs import CruxRun, tool
from tests.support.site import Site
from tests.support.spans import Span


def measure(bench: Bench) -> Iterator[Row]:
    width, depth = bench.scaled(40_000, at_least=10), bench.scaled(5000)
    with Site(bench.new_folder()) as site, chromium() as browser:
        page = browser.new_page()
        yield _measure_opening(site, page, f"A run of {width:,} spans", _wide_run(width))
        yield _measure_opening(site, page, f"A chain of spans {depth:,} deep", _deep_run(depth))


def _measure_opening(site: Site, page: Page, name: str, spans: list[Span]) -> Row:
    post_each(site, request_bodies(spans))
    time.sleep(2)  # A large run is assembled once its spans have stopped arriving.
    page.goto(site.url)
    wait_until_idle(site.process.pid)
    began = time.perf_counter()
    page.goto(f"{site.url}/runs/{spans[0].trace}")
    expect(page.locator("#spans [aria-current] .bad").first).to_be_in_viewport()
    seconds = time.perf_counter() - began
    measured = f"{seconds:.2f} s, then {timed(site.page, page.url) * 1000:.0f} ms a click"
    return row(f"{name}, until its failure is in view", measured, "1 s", is_met=seconds <= 1)


def _wide_run(width: int) -> list[Span]:
    run = CruxRun("wide")
    run.discover("crm", [tool("search")])
    calls = width // 2
    for n in range(calls):
        run.chat()
        run.call("crm", "search", status="error" if n == calls * 3 // 4 else "ok")
    return run.otel()


def _deep_run(depth: int) -> list[Span]:
    chain = [Span("deep", took=depth + 1000)]
    for n in range(depth):
        chain.append(chain[-1].child(f"link {n}"))
    chain[-1].status = "ERROR"
    return chain
