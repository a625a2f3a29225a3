"""One use of a prompt, which is one run: its servers are connected and discovered, called, and closed."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import anyio

from crux_local.errors import CruxError
from crux_local.runtime.approval import Approval, ApprovalInvalid, ApprovalRequired
from crux_local.runtime.cancellation import run_to_completion
from crux_local.runtime.connection import Connection, LiveDiscovery, record_discoveries
from crux_local.runtime.failure import SourceError
from crux_local.runtime.governor import Governor
from crux_local.runtime.protocol import OnProgress
from crux_local.runtime.results import ToolResult
from crux_local.runtime.schemas import refers_to_network
from crux_local.runtime.sources import Source
from crux_local.runtime.tools import Tool, ToolCall, exposed_tools, new_call_id
from crux_local.runtime.tracing import StepPrivacy, TracedRun

logger = logging.getLogger(__name__)


class Tools:
    """The tools of an open prompt. Iterating gives each `Tool`; `in` and `[]` take an exposed name."""

    def __init__(self, run: TracedRun, sources: Sequence[Source], governor: Governor, context: Any, scope: str | None):
        self.run = run
        # Exposed names that an allowlist expects and no server listed.
        self.unavailable: tuple[str, ...] = ()
        self._connections = [Connection(source) for source in sources]
        self._governor = governor
        self._context = context
        self._scope = scope
        self._tools: dict[str, Tool] = {}
        # The ids of approval requests that this run has made, and that have not been answered in it.
        self._unanswered: set[str] = set()
        self._closed = False

    def __iter__(self) -> Iterator[Tool]:
        return iter(self._tools.values())

    def __len__(self) -> int:
        return len(self._tools)

    def __contains__(self, name: object) -> bool:
        return name in self._tools

    def __getitem__(self, name: str) -> Tool:
        return self._tools[name]

    @property
    def names(self) -> list[str]:
        return list(self._tools)

    async def call(
        self,
        name: str,
        arguments: Mapping[str, Any] | None = None,
        *,
        call_id: str | None = None,
        approval: Approval | None = None,
        on_progress: OnProgress | None = None,
    ) -> ToolResult:
        """Anything the model should hear of, a refusal or a failure included, comes back as the result.

        Raises `ApprovalRequired` or `ApprovalInvalid`.
        """
        _check_approvals([] if approval is None else [approval])
        if not call_id:
            call_id = approval.request.call_id if approval else new_call_id()
        # Arguments that are no mapping are passed on, so that the model is told of its mistake.
        given: Any = dict(arguments) if isinstance(arguments, Mapping) else arguments
        results = await self._govern([(ToolCall(name, given or {}, call_id), approval)], on_progress)
        return results[0]

    async def call_all(self, calls: Sequence[ToolCall], approvals: Iterable[Approval] = ()) -> list[ToolResult]:
        """Makes the calls of one model turn, in order. If any needs approval, none is made."""
        calls = _with_distinct_ids(calls)
        answers = {answer.request.call_id: answer for answer in _check_approvals(list(approvals))}
        paired = [(call, answers.pop(call.id, None)) for call in calls]
        # An approval whose call id is not in this turn goes with a call of the same tool, where it is found invalid.
        for stray in answers.values():
            for index, (call, answer) in enumerate(paired):
                if answer is None and stray.approved and call.name == stray.request.tool:
                    paired[index] = call, stray
                    break
        return await self._govern(paired, None)

    async def _govern(
        self, calls: Sequence[tuple[ToolCall, Approval | None]], on_progress: OnProgress | None
    ) -> list[ToolResult]:
        if self._closed:
            raise CruxError("these tools are closed: make calls inside `async with prompt.open()`")
        calls = [(ToolCall(call.name, call.arguments, call.id, self._context), answer) for call, answer in calls]
        self._unanswered -= {answer.request.id for _, answer in calls if answer}
        try:
            return await self._governor.call_all(
                self.run, self._tools, calls, scope=self._scope, on_progress=on_progress
            )
        except ApprovalRequired as suspended:
            self._unanswered |= {request.id for request in suspended.requests}
            raise

    async def open(self) -> None:
        """If this raises, every connection has been closed."""
        try:
            await self._discover()
        except BaseException as error:
            await self.close(error)
            raise

    async def _discover(self) -> None:
        by_connection: dict[Connection, LiveDiscovery] = {}

        async def discover_one(connection: Connection) -> None:
            by_connection[connection] = await connection.connect_and_discover(self.run, self._context)

        try:
            async with anyio.create_task_group() as tasks:
                for connection in self._connections:
                    tasks.start_soon(discover_one, connection)
            discoveries = [by_connection[connection] for connection in self._connections]
            if not any(discovery.error for discovery in discoveries):
                self._check_rules(discoveries)
        finally:
            record_discoveries(list(by_connection.values()))
        for discovery in discoveries:
            if discovery.error:
                raise discovery.error
            _check_tool_problems(discovery)
            self._tools |= exposed_tools(discovery)
            self.unavailable += discovery.connection.source.selection.missing_names(discovery.raw_tools)

    def _check_rules(self, discoveries: Sequence[LiveDiscovery]) -> None:
        """Warns of each rule that matches no tool, in the log and in the run."""
        for discovery in discoveries:
            for warning in discovery.unmatched_rules:
                warn_once(f"{discovery.server}: {warning.summary}. {warning.fix}")
        remote_names = {tool.exposed_name: tool.definition.name for each in discoveries for tool in each.listing.tools}
        rules = []
        warnings = []
        for rule in self._governor.rules:
            checked_rule, rule_warnings = rule.checked_against(remote_names)
            rules.append(checked_rule)
            warnings += rule_warnings
        self._governor = replace(self._governor, rules=rules)
        for warning in warnings:
            warn_once(f"{warning.summary}. {warning.fix}")
        if discoveries:  # A policy belongs to no one server, but only a step can carry a warning.
            discoveries[0].warnings += warnings

    async def close(self, error: BaseException | None = None) -> None:
        """`error` is what ended the invocation, if anything did."""
        self._closed = True
        try:
            await run_to_completion(*(connection.close(self.run) for connection in self._connections))
        finally:
            if self._unanswered:
                self.run.suspend()
            self._end_run(_find_failure(error))

    def _end_run(self, failure: BaseException | None) -> None:
        if failure is None:
            self.run.end()
            return
        private_values = frozenset(value for each in self._connections for value in each.privacy.private_values)
        self.run.record_exception(failure, StepPrivacy(private_values=private_values))
        self.run.end(_safe_summary(failure))


def _check_tool_problems(discovery: LiveDiscovery) -> None:
    """Raises `SourceError`, except for a tool that the protocol has a client leave out while it uses the others."""
    connection = discovery.connection
    for tool in discovery.listing.tools:
        if tool.problem is None:
            continue
        is_left_out = tool.problem.cause == "needs_tasks"
        if tool.problem.cause == "invalid_schema":
            has_bad_header = connection.session.find_header_error(tool.definition.input_schema) is not None
            is_left_out = has_bad_header or refers_to_network(discovery.raw_tools[tool.definition.name])
        if not is_left_out:
            raise connection.error(tool.problem)
        warn_once(f"{discovery.server}: {tool.problem.summary}. It is left out. {tool.problem.fix}")


@lru_cache(maxsize=1024)
def warn_once(message: str) -> None:
    """An application may open a prompt for every request, and would get the same warning each time."""
    logger.warning("%s", message)


def _with_distinct_ids(calls: Sequence[ToolCall]) -> list[ToolCall]:
    """Some providers give every call of a turn the same id, and an answer finds its call by the id.

    A repeated id gets the call's position, which is the same when the turn is resumed.
    """
    seen = set()
    distinct = []
    for position, call in enumerate(calls, start=1):
        distinct.append(replace(call, id=f"{call.id}#{position}") if call.id in seen else call)
        seen.add(call.id)
    return distinct


def _check_approvals(approvals: list[Approval]) -> list[Approval]:
    if not all(isinstance(approval, Approval) for approval in approvals):
        raise CruxError("an approval is the value of request.approve() or request.deny()")
    return approvals


def _find_failure(error: BaseException | None) -> BaseException | None:
    """A wait for approval is no failure. Nor is a clean exit, or the closing of a generator that was partly read."""
    if isinstance(error, BaseExceptionGroup):
        # An exception cancels the tasks beside it, so their cancellation says nothing more.
        members = error.subgroup(Exception) or error
        failures = (_find_failure(member) for member in members.exceptions)
        return next((failure for failure in failures if failure is not None), None)
    is_clean_exit = isinstance(error, SystemExit) and error.code in (0, None)
    return None if is_clean_exit or isinstance(error, ApprovalRequired | GeneratorExit) else error


def _safe_summary(failure: BaseException) -> str:
    if isinstance(failure, SourceError):
        return f"{failure.server}: {failure.diagnosis.summary}"
    # The text of the application's own exception may be private, so only its class is kept.
    return str(failure) if isinstance(failure, ApprovalInvalid) else type(failure).__name__
