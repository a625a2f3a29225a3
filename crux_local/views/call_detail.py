"""One recorded call: its message, arguments and result, the schema that it used, and how to run it again."""

from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from crux_local.errors import NotFound
from crux_local.runs import vocabulary
from crux_local.runs.arguments import masked_paths
from crux_local.runs.call_values import (
    OWN_COMMAND_SCOPE,
    CallValue,
    as_result,
    find_arguments,
    find_message,
    find_result,
)
from crux_local.runs.captured import without_captured
from crux_local.runs.diagnosis import Diagnosis
from crux_local.runs.spans import SpanDetail, server_name
from crux_local.runs.steps import Step
from crux_local.runs.tree import Node, merge_details
from crux_local.store import call_queries, inference, listings, run_queries
from crux_local.store.reports import reports_of_run
from crux_local.store.run_queries import RunRow
from crux_local.views.history import read_history
from crux_local.views.project import IMPORT_LOCK
from crux_local.views.reader import Reader, RunLink
from crux_local.views.run_steps import RunSteps
from crux_local.views.server_state import read_server_state

if TYPE_CHECKING:
    from crux_local.runtime.validation import SchemaChecker

# A call that was traced by more spans than this has its values in the first of them.
_SPANS_OF_A_STEP = 8
_CALL_ID = "crux.tool.call_id"


class ArgumentError(Struct):
    path: tuple[str | int, ...]
    message: str


class SchemaUsed(Struct):
    number: int
    latest: int
    # True where no span names the schema, so that it is only the version that the Catalog had at the time.
    is_inferred: bool
    definition_id: str


class CallTarget(Struct):
    """A tool of a server in the config."""

    server: str
    tool: str
    # True where the spans name no server, or only by its own word.
    is_inferred: bool = False


class CallDetail(Struct):
    run: RunLink
    span_id: str
    server: str | None
    tool: str | None
    status: str
    started_at: datetime
    duration_ms: float | None
    diagnosis: Diagnosis | None
    # Each is None where there was none, as for a call that a policy stopped. A result's value is a `Result`.
    message: CallValue | None
    arguments: CallValue | None
    result: CallValue | None
    flaws: list[ArgumentError]
    schema: SchemaUsed | None
    # What Run again would call. None if the config has no such server.
    target: CallTarget | None
    # Whether `crux call` or a page's form made it.
    by_hand: bool
    # The runs that repeat it, newest first.
    repeats: list[RunLink] = []


def find_argument_errors(reader: Reader, definition_id: str, arguments: dict[str, Any]) -> list[ArgumentError]:
    def make_check() -> "SchemaChecker":
        # The validator is slow to import, and most pages can do without it.
        with IMPORT_LOCK:
            from crux_local.runtime.validation import SchemaChecker

        return SchemaChecker(listings.definitions(reader.db, [definition_id])[definition_id].input_schema or {})

    check = reader.worked_out_once(("check", definition_id), make_check)
    return [ArgumentError(flaw.path, flaw.message) for flaw in check.argument_flaws(arguments)]


def is_about_a_call(step: Step) -> bool:
    """A call that a rule or a person stopped has no step of its own, but the one that stopped it."""
    return step.phase == "call" or (step.tool is not None and step.status in ("blocked", "denied"))


