"""Times `crux diff` of two large listings, and of schemas that are built to be costly."""

import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.costly_schemas import OTHER_COSTLY_SCHEMAS, Schema, doubling_references
from benchmarks.tables import Row, row, seconds_row
from benchmarks.timing import median_of, time_command
from benchmarks.workloads import Tool, search_tools
from tests.support.site import CRUX

DIFF = ("diff", "old.json", "new.json", "--fail-on", "never")
_GIVE_UP_SECONDS = 5
# A child starts with its parent's peak, so the command is started from a small process and not from this one.
_MEASURE = f"""
import contextlib, resource, subprocess, sys, time
began = time.perf_counter()
with contextlib.suppress(subprocess.TimeoutExpired):
    subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL, timeout={_GIVE_UP_SECONDS})
print(time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def measure(bench: Bench) -> Iterator[Row]:
    folder = bench.new_folder()

    def time_diff(old: list[Tool], new: list[Tool]) -> float:
        write_listings(folder, old, new)
        return median_of(bench.scaled(3), lambda: time_command(folder, *DIFF))

    start = time_diff(search_tools(1), edited_tools(1, narrow))
    count = bench.scaled(1000)
    listings = {
        "one in ten changed": tools_with_mixed_edits(count),
        "every one reordered": edited_tools(count, reorder),
        "every one widened": edited_tools(count, widen),
        "every one broken": edited_tools(count, narrow),
        "every one renamed": edited_tools(count, rename),
    }
    for name, new in listings.items():
        yield seconds_row(f"{count:,} tools, {name}", time_diff(search_tools(count), new) - start, target=1)

    def costly_row(name: str, seconds: float, details: str) -> Row:
        took = f"stopped after {_GIVE_UP_SECONDS} s" if seconds >= _GIVE_UP_SECONDS else f"{seconds - start:.2f} s"
        return row(name, took + details, "1 s", is_met=seconds - start <= 1)

    seconds, megabytes = _measure_costly_schema(folder, doubling_references)
    yield costly_row("A change behind 40 doubling `$ref`s", seconds, f", {megabytes:.0f} MB")

    times, peaks = {}, {}
    for name, build in OTHER_COSTLY_SCHEMAS.items():
        times[name], peaks[name] = _measure_costly_schema(folder, build)
        print(f"    {name}: {times[name]:.2f} s with the start, {peaks[name]:.0f} MB", flush=True)
    slowest = max(times, key=times.get)
    details = f" ({slowest}); at most {max(peaks.values()):.0f} MB"
    yield costly_row(f"The slowest of {len(times)} other costly schemas", times[slowest], details)


def write_listings(folder: Path, old: list[Tool], new: list[Tool]) -> None:
    (folder / "old.json").write_text(json.dumps(old))
    (folder / "new.json").write_text(json.dumps(new))


def _measure_costly_schema(folder: Path, build: Callable[[Schema], Schema]) -> tuple[float, float]:
    """The seconds and the peak megabytes of a diff in which the innermost type narrows."""
    old, new = ({"name": "costly", "inputSchema": build({"type": kind})} for kind in ("number", "integer"))
    write_listings(folder, [old], [new])
    seconds, peak_kib = subprocess.check_output([sys.executable, "-c", _MEASURE, *CRUX, *DIFF], cwd=folder).split()
    return float(seconds), int(peak_kib) * 1024 / 1e6


def edited_tools(count: int, edit: Callable[[Tool], None]) -> list[Tool]:
    tools = search_tools(count)
    for tool in tools:
        edit(tool)
    return tools


def tools_with_mixed_edits(count: int) -> list[Tool]:
    edits = [narrow, reword, reorder, widen, rename]
    tools = search_tools(count)
    for number, tool in enumerate(tools[::10]):
        edits[number % len(edits)](tool)
    return tools


def reword(tool: Tool) -> None:
    tool["description"] += " Results are ranked."


def reorder(tool: Tool) -> None:
    tool["inputSchema"]["required"].reverse()


def widen(tool: Tool) -> None:
    tool["inputSchema"]["properties"]["page"] = {"type": "integer"}


def narrow(tool: Tool) -> None:
    tool["inputSchema"]["properties"]["limit"]["maximum"] = 50


def rename(tool: Tool) -> None:
    tool["name"] = tool["name"].replace("search", "find")
