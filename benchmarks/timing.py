"""Times work and commands, and reads what a process and its children use."""

import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from tests.support.site import Site, crux

_IDLE_CHECK_SECONDS = 0.4


def timed(work: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def median_of(repeats: int, trial: Callable[[], float]) -> float:
    return statistics.median(trial() for _ in range(repeats))


def time_command(folder: Path, *arguments: object, exit_status: int = 0) -> float:
    """The seconds that a whole `crux` command takes, from the start of Python to its exit."""
    began = time.perf_counter()
    finished = crux(*arguments, cwd=folder)
    seconds = time.perf_counter() - began
    assert finished.returncode == exit_status and "Traceback" not in finished.stderr, finished
    return seconds


def time_to_first_page(folder: Path, *options: str) -> float:
    began = time.perf_counter()
    with Site(folder, *options) as site:
        site.page("/")
        return time.perf_counter() - began


def wait_for_search_index(site: Site) -> None:
    """A search answers only when every run has been indexed."""
    site.http.get("/api/runs?q=billing", timeout=600).raise_for_status()


def wait_until_idle(pid: int) -> None:
    """Waits for background work, such as what `crux local` loads after it starts."""
    while True:
        before = _cpu_seconds(pid)
        time.sleep(_IDLE_CHECK_SECONDS)
        if _cpu_seconds(pid) - before < 0.1 * _IDLE_CHECK_SECONDS:
            return


def resident_megabytes(pid: int) -> float:
    return sum(process.memory_info().rss for process in _process_tree(pid)) / 1e6


def peak_megabytes(pid: int) -> float:
    statuses = [Path(f"/proc/{process.pid}/status").read_text() for process in _process_tree(pid)]
    return sum(int(re.search(r"VmHWM:\s+(\d+)", status)[1]) for status in statuses) * 1024 / 1e6


def _cpu_seconds(pid: int) -> float:
    times = [process.cpu_times() for process in _process_tree(pid)]
    return sum(each.user + each.system for each in times)


def _process_tree(pid: int) -> list[psutil.Process]:
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]
