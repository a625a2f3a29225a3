"""Times `crux diff` of two large listings, and of a schema that is built to be costly."""

import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.tables import Row, row, seconds_row
from benchmarks.timing import median_of, time_command
from benchmarks.workloads import Tool, search_tools
from tests.support.site import CRUX

DIFF = ("diff", "old.json", "new.json", "--fail-on", "never")
# A child starts with its parent's peak, so the command is started from a small process and not from this one.
_PRINT_PEAK_KIB = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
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

    for keyword in ("properties", "allOf", "anyOf"):
        old, new = (doubling_tool(keyword, innermost) for innermost in ("string", "integer"))
        seconds = time_diff([old], [new]) - start
        measured = f"{max(seconds, 0):.2f} s, {_peak_megabytes_of_diff(folder):.0f} MB"
        yield row(f"A change behind 40 doubling `$ref`s, in `{keyword}`", measured, "1 s", is_met=seconds <= 1)


def write_listings(folder: Path, old: list[Tool], new: list[Tool]) -> None:
    (folder / "old.json").write_text(json.dumps(old))
    (folder / "new.json").write_text(json.dumps(new))


def _peak_megabytes_of_diff(folder: Path) -> float:
    return int(subprocess.check_output([sys.executable, "-c", _PRINT_PEAK_KIB, *CRUX, *DIFF], cwd=folder)) * 1024 / 1e6


def doubling_tool(keyword: str, innermost_type: str) -> Tool:
    """Each of 40 definitions refers twice to the next, so the schema has 2**40 paths."""
    definitions = {"d40": {"type": innermost_type}}
    for n in range(40):
        reference = {"$ref": f"#/$defs/d{n + 1}"}
        if keyword == "properties":
            properties = {"left": reference, "right": reference}
            definitions[f"d{n}"] = {"type": "object", "properties": properties, "required": list(properties)}
        else:
            definitions[f"d{n}"] = {keyword: [reference, reference]}
    schema = {"type": "object", "properties": {"value": {"$ref": "#/$defs/d0"}}, "$defs": definitions}
    return {"name": "doubling", "inputSchema": schema}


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
