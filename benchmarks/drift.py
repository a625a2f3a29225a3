"""Times the comparison of two 1,000-tool lists. Run: python benchmarks/drift.py"""

import copy
import os
import platform
import statistics
import time
from collections.abc import Callable
from typing import Any

from crux_local.catalog.definitions import Definition
from crux_local.catalog.diff import diff_lists
from crux_local.catalog.digest import definition_digest

TOOLS = 1_000
Tool = dict[str, Any]


def tool(number: int) -> Tool:
    properties = {
        "query": {"type": "string", "description": f"What to look for in collection {number}.", "maxLength": 200},
        "limit": {"type": "integer", "minimum": 1, "maximum": 100 + number, "default": 10},
        "order": {"type": "string", "enum": ["newest", "oldest", "best"]},
        "filter": {
            "type": "object",
            "properties": {
                "tags": {"type": "array", "items": {"type": "string"}},
                f"owner_{number}": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            },
        },
    }
    schema = {"type": "object", "properties": properties, "required": ["query", "order"]}
    return {"name": f"search_{number}", "description": f"Search collection {number}.", "inputSchema": schema}


def reword(each: Tool) -> None:
    each["description"] += " Results are ranked."


def reorder(each: Tool) -> None:
    each["inputSchema"]["required"].reverse()


def widen(each: Tool) -> None:
    each["inputSchema"]["properties"]["page"] = {"type": "integer"}


def narrow(each: Tool) -> None:
    each["inputSchema"]["properties"]["limit"]["maximum"] = 50


def rename(each: Tool) -> None:
    each["name"] = each["name"].replace("search", "find")


def seconds(work: Callable[[], object]) -> str:
    times = []
    for _ in range(5):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return f"median {statistics.median(times):.3f} s, slowest {max(times):.3f} s"


def compare(label: str, edits: list[Callable[[Tool], None]], every: int = 1) -> None:
    before = [tool(number) for number in range(TOOLS)]
    after = copy.deepcopy(before)
    for number, each in enumerate(after[::every]):
        edits[number % len(edits)](each)
    old, new = ([Definition.from_wire(each, b"key") for each in side] for side in (before, after))
    timing = seconds(lambda: diff_lists(old, new))
    diff = diff_lists(old, new)
    print(f"{label:<22}{timing}  ({len(diff.changed)} changed, {len(diff.renamed)} renamed, {diff.severity})")


if __name__ == "__main__":
    print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores")
    compare("one in ten changed", [reword, reorder, widen, narrow, rename], every=10)
    for edit in (reword, reorder, widen, narrow, rename):
        compare(f"{edit.__name__} every tool", [edit])
    definitions = [Definition.from_wire(tool(number), b"key") for number in range(TOOLS)]
    print(f"{'digest every tool':<22}{seconds(lambda: [definition_digest(each) for each in definitions])}")
