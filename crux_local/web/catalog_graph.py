"""Lays out the graph of who uses and provides what."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from msgspec import Struct

from crux_local.views.catalog import Catalog
from crux_local.web.links import server_url

MOST_IN_A_COLUMN = 14
ROW_HEIGHT = 32


class Box(Struct, frozen=True):
    label: str
    url: str | None = None
    state: str | None = None


class Graph(Struct):
    headings: list[str]
    # Each box with the height of its middle.
    columns: list[list[tuple[Box, float]]]
    # For each gap between columns, the heights at which each line starts and ends.
    lines: list[list[tuple[float, float]]]
    height: int
    left_out: int


def _graph(columns: dict[str, Sequence[Box]], edges: Iterable[tuple[Box, Box]]) -> Graph:
    shown = {heading: boxes[:MOST_IN_A_COLUMN] for heading, boxes in columns.items() if boxes}
    rows = max(map(len, shown.values()), default=0)
    heights = [
        {box: (n + (rows - len(boxes) + 1) / 2) * ROW_HEIGHT for n, box in enumerate(boxes)} for boxes in shown.values()
    ]
    edges = list(edges)
    lines = [
        [(left[start], right[end]) for start, end in edges if start in left and end in right]
        for left, right in pairwise(heights)
    ]
    left_out = sum(map(len, columns.values())) - sum(map(len, shown.values()))
    return Graph(list(shown), [list(column.items()) for column in heights], lines, rows * ROW_HEIGHT, left_out)


def catalog_graph(catalog: Catalog) -> Graph:
    servers = {each.id: Box(each.id, server_url(each.id), each.status) for each in catalog.servers}
    edges = [(Box(each.user.id), servers[id]) for each in catalog.relations for id in each.servers]
    # With those who use the same server together, fewer lines cross.
    edges.sort(key=lambda edge: edge[1].label)
    users, used = ([*dict.fromkeys(edge[side] for edge in edges)] for side in (0, 1))
    return _graph({"Prompt, context or config": users, "uses server": used}, edges)
