"""Times every page and API route at a million spans. Run: python -m benchmarks.pages [FOLDER]

A folder that is given keeps its database for the next run.
"""

import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.synchronize import Event
from pathlib import Path
from random import Random

import httpx
import psutil

from benchmarks.ingest import timed
from benchmarks.million import SERVERS, fill, present_batches
from tests.support.site import PROTOBUF, Site

SAMPLES = 40


def routes(site: Site) -> dict[str, Callable[[], str]]:
    """Each draws a new address, so that most requests are for something not seen before."""
    random = Random(2)
    runs = [run["id"] for query in ({}, {"status": "error"}) for run in site.runs(limit=1000, **query)]
    cursor = site.api("/runs", server="server-9", limit=400)["next"]

    def server() -> int:
        return random.randrange(SERVERS)

    def tool() -> str:
        n = server()
        return f"/catalog/server-{n}/tools/tool_{n}_0"

    return {
        "runs": lambda: "/runs",
        "runs, an old page": lambda: f"/runs?cursor={cursor}",
        "runs by status": lambda: f"/runs?status={random.choice(('error', 'ok', 'blocked'))}",
        "runs by server": lambda: f"/runs?server=server-{server()}",
        "runs by tool": lambda: f"/runs?tool=tool_{server()}_6",
        "runs by phase": lambda: f"/runs?phase={random.choice(('call', 'approval', 'connect:failed'))}",
        "search": lambda: f"/runs?q={random.choice(('billing+flow', 'refused', f'tool_{server()}_'))}",
        "search, no match": lambda: f"/runs?q=nothing{server()}",
        "search, two common words": lambda: "/runs?q=flow+stdio",
        "search by key=value": lambda: f"/runs?q=crux.serverId%3Dserver-{server()}",
        "runs by one step": lambda: f"/runs?server=server-{server() % 3}&tool=tool_{server() % 3}_3&phase=call:failed",
        "runs in a range": lambda: f"/runs?since={random.randint(10, 29)}d&until={random.randint(1, 9)}d",
        "calls of a tool": lambda: f"/calls?tool=tool_{server()}_6",
        "a run": lambda: f"/runs/{random.choice(runs)}",
        "catalog": lambda: "/catalog",
        "a server": lambda: f"/catalog/server-{server()}",
        "the busiest server": lambda: "/catalog/server-0",
        "a tool": tool,
        "the busiest tool": lambda: "/catalog/server-0/tools/tool_0_0",
        "two versions": lambda: f"{tool()}?old=1",
        "drift": lambda: f"/drift?page={random.randint(1, 50)}",
        "setup": lambda: "/setup",
    }


def p95(site: Site, address: Callable[[], str]) -> float:
    times = [1000 * timed(lambda: site.http.get(address()).raise_for_status()) for _ in range(SAMPLES)]
    return statistics.quantiles(times, n=20, method="inclusive")[-1]


def p95_of_each(site: Site) -> dict[str, float]:
    addresses = routes(site)
    addresses |= {f"/api {name}": lambda each=each: "/api" + each() for name, each in addresses.items()}
    for query in ("", "status=error", "server=server-0", "q=billing", "since=9d&until=8d"):
        addresses[f"/api calls {query}"] = lambda query=query: f"/api/calls?{query}"
    addresses["/api status"] = lambda: "/api/status"
    return {name: p95(site, address) for name, address in addresses.items()}


def _send_without_pause(url: str, has_begun: Event) -> None:
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
        for body in present_batches(time.time_ns()):
            http.post("/v1/traces", content=body, headers=PROTOBUF).raise_for_status()
            has_begun.set()


@contextmanager
def full_ingest(site: Site) -> Iterator[None]:
    """From a process of its own, which does not hold up the one that keeps the time."""
    has_begun = multiprocessing.Event()
    sender = multiprocessing.Process(target=_send_without_pause, args=(site.url, has_begun))
    sender.start()
    try:
        assert has_begun.wait(300)
        yield
        assert sender.is_alive()
    finally:
        sender.terminate()
        sender.join()


def _rows(when: str, times: dict[str, float], target: int, each_route: bool) -> Iterator[tuple[str, str, str]]:
    if each_route:
        yield from ((f"  {name}", f"{took:.0f} ms", f"{target} ms") for name, took in times.items())
    slowest, median = max(times, key=times.__getitem__), statistics.median(times.values())
    measured = f"median route {median:.0f} ms, slowest {times[slowest]:.0f} ms ({slowest})"
    yield f"p95 of {len(times)} routes at 1,000,000 spans, {when}", measured, f"{target} ms"


def measure(kept: Path | None = None, each_route: bool = False) -> Iterator[tuple[str, str, str]]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = kept or Path(scratch)
        with Site(folder) as site:
            if not site.api("/status")["spans"]:
                fill(site)
            site.http.get("/api/runs?q=billing", timeout=600).raise_for_status()  # waits for the search index
        began = time.perf_counter()
        with Site(folder) as site:
            site.page("/")
            yield "Start to first page, at 1,000,000 spans", f"{time.perf_counter() - began:.2f} s", "1 s"
            began = time.perf_counter()
            site.page("/drift")
            yield "First Drift page after a start, 800 changes", f"{time.perf_counter() - began:.2f} s", "–"
            yield from _rows("idle", p95_of_each(site), 50, each_route)
            took = p95(site, lambda: "/calls")
            yield "p95 of Calls with its summary of every call, at 1,000,000 spans", f"{took:.0f} ms", "250 ms"
            with full_ingest(site):
                yield from _rows("under full ingest", p95_of_each(site), 200, each_route)
                memory = psutil.Process(site.process.pid).memory_info().rss / 1e6
            yield "Memory after all of those, under full ingest", f"{memory:.0f} MB", "150 MB"


if __name__ == "__main__":
    for row in measure(Path(sys.argv[1]) if sys.argv[1:] else None, each_route=True):
        print(*row, sep=" | ", flush=True)
