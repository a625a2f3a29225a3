"""Formats rows and tables, and puts them between their markers in docs/performance.md."""

import os
import platform
import re
import sqlite3
from collections.abc import Sequence
from pathlib import Path

import psutil

DOCUMENT = Path(__file__).parents[1] / "docs" / "performance.md"
HEADINGS = ("Measure", "Measured", "Target")

Row = Sequence[str]


def row(measure: str, measured: str, target: str = "–", *, is_met: bool = True) -> Row:
    return [measure, measured if is_met else f"**{measured}**", target]


def seconds_row(measure: str, seconds: float, target: float | None = None) -> Row:
    if target is None:
        return row(measure, f"{seconds:.2f} s")
    return row(measure, f"{seconds:.2f} s", f"{target:g} s", is_met=seconds <= target)


def milliseconds_row(measure: str, seconds: float, target_ms: int | None = None) -> Row:
    milliseconds = seconds * 1000
    if target_ms is None:
        return row(measure, f"{milliseconds:.0f} ms")
    return row(measure, f"{milliseconds:.0f} ms", f"{target_ms} ms", is_met=milliseconds <= target_ms)


def megabytes_row(measure: str, megabytes: float, target: int) -> Row:
    return row(measure, f"{megabytes:.0f} MB", f"{target} MB", is_met=megabytes <= target)


def format_row(cells: Row) -> str:
    return f"| {' | '.join(cells)} |"


def replace_section(document: Path, name: str, content: str) -> None:
    """Replaces what stands between `<!-- NAME -->` and the next `<!-- end -->`."""
    start, end = f"<!-- {name} -->", "<!-- end -->"
    before, _, rest = document.read_text(encoding="utf-8").partition(start)
    if end not in rest:
        raise ValueError(f"{document} has no {start} with an {end} after it")
    after = rest.partition(end)[2]
    document.write_text(f"{before}{start}\n{content}\n\n{end}{after}", encoding="utf-8")


def describe_machine() -> str:
    model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    processor = model[1] if model else platform.machine()
    cores = len(os.sched_getaffinity(0))
    memory = psutil.virtual_memory().total / 2**30
    return (
        f"Measured on {platform.system()} with {cores} cores ({processor}), {memory:.0f} GiB of memory, "
        f"Python {platform.python_version()} and SQLite {sqlite3.sqlite_version}."
    )
