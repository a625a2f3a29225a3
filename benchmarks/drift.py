"""Times the comparison of two 1,000-tool lists. Run: python -m benchmarks.drift"""

import copy
import gc
import statistics
import timeit
from collections.abc import Callable, Iterator
from typing import Any

from crux_local.catalog.definitions import Definition
from crux_local.catalog.diff import diff_lists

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


def compared(edits: list[Callable[[Tool], None]], every: int = 1) -> str:
    before = [tool(number) for number in range(TOOLS)]
    after = copy.deepcopy(before)
    for number, each in enumerate(after[::every]):
        edits[number % len(edits)](each)
    old, new = ([Definition.from_wire(each, b"key") for each in side] for side in (before, after))
    return f"{statistics.median(timeit.repeat(lambda: diff_lists(old, new), gc.enable, number=1)):.2f} s"


def measure() -> Iterator[tuple[str, str, str]]:
    """Medians of five."""
    what, target = "Compare two 1,000-tool lists", "under 1 s"
    yield f"{what}, one in ten changed", compared([reword, reorder, widen, narrow, rename], every=10), target
    for label, edit in {"reordered": reorder, "widened": widen, "broken": narrow, "renamed": rename}.items():
        yield f"{what}, every tool {label}", compared([edit]), target


if __name__ == "__main__":
    for row in measure():
        print(*row, sep=" | ")
