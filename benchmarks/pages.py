"""Times every page and its JSON twin at a million spans, when idle and under full ingest."""

import multiprocessing
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.synchronize import Event
from random import Random

import httpx

from benchmarks.bench import Bench
from benchmarks.installation import Installation
from benchmarks.tables import Row, megabytes_row, milliseconds_row, row, seconds_row
from benchmarks.timing import resident_megabytes, timed, wait_until_idle
from tests.support.site import PROTOBUF, Site

# Each call of a route draws a new address, so that most requests are for something that was not asked for before.
Route = Callable[[], str]


def measure(bench: Bench) -> Iterator[Row]:
    installation = bench.large_installation
    samples = bench.scaled(20, at_least=2)
    with Site(bench.copy_large_project()) as site:
        site.page("/")
        yield seconds_row("First Drift page after a start", timed(site.page, "/drift"))
        yield seconds_row("The first Catalog page, straight after that", timed(site.page, "/catalog"))
        routes = _routes(site, installation)
        wait_until_idle(site.process.pid)
        yield from _measure_routes(site, routes, samples, when="idle", target_ms=50)
        yield milliseconds_row(
            "p95 of Calls, with its summary of every call", _p95(site, lambda: "/calls", samples), 250
        )
        with _full_ingest(site, installation):
            yield from _measure_routes(site, routes, samples, when="under full ingest", target_ms=200)
            memory = resident_megabytes(site.process.pid)
        yield megabytes_row("Memory after all of those, under full ingest", memory, target=150)


def _measure_routes(site: Site, routes: dict[str, Route], samples: int, *, when: str, target_ms: int) -> Iterator[Row]:
    times = {}
    for name, route in routes.items():
        times[name] = _p95(site, route, samples)
        print(f"    {name}: {times[name] * 1000:.0f} ms", flush=True)
    yield milliseconds_row(f"p95 of the median route, {when}", statistics.median(times.values()), target_ms)

    slowest = max(times, key=times.get)
    misses = sum(seconds * 1000 > target_ms for seconds in times.values())
    measured = f"{times[slowest] * 1000:.0f} ms ({slowest})"
    if misses:
        measured += f"; {misses} over the target"
    yield row(f"p95 of the slowest of {len(times)} routes, {when}", measured, f"{target_ms} ms", is_met=not misses)


def _p95(site: Site, route: Route, samples: int) -> float:
    times = [timed(site.page, route()) for _ in range(samples)]
    return statistics.quantiles(times, n=20, method="inclusive")[-1]


def _routes(site: Site, installation: Installation) -> dict[str, Route]:
    pages = _pages(site, installation)
    routes = dict(pages)
    for name, page in pages.items():
        routes[f"JSON of {name}"] = lambda page=page: "/api" + page()
    for query in ("", "?status=error", "?server=server-0", "?q=billing", "?since=9d&until=8d"):
        routes[f"`/api/calls{query}`"] = lambda query=query: f"/api/calls{query}"
    routes["`/api/status`"] = lambda: "/api/status"
    return routes


def _pages(site: Site, installation: Installation) -> dict[str, Route]:
    random = Random(2)
    server = partial(random.randrange, installation.servers)
    runs = [run["id"] for run in site.runs(limit=1000) + site.runs(limit=1000, status="error")]
    old_cursor = site.api("/runs", server="server-9", limit=installation.runs // 260)["next"]
    drift_pages = max(1, installation.servers // 4)

    def tool() -> str:
        n = server()
        return f"/catalog/server-{n}/tools/tool_{n}_0"

    def runs_by_step() -> str:
        n = random.randrange(3)
        return f"/runs?server=server-{n}&tool=tool_{n}_3&phase=call:failed"

    return {
        "runs": lambda: "/runs",
        "an old page of runs": lambda: f"/runs?cursor={old_cursor}",
        "runs by status": lambda: f"/runs?status={random.choice(('error', 'ok', 'blocked'))}",
        "runs by server": lambda: f"/runs?server=server-{server()}",
        "runs by tool": lambda: f"/runs?tool=tool_{server()}_6",
        "runs by phase": lambda: f"/runs?phase={random.choice(('call', 'approval', 'connect:failed'))}",
        "runs by one step": runs_by_step,
        "runs in a range": lambda: f"/runs?since={random.randint(10, 29)}d&until={random.randint(1, 9)}d",
        "a search": lambda: f"/runs?q={random.choice(('billing+flow', 'refused', f'tool_{server()}_'))}",
        "a search with no match": lambda: f"/runs?q=nothing{server()}",
        "a search for two common words": lambda: "/runs?q=flow+stdio",
        "a search by key=value": lambda: f"/runs?q=crux.serverId%3Dserver-{server()}",
        "the calls of a tool": lambda: f"/calls?tool=tool_{server()}_6",
        "a run": lambda: f"/runs/{random.choice(runs)}",
        "the Catalog": lambda: "/catalog",
        "a server": lambda: f"/catalog/server-{server()}",
        "the busiest server": lambda: "/catalog/server-0",
        "a tool": tool,
        "the busiest tool": lambda: "/catalog/server-0/tools/tool_0_0",
        "two versions of a tool": lambda: f"{tool()}?old=1",
        "Drift": lambda: f"/drift?page={random.randint(1, drift_pages)}",
        "Setup": lambda: "/setup",
    }


@contextmanager
def _full_ingest(site: Site, installation: Installation) -> Iterator[None]:
    """The sender has a process of its own, so that it does not hold up the process that keeps the time."""
    has_begun = multiprocessing.Event()
    sender = multiprocessing.Process(target=_send_without_pause, args=(site.url, installation, has_begun))
    sender.start()
    try:
        assert has_begun.wait(300)
        yield
        assert sender.is_alive()
    finally:
        sender.terminate()
        sender.join()


def _send_without_pause(url: str, installation: Installation, has_begun: Event) -> None:
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
        for body in installation.present_requests():
            http.post("/v1/traces", content=body, headers=PROTOBUF).raise_for_status()
            has_begun.set()
