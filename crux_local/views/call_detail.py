"""One recorded call: its message, arguments and result, or why they are missing, and how to run it again."""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from crux_local.errors import NotFound
from crux_local.privacy.settings import Capture
from crux_local.runs import vocabulary
from crux_local.runs.arguments import ArgumentPath, masked_paths, path_text
from crux_local.runs.call_values import (
    OWN_COMMAND_SCOPE,
    CallValue,
    MissingReason,
    as_result,
    find_arguments,
    find_message,
    find_result,
)
from crux_local.runs.captured import without_captured
from crux_local.runs.diagnosis import Diagnosis
from crux_local.runs.problems import is_about_listing
from crux_local.runs.spans import REPORTED, SpanDetail, server_name
from crux_local.runs.steps import Step
from crux_local.runs.tree import Node
from crux_local.store import call_queries, inference, run_queries
from crux_local.store.run_queries import RunRow
from crux_local.views.history import read_history
from crux_local.views.project import IMPORT_LOCK
from crux_local.views.reader import Reader, RunLink
from crux_local.views.run_index import find_run, read_span_detail
from crux_local.views.run_steps import RunSteps
from crux_local.views.server_state import read_server_state

if TYPE_CHECKING:
    from crux_local.runtime.validation import SchemaChecker

# A call that was traced by more spans than this has its values in the first of them.
_SPANS_OF_A_STEP = 8


class ArgumentError(Struct):
    """A value in the arguments that does not fit the tool's schema."""

    path: ArgumentPath
    message: str

    @property
    def text(self) -> str:
        return f"{path_text(self.path)}: {self.message}" if self.path else self.message


class SchemaUsed(Struct):
    """The version of its tool that a call was made with."""

    number: int
    # The number of the tool's latest version.
    latest: int
    # True where no span names the schema, so that it is only the version that the Catalog had at the time.
    is_inferred: bool
    definition_id: str

    @property
    def label(self) -> str:
        return f"version {self.number}, " + ("current" if self.number == self.latest else f"now {self.latest}")


class CallTarget(Struct):
    """A tool of a server in the config."""

    server: str
    tool: str
    # True where the spans name no server, or only by the name that it gives itself.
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
    # These three are None where the call had no such value, as when a policy stopped it.
    # A result's value is a `CallResult`.
    message: CallValue | None
    arguments: CallValue | None
    result: CallValue | None
    argument_errors: list[ArgumentError]
    schema: SchemaUsed | None
    # What Run again would call. None if the config has no such server.
    target: CallTarget | None
    # Whether `crux call` or a page's form made it.
    by_hand: bool
    # The runs that repeat it, newest first.
    repeats: list[RunLink] = []


def find_call(reader: Reader, span: str, run_id: str = "") -> CallDetail:
    """`span` is a span's id or key. Without `run_id`, it must be in just one run."""
    calls = RunCalls(reader, find_run(reader.db, run_id) if run_id else _find_run_with_span(reader, span))
    place = calls.index.find_place(span)
    step = None if place is None else calls.find_call_step(calls.index.run.nodes[place])
    if step is None:
        raise NotFound(f"{span!r} is not the span of a tool call. `crux calls` lists the ids of calls")
    call = calls.view(step)
    if call.arguments:
        call.arguments.is_rewritten = calls.was_rewritten(step)
    return call


def _find_run_with_span(reader: Reader, span: str) -> RunRow:
    rows = list(run_queries.by_numbers(reader.db, call_queries.runs_with_span(reader.db, span)).values())
    if len(rows) > 1:
        choices = " or ".join(f"{row.id}/{span}" for row in rows[:5])
        raise NotFound(f"several runs have a span with that id. Give {choices}")
    if not rows:
        raise NotFound(f"there is no span with the id {span!r}. `crux calls` lists the ids of calls")
    return rows[0]