class RunCalls:
    """The calls of one run."""

    def __init__(self, reader: Reader, row: RunRow, *, with_captured: bool = True) -> None:
        self._reader, self._row, self._with_captured = reader, row, with_captured
        self.index = reader.run_index(row)
        self.steps = RunSteps(reader, self.index, row.n)

    def detail_of(self, node: Node) -> SpanDetail | None:
        reports = list(reports_of_run(self._reader.db, self._row.n, node.keys))
        if not reports:
            return None
        detail = merge_details(reports)
        return detail if self._with_captured else without_captured(detail)

    def _details(self, nodes: tuple[Node, ...]) -> list[SpanDetail]:
        return [detail for detail in map(self.detail_of, nodes[:_SPANS_OF_A_STEP]) if detail]

    @cached_property
    def root_attributes(self) -> dict[str, Any]:
        root = self.detail_of(self.index.run.nodes[0])
        return root.attributes if root else {}

    def step_at(self, node: Node) -> Step | None:
        steps = [step for step in self.index.steps_of.get(id(node), ()) if is_about_a_call(step)]
        return min(steps, key=lambda step: step.phase != "call", default=None)

    def message_at(self, node: Node) -> CallValue | None:
        """For a span that is no call."""
        failed = [step for step in self.index.steps_of.get(id(node), ()) if step.status == "error"]
        if failed:
            return find_message(self._details((failed[0].node, *failed[0].inner)))
        return find_message(self._details((node,))) if node.span.status == "error" else None

    def view(self, step: Step) -> CallDetail:
        shown = self.steps.view(step)
        call = CallDetail(
            run=RunLink.of(self._row),
            span_id=step.node.span.span_id,
            server=shown.server,
            tool=step.tool,
            status=shown.state,
            started_at=shown.started_at,
            duration_ms=shown.duration_ms if step.phase == "call" else None,
            diagnosis=step.diagnosis,
            message=None,
            arguments=None,
            result=None,
            flaws=[],
            schema=None,
            target=self._target(step),
            by_hand=self.root_attributes.get(vocabulary.BY_HAND) is True,
        )
        if step.phase == "call":
            self._add_values(call, step)
        else:
            call.message = self.message_at(step.node)
        if call.schema and call.arguments and isinstance(call.arguments.value, dict):
            masked = masked_paths(call.arguments.value)
            flaws = find_argument_errors(self._reader, call.schema.definition_id, call.arguments.value)
            # A mask says nothing of the value that was sent.
            call.flaws = [flaw for flaw in flaws if not any(flaw.path[: len(path)] == path for path in masked)]
        return call

    def _add_values(self, call: CallDetail, step: Step) -> None:
        details = self._details((step.node, *step.inner))
        call.arguments, call.schema = find_arguments(details), self._schema(step)
        if step.status in ("ok", "error"):
            call.result = find_result(details, failed=step.failed)
        if call.result and call.result.gap is None:
            call.result.value = as_result(call.result.value)
        if step.status == "error":
            call.message = find_message(details)
            has_message = call.message is not None and call.message.gap is None
            said = call.result.value.text if call.result and call.result.gap is None else ""
            # Where the tool answered with an error, a framework's own message may be no more than a code.
            if said and (step.details.get("tool_answered") or not has_message):
                call.message = CallValue(said)

    def _remote_name(self, step: Step, server: str) -> str:
        tool = step.tool or ""
        known = read_server_state(self._reader, server).remote_of(tool) if self._reader.knows(server) else None
        return self.steps.remote_of(step) or known or tool

    def _target(self, step: Step) -> CallTarget | None:
        configured = self._reader.authorship.configured
        server = self.steps.server_of(step)
        if step.tool is None or step.tool_kind == "local":
            return None
        if server is not None and server in configured:
            return CallTarget(server, self._remote_name(step, server), is_inferred=step.server is None)
        if server is None or server != server_name(server):
            # The name that a server gives itself is often not its id in the config.
            found = inference.candidates(self._reader.db, step.tool, among=configured.keys())
            if len(found) == 1:
                return CallTarget(found[0].server, found[0].remote_name, is_inferred=True)
            if server and server_name(server) in configured:
                return CallTarget(server_name(server), self._remote_name(step, server), is_inferred=True)
        return None

    def _schema(self, step: Step) -> SchemaUsed | None:
        server = self.steps.server_of(step)
        if server is None or not self._reader.knows(server):
            return None
        known = read_history(self._reader, server).versions.get(self._remote_name(step, server), ())
        versions = [version for version in known if version.has_definition]
        earlier = [version for version in versions if version.first.at <= (step.end or step.start)]
        fingerprint = step.details.get("input_fingerprint")
        for version in [*reversed(earlier), *versions[len(earlier) :]]:
            definition = version.entry.definition
            if fingerprint is None or fingerprint == self._input_fingerprint(definition):
                return SchemaUsed(version.number, versions[-1].number, fingerprint is None, definition)
        return None

    def _input_fingerprint(self, definition: str) -> str | None:
        def fingerprints() -> tuple[str | None, str | None]:
            return listings.definitions(self._reader.db, [definition])[definition].fingerprints()

        return self._reader.worked_out_once(definition, fingerprints)[0]

    def was_rewritten(self, call: Step) -> bool:
        """Whether a hook of the config changed its arguments. An app's own middleware has no part in a repeat."""
        detail = self.detail_of(call.node)
        if detail is None or detail.origin.scope != OWN_COMMAND_SCOPE:
            return False
        for step in reversed(self.index.run.steps):
            if step.details.get("action") == "rewrite" and step.tool == call.tool and step.start <= call.start:
                hook = self.detail_of(step.node)
                if hook and hook.attributes.get(_CALL_ID) == detail.attributes.get(_CALL_ID):
                    return True
        return False

    def with_repeats(self, step: Step) -> CallDetail:
        call, db = self.view(step), self._reader.db
        numbers = []
        for number, run_id in call_queries.repeats_of(db, call.span_id):
            repeated = run_queries.find(db, run_id) if isinstance(run_id, str) else None
            if repeated and repeated.n == self._row.n:
                numbers.append(number)
        links = self._reader.run_links(numbers)
        call.repeats = [links[number] for number in numbers]
        return call

    def outcome(self) -> CallDetail | None:
        """For a run that was made for one call: that call, or else the step that kept it from being made."""
        steps = self.index.run.steps
        step = next((step for step in steps if step.phase == "call"), None) or self.index.verdict.step
        return self.view(step) if step else None


def _run_with(reader: Reader, span: str) -> RunRow:
    rows = list(run_queries.by_numbers(reader.db, call_queries.runs_with_span(reader.db, span)).values())
    if len(rows) > 1:
        choices = " or ".join(f"{row.id}/{span}" for row in rows[:5])
        raise NotFound(f"several runs have a span with that id. Give {choices}")
    if not rows:
        raise NotFound(f"there is no span with the id {span!r}. `crux calls` lists the ids of calls")
    return rows[0]


def find_call(reader: Reader, span: str, run_id: str = "") -> CallDetail:
    row = run_queries.find(reader.db, run_id) if run_id else _run_with(reader, span)
    if row is None:
        raise NotFound(f"there is no run or trace with the id {run_id!r}")
    calls = RunCalls(reader, row)
    node = calls.index.run.nodes[calls.index.place_of(span)]
    step = calls.step_at(node) if span in (node.span.span_id, *node.keys) else None
    if step is None:
        raise NotFound(f"{span!r} is not the span of a tool call. `crux calls` lists the ids of calls")
    call = calls.view(step)
    if call.arguments:
        call.arguments.is_rewritten = calls.was_rewritten(step)
    return call
