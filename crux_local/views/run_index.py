"""Finds a stored run, and indexes everything about it that takes a pass over all its spans.

The reader keeps the index of the run on the page, so that choosing another span of a large run is quick.
"""

from collections import defaultdict
from functools import cached_property

from msgspec.structs import replace

from crux_local.errors import NotFound
from crux_local.runs.diagnosis import Diagnosis, Phase
from crux_local.runs.run import Run
from crux_local.runs.spans import SpanDetail
from crux_local.runs.steps import Step
from crux_local.runs.tokens import count_tokens
from crux_local.runs.tree import Node, merge_details
from crux_local.runs.verdict import build_verdict, steps_in_flight
from crux_local.store import run_queries
from crux_local.store.database import Connection
from crux_local.store.reports import reports_of_run
from crux_local.store.run_queries import RunRow


class RunIndex:
    """A *place* is a span's position in `run.nodes`, which is its row in the waterfall."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.verdict = build_verdict(run)
        self.tokens = count_tokens(run.nodes)
        self.failure_places = _find_failure_places(run)
        self.distinct_warnings = _distinct_warnings(run)
        self.in_flight = steps_in_flight(run) if run.is_open else []
        # Each group has the steps that differ only in when they happened and how they went, in order of time.
        # A long run has few groups, so a page works with these and not with every step.
        self.step_groups = _group_steps(run.steps)
        self._steps_by_node: dict[Node, list[Step]] = defaultdict(list)
        for step in run.steps:
            for node in (step.node, *step.inner):
                self._steps_by_node[node].append(step)

    def steps_at(self, node: Node) -> list[Step]:
        """The steps that this span traced, in whichever layer."""
        return self._steps_by_node.get(node, [])

    def groups_in(self, phase: Phase) -> list[list[Step]]:
        return [group for group in self.step_groups if group[0].phase == phase]

    def find_place(self, span: str) -> int | None:
        """`span` is a key or a span id."""
        return self._places.get(span)

    @cached_property
    def _places(self) -> dict[str, int]:
        places: dict[str, int] = {}
        for place, node in enumerate(self.run.nodes):
            for key in node.keys:
                places.setdefault(key, place)
            places.setdefault(node.span.span_id, place)
        return places


def find_run(db: Connection, run_id: str) -> RunRow:
    row = run_queries.find(db, run_id)
    if row is None:
        raise NotFound(f"there is no run or trace with the id {run_id!r}")
    return row


def read_span_detail(db: Connection, run_number: int, node: Node) -> SpanDetail | None:
    """The attributes and events of a span, which the index leaves in the database. None if the span is not stored."""
    reports = list(reports_of_run(db, run_number, node.keys))
    return merge_details(reports) if reports else None


def _find_failure_places(run: Run) -> list[int]:
    failed = {step.node for step in run.steps if step.failed}.union(run.other_failures)
    if not failed:
        return []
    # An outer span that fails because of an inner one is no further failure.
    innermost = failed - {node.parent for node in failed}
    return [place for place, node in enumerate(run.nodes) if node in innermost]


def _distinct_warnings(run: Run) -> list[Diagnosis]:
    """A long session repeats the same few warnings, and the verdict gives each only once."""
    found: dict[str, Diagnosis] = {}
    for step in run.steps:
        for warning in step.fact.warnings:
            summary = warning.summary
            if warning.cause == "schema_mismatch" and step.tool:
                # Away from its step, a mismatch has to say which tool it is about.
                summary = f"for {step.tool}, {summary}"
            found.setdefault(summary, replace(warning, summary=summary))
    return list(found.values())


def _group_steps(steps: list[Step]) -> list[list[Step]]:
    groups: dict[tuple[object, ...], list[Step]] = defaultdict(list)
    for step in steps:
        # With no tool, only its connection can tell which server a step belongs to.
        connection = None if step.server or step.tool else step.connection
        groups[step.phase, step.server, step.tool, step.remote, step.inferred, step.tool_kind, connection].append(step)
    return list(groups.values())
