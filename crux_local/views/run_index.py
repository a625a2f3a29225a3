"""What takes a pass over a whole run to find. It is kept, so that choosing another span of a large run is quick."""

from collections import defaultdict
from functools import cached_property

from msgspec.structs import replace

from crux_local.runs.diagnosis import Diagnosis
from crux_local.runs.run import Run
from crux_local.runs.steps import Step
from crux_local.runs.tokens import count_tokens
from crux_local.runs.verdict import build_verdict, steps_in_flight


def _failures(run: Run) -> list[int]:
    failed = [*(step.node for step in run.steps if step.failed), *run.other_failures]
    # An outer span that fails because of an inner one is no further failure.
    innermost = set(map(id, failed)) - {id(node.parent) for node in failed}
    return [n for n, node in enumerate(run.nodes) if id(node) in innermost] if failed else []


def _distinct_warnings(run: Run) -> list[Diagnosis]:
    """Away from its step, a mismatch has to say which tool it is about. A long session repeats the same few."""
    found: dict[str, Diagnosis] = {}
    for step in run.steps:
        for warning in step.fact.warnings:
            summary = warning.summary
            if warning.cause == "schema_mismatch" and step.tool:
                summary = f"for {step.tool}, {summary}"
            found.setdefault(summary, replace(warning, summary=summary))
    return list(found.values())


class RunIndex:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.verdict = build_verdict(run)
        self.tokens = count_tokens(run.nodes)
        # Places in the waterfall.
        self.failures = _failures(run)
        self.warnings = [warning for step in run.steps for warning in step.fact.warnings]
        self.distinct_warnings = _distinct_warnings(run)
        self.in_flight = steps_in_flight(run) if run.is_open else []
        # By the `id` of every node that traced the step.
        self.steps_of: dict[int, list[Step]] = defaultdict(list)
        # Steps that differ only in when they happened and how they went, each group in order of time.
        self.alike: dict[tuple[object, ...], list[Step]] = defaultdict(list)
        for step in run.steps:
            # With no tool, only its connection can tell which server a step belongs to.
            connection = None if step.server or step.tool else step.connection
            traits = (step.phase, step.server, step.tool, step.remote, step.inferred, step.tool_kind, connection)
            self.alike[traits].append(step)
            for node in (step.node, *step.inner):
                self.steps_of[id(node)].append(step)

    def place_of(self, span: str | None) -> int:
        """By key or span id. The first span stands in for one that is not there."""
        return self._places.get(span, 0) if span else 0

    @cached_property
    def _places(self) -> dict[str, int]:
        places: dict[str, int] = {}
        for n, node in enumerate(self.run.nodes):
            for name in (*node.keys, node.span.span_id):
                places.setdefault(name, n)
        return places