class RunCalls:
    """Makes the views of one run's calls."""

    def __init__(self, reader: Reader, row: RunRow, *, with_captured: bool = True) -> None:
        self._reader = reader
        self._row = row
        self._with_captured = with_captured
        self.index = reader.run_index(row)
        self.steps = RunSteps(reader, self.index, row.n)

    def read_detail(self, node: Node) -> SpanDetail | None:
        detail = read_span_detail(self._reader.db, self._row.n, node)
        return detail if self._with_captured or detail is None else without_captured(detail)

    def _read_details(self, *nodes: Node) -> list[SpanDetail]:
        return [detail for detail in map(self.read_detail, nodes[:_SPANS_OF_A_STEP]) if detail]

    @cached_property
    def root_attributes(self) -> dict[str, Any]:
        root = self.read_detail(self.index.run.nodes[0])
        return root.attributes if root else {}

    def find_call_step(self, node: Node) -> Step | None:
        """The call that this span traced. A call that a rule or a person stopped has only the step that stopped it."""
        steps = self.index.steps_at(node)
        call = next((step for step in steps if step.phase == "call"), None)
        stopped = (step for step in steps if step.tool is not None and step.was_stopped)
        return call or next((step for step in stopped if not is_about_listing(step)), None)

    def find_message(self, node: Node) -> CallValue | None:
        """The error message of a span that is no call."""
        failed = next((step for step in self.index.steps_at(node) if step.status == "error"), None)
        if failed:
            return find_message(self._read_details(failed.node, *failed.inner))
        return find_message(self._read_details(node)) if node.span.status == "error" else None

    def find_repeats(self, step: Step) -> list[RunLink]:
        """The runs that repeat this call, newest first."""
        numbers = []
        for number, run_id in call_queries.find_repeating_runs(self._reader.db, step.node.span.span_id):
            # A span of another run can have the same id.
            repeated = run_queries.find(self._reader.db, run_id) if isinstance(run_id, str) else None
            if repeated and repeated.n == self._row.n:
                numbers.append(number)
        links = self._reader.run_links(numbers)
        return [links[number] for number in numbers]

    def view_only_call(self) -> CallDetail | None:
        """For a run that was made for one call: that call, or else the step that kept it from being made."""
        call = next((step for step in self.index.run.steps if step.phase == "call"), None)
        step = call or self.index.verdict.step
        return self.view(step) if step else None

    def view(self, step: Step) -> CallDetail:
        step_view = self.steps.view(step)
        call = CallDetail(
            run=RunLink.from_row(self._row),
            span_id=step.node.span.span_id,
            server=step_view.server,
            tool=step.tool,
            status=step_view.state,
            started_at=step_view.started_at,
            duration_ms=step_view.duration_ms if step.phase == "call" else None,
            diagnosis=step.diagnosis,
            message=None,
            arguments=None,
            result=None,
            argument_errors=[],
            schema=None,
            target=self._find_target(step),
            by_hand=self.root_attributes.get(vocabulary.BY_HAND) is True,
        )
        if step.phase == "call":
            self._add_values(call, step)
        else:
            call.message = self.find_message(step.node)
        return call

    def _add_values(self, call: CallDetail, step: Step) -> None:
        details = self._read_details(step.node, *step.inner)
        call.arguments = find_arguments(details)
        call.schema = self._find_schema(step)
        if call.schema and isinstance(call.arguments.value, dict):
            masked = masked_paths(call.arguments.value)
            errors = find_argument_errors(self._reader, call.schema.definition_id, call.arguments.value)
            # A mask says nothing of the value that was sent.
            call.argument_errors = [
                error for error in errors if not any(error.path[: len(path)] == path for path in masked)
            ]

        if step.status in ("ok", "error"):
            call.result = find_result(details, failed=step.failed)
        result_text = ""
        if call.result and call.result.why_missing is None:
            call.result.value = as_result(call.result.value)
            result_text = call.result.value.text
        if step.status == "error":
            call.message = find_message(details)
            has_message = call.message is not None and call.message.why_missing is None
            # Where the tool answered with an error, a framework's own message may be no more than a code.
            if result_text and (step.details.get("tool_answered") or not has_message):
                call.message = CallValue(result_text)

    def _remote_name(self, step: Step, server: str) -> str:
        tool = step.tool or ""
        return self.steps.find_remote_name(step) or find_remote_name(self._reader, server, tool) or tool

    def _find_target(self, step: Step) -> CallTarget | None:
        if step.tool is None or step.tool_kind == "local":
            return None
        configured = self._reader.declared.configured
        server = self.steps.find_server(step)
        if server is not None and server in configured:
            return CallTarget(server, self._remote_name(step, server), is_inferred=step.server is None)
        if server is not None and not server.startswith(REPORTED):
            return None
        # The name that a server gives itself is often not its id in the config, so the tool's name is tried first.
        found = inference.candidates(self._reader.db, step.tool, among=configured.keys())
        if len(found) == 1:
            return CallTarget(found[0].server, found[0].remote_name, is_inferred=True)
        if server and server_name(server) in configured:
            return CallTarget(server_name(server), self._remote_name(step, server), is_inferred=True)
        return None

    def _find_schema(self, step: Step) -> SchemaUsed | None:
        """The version with the call's fingerprint or, if its span has none, the latest version at the time."""
        server = self.steps.find_server(step)
        if server is None or not self._reader.knows(server):
            return None
        known = read_history(self._reader, server).versions.get(self._remote_name(step, server), ())
        versions = [version for version in known if version.has_definition]
        earlier = [version for version in versions if version.first.at <= (step.end or step.start)]
        later = versions[len(earlier) :]
        fingerprint = step.details.get("input_fingerprint")
        for version in [*reversed(earlier), *later]:
            definition_id = version.entry.definition
            if fingerprint is None or fingerprint == self._reader.input_fingerprint(definition_id):
                return SchemaUsed(
                    number=version.number,
                    latest=versions[-1].number,
                    is_inferred=fingerprint is None,
                    definition_id=definition_id,
                )
        return None

    def was_rewritten(self, call: Step) -> bool:
        """Whether a hook of the config changed the arguments. An app's own middleware has no part in a repeat."""
        detail = self.read_detail(call.node)
        if detail is None or detail.origin.scope != OWN_COMMAND_SCOPE:
            return False
        call_id = detail.attributes.get(vocabulary.CALL_ID)
        for step in reversed(self.index.run.steps):
            if step.details.get("action") == "rewrite" and step.tool == call.tool and step.start <= call.start:
                hook = self.read_detail(step.node)
                if hook and hook.attributes.get(vocabulary.CALL_ID) == call_id:
                    return True
        return False


