"""One use of a prompt: connect, discover, call, close."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import anyio

from crux_local.errors import CruxError
from crux_local.runtime.approval import Approval, ApprovalInvalid, ApprovalRequired
from crux_local.runtime.cancellation import run_to_completion
from crux_local.runtime.connection import Connection, LiveDiscovery
from crux_local.runtime.failure import SourceError
from crux_local.runtime.governor import Governor
from crux_local.runtime.results import ToolResult
from crux_local.runtime.schemas import refers_to_network
from crux_local.runtime.selection import exposed_names
from crux_local.runtime.sources import Source
from crux_local.runtime.tools import OnProgress, Tool, ToolCall, exposed_tools, new_call_id
from crux_local.runtime.tracing import StepPrivacy, TracedRun

logger = logging.getLogger(__name__)


class Tools:
    """The tools of an open prompt. Iterating gives each `Tool`; `in` and `[]` take an exposed name."""

    def __init__(self, run: TracedRun, sources: Sequence[Source], governor: Governor, context: Any, scope: str | None):
        self.run = run
        # Exposed names that an allowlist expects and no server listed.
        self.unavailable: tuple[str, ...] = ()
        self._connections = [Connection(source) for source in sources]
        self._governor, self._context, self._scope = governor, context, scope
        self._tools: dict[str, Tool] = {}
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
        _require_answers([] if approval is None else [approval])
        call_id = call_id or (approval.request.call_id if approval else new_call_id())
        call = ToolCall(name, dict(arguments) if isinstance(arguments, Mapping) else arguments or {}, call_id)
        return (await self._govern([(call, approval)], on_progress))[0]

    async def call_all(self, calls: Sequence[ToolCall], approvals: Iterable[Approval] = ()) -> list[ToolResult]:
        """The calls of one model turn, in order. If any needs approval, none is made."""
        answers = {answer.request.call_id: answer for answer in _require_answers(list(approvals))}
        paired = [(call, answers.pop(call.id, None)) for call in calls]
        # An answer whose call id is not in this turn is held against the same tool, and found invalid there.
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
        """If it raises, it has closed everything."""
        try:
            await self._prepare()
        except BaseException as error:
            await self.close(error)
            raise

    async def _prepare(self) -> None:
        discoveries: dict[str, LiveDiscovery] = {}
        errors: dict[str, SourceError | None] = {connection.source.id: None for connection in self._connections}

        async def prepare(connection: Connection) -> None:
            id = connection.source.id
            try:
                await connection.connect(self.run, self._context)
                discoveries[id] = await connection.discover(self.run)
                errors[id] = discoveries[id].error
            except SourceError as error:
                errors[id] = error

        try:
            async with anyio.create_task_group() as tasks:
                for connection in self._connections:
                    tasks.start_soon(prepare, connection)
            if not any(errors.values()):
                self._check_rules([discoveries[id] for id in errors])
        finally:
            claims = {id: exposed_names(discovery.listing) for id, discovery in discoveries.items()}
            for discovery in discoveries.values():
                discovery.record(claims)
        for id, error in errors.items():
            if error:
                raise error
            discovery = discoveries[id]
            _refuse_faulty_tools(discovery)
            self._tools |= exposed_tools(discovery)
            rules = discovery.connection.source.selection
            absent = (name for name in rules.allow or () if name not in discovery.raw_tools and not rules.globs)
            self.unavailable += tuple(rules.prefix + name for name in absent)

    def _check_rules(self, discoveries: Sequence[LiveDiscovery]) -> None:
        """Warns of each rule that matches no tool, in the log and in the run."""
        for discovery in discoveries:
            for warning in discovery.idle_rules:
                _warn_once(f"{discovery.connection.source.id}: {warning.summary}. {warning.fix}")
        remote_names = {tool.exposed_name: tool.definition.name for each in discoveries for tool in each.listing.tools}
        rules, warnings = [], []
        for rule in self._governor.rules:
            checked, found = rule.checked_against(remote_names)
            rules.append(checked)
            warnings += found
        self._governor = replace(self._governor, rules=rules)
        for warning in warnings:
            _warn_once(f"{warning.summary}. {warning.fix}")
        if discoveries:  # A policy belongs to no one server, and only a step can carry a warning.
            discoveries[0].warnings += warnings

    async def close(self, error: BaseException | None = None) -> None:
        """`error` is what ended the invocation, if anything did."""
        self._closed = True
        try:
            await run_to_completion(*(connection.close(self.run) for connection in self._connections))
        finally:
            if self._unanswered:
                self.run.suspend()
            self._end_run(_failure_in(error))

    def _end_run(self, failure: BaseException | None) -> None:
        if failure is None:
            self.run.end()
            return
        private_values = frozenset(value for each in self._connections for value in each.privacy.private_values)
        self.run.record_exception(failure, StepPrivacy(private_values=private_values))
        self.run.end(_safe_summary(failure))


def _refuse_faulty_tools(discovery: LiveDiscovery) -> None:
    """Raises `SourceError`, except for a tool that the protocol has a client leave out while it uses the others."""
    connection = discovery.connection
    for tool in discovery.listing.tools:
        if tool.problem is None:
            continue
        has_bad_header = connection.session.schema_flaw(tool.definition.input_schema) is not None
        is_ruled_out = has_bad_header or refers_to_network(discovery.raw_tools[tool.definition.name])
        if tool.problem.cause != "needs_tasks" and not (tool.problem.cause == "invalid_schema" and is_ruled_out):
            raise connection.error(tool.problem)
        _warn_once(f"{connection.source.id}: {tool.problem.summary}. It is left out. {tool.problem.fix}")


@lru_cache(maxsize=1024)
def _warn_once(message: str) -> None:
    """An application may open a prompt for every request."""
    logger.warning("%s", message)


def _require_answers(approvals: list[Approval]) -> list[Approval]:
    if not all(isinstance(approval, Approval) for approval in approvals):
        raise CruxError("an approval is the value of request.approve() or request.deny()")
    return approvals


def _failure_in(error: BaseException | None) -> BaseException | None:
    """A suspension is no failure. Nor is a clean exit, or the closing of a generator that was not read to its end."""
    if isinstance(error, BaseExceptionGroup):
        # An exception cancels the tasks beside it, so their cancellation says nothing more.
        members = error.subgroup(Exception) or error
        failures = (_failure_in(member) for member in members.exceptions)
        return next((failure for failure in failures if failure is not None), None)
    is_clean_exit = isinstance(error, SystemExit) and error.code in (0, None)
    return None if is_clean_exit or isinstance(error, ApprovalRequired | GeneratorExit) else error


def _safe_summary(failure: BaseException) -> str:
    if isinstance(failure, SourceError):
        return f"{failure.server}: {failure.diagnosis.summary}"
    # Of the application's own errors only the class is safe.
    return str(failure) if isinstance(failure, ApprovalInvalid) else type(failure).__name__