def find_remote_name(reader: Reader, server: str, tool: str) -> str | None:
    """The name under which the server lists the tool, or None if the Catalog does not know the tool."""
    return read_server_state(reader, server).find_remote_name(tool) if reader.knows(server) else None


def find_argument_errors(reader: Reader, definition_id: str, arguments: dict[str, Any]) -> list[ArgumentError]:
    def make_checker() -> "SchemaChecker":
        # The validator is slow to import, and most pages can do without it.
        with IMPORT_LOCK:
            from crux_local.runtime.validation import SchemaChecker

        return SchemaChecker(reader.definition(definition_id).input_schema or {})

    checker = reader.cache_by_content(("check", definition_id), make_checker)
    return [ArgumentError(error.path, error.message) for error in checker.list_argument_violations(arguments)]


def capture_advice(values: Mapping[str, CallValue | None], capturing: Capture) -> list[str]:
    """Says why each missing value is missing, and what would keep it.

    `values` has any of `message`, `arguments` and `result`. `capturing` is what the project captures now.
    """
    missing: dict[MissingReason, list[str]] = {}
    for name, value in values.items():
        if value and value.why_missing:
            missing.setdefault(value.why_missing, []).append(name)
    return [_explain_missing(names, reason, capturing) for reason, names in missing.items()]


def _explain_missing(names: list[str], reason: MissingReason, capturing: Capture) -> str:
    *others, last = names
    what = f"the {', '.join(others)} and {last}" if others else f"the {last}"
    needed = {"errors" if name == "message" else "payloads" for name in names}
    is_on = needed <= capturing
    kinds = sorted(needed | capturing)
    setting = f"`capture = {json.dumps(kinds)}` under `[privacy]` in crux.toml"
    if capturing:
        # TOML allows a key only once.
        setting += ", in place of any `capture` that is there"
    and_here = "" if is_on else f", and put {setting}"
    match reason:
        case "receiver" if is_on:
            return f"Capture did not keep {what}. It is on now, so the next call will show more."
        case "receiver":
            return f"Capture was off for {what}. For the next call, put {setting}."
        case "removed" if is_on:
            return f"`crux prune --captured` removed {what}. Capture is on, so the next call will show more."
        case "removed":
            return f"`crux prune --captured` removed {what}. To keep those of the next call, put {setting}."
        case "command":
            return (
                f"The command that made this run did not capture {what}. With {setting}, the next one will. "
                "A tap follows that at once, and a gateway reads it when it starts."
            )
        case "app":
            return f"The app did not send {what}. Start it with `CRUX_CAPTURE={','.join(kinds)}`{and_here}."
        case "crux_otel":
            return f"Crux's OpenTelemetry export never sends {what}. Add `withDevtools` to the app{and_here}."
        case "never":
            return f"This sender never sends {what}, whatever is captured here."
        case "too_large":
            return f"The span was over the limits, and lost {what}."
    return f"This sender did not send {what}. If it has a setting for recording content, turn that on{and_here}."
