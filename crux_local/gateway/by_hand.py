"""A call that a person makes with `crux call` or from a page. It takes the gateway's path, as a run of its own."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

from opentelemetry.trace import TracerProvider

from crux_local.catalog.definitions import ListedTool
from crux_local.gateway.call_request import CallAnswer, CallRequest
from crux_local.gateway.calls import AskForApproval, CallHandler, CallOrigin
from crux_local.gateway.config import read_gateway_config
from crux_local.gateway.messages import ClientRequest
from crux_local.gateway.relay import ClientSide
from crux_local.gateway.upstream_group import UpstreamGroup
from crux_local.privacy.names import safe_unlisted_name
from crux_local.privacy.settings import Capture
from crux_local.project.config import Config
from crux_local.runs import vocabulary
from crux_local.runtime.failure import Failure, SourceError
from crux_local.runtime.governor import blocked_result
from crux_local.runtime.protocol import METHOD_NOT_FOUND, Json, OnProgress, RpcError, own_client
from crux_local.runtime.results import ToolResult
from crux_local.runtime.tools import ToolCall, new_call_id, record_failure, start_call_step
from crux_local.runtime.tracing import StepPrivacy, TracedRun

_CANNOT_ASK = "It needs a person's approval. Call it from a terminal, or from the tool's page."


async def call_by_hand(
    request: CallRequest,
    *,
    config: Config,
    database: Path,
    provider: TracerProvider,
    capture: Capture,
    ask: AskForApproval | None,
    on_progress: OnProgress | None,
    while_connecting: AbstractContextManager[object] | None = None,
) -> CallAnswer:
    """Makes the call. Cancelling this tells the server to stop, closes it, and still gives an answer.

    `while_connecting` is entered for as long as the server takes to start and list its tools.
    Raises `CruxError`, and records nothing, if the config, its hooks or the lock cannot be used.
    """
    attributes: Json = {vocabulary.BY_HAND: True}
    if request.repeats:
        run_id, span_id = request.repeats
        attributes |= {vocabulary.REPEATS_RUN: run_id, vocabulary.REPEATS_SPAN: span_id}
    # The database indexes repeats by this form of name.
    name = f"call {safe_unlisted_name(request.tool)}{' again' if request.repeats else ''}"
    run = TracedRun(name, provider, capture, attributes)
    try:
        result = await _connect_and_call(
            request, config, database, run, ask=ask, on_progress=on_progress, while_connecting=while_connecting
        )
    except SourceError as error:
        run.end(f"{error.server}: {error.diagnosis.summary}")
        return CallAnswer(run.id, error=error)
    except asyncio.CancelledError:
        run.end("cancelled")  # The verdict knows a cancellation by this exact message.
        return CallAnswer(run.id)
    run.end()
    return CallAnswer(run.id, result=result)


async def _connect_and_call(
    request: CallRequest,
    config: Config,
    database: Path,
    run: TracedRun,
    *,
    ask: AskForApproval | None,
    on_progress: OnProgress | None,
    while_connecting: AbstractContextManager[object] | None,
) -> ToolResult:
    """Connects one server, calls the tool and closes, as steps of `run`. Raises `SourceError` if the server fails."""
    gateway_config = read_gateway_config(config, database, only=request.server)
    (chosen,) = gateway_config.servers
    gateway_config = replace(
        gateway_config,
        servers=[replace(chosen, auto_reconnect=False)],
        is_partial=len(config.servers) > 1,
        # The run is about one tool, so drift in the others must not become its verdict.
        announces_drift=False,
        logs_failures=False,
    )
    runs = _SingleRun(run)
    channel = _ProgressChannel(on_progress)
    # The client is the same as a discovery's, since a server of both eras may list other tools in each.
    group = UpstreamGroup(gateway_config, ClientSide(own_client(), channel), runs, on_notification=lambda *_: None)
    upstream = group.upstreams[chosen.id]
    with closing(gateway_config.hook_runner):
        group.connect()
        try:
            with while_connecting or nullcontext():
                await group.changes.wait_until(lambda: not upstream.is_starting)
            if upstream.error:
                raise upstream.error
            assert upstream.discovery is not None
            tools = upstream.discovery.listing.tools
            listed = _find_listed(tools, request.tool)
            if listed is None:
                return _refuse_unlisted(run, ToolCall(request.tool, request.arguments, new_call_id()), tools)
            client_request = ClientRequest("tools/call", {"_meta": {"progressToken": 1}}, channel)
            origin = CallOrigin(client_request, ask, cannot_ask=_CANNOT_ASK)
            result = await CallHandler(group, runs).call(listed.exposed_name, request.arguments, origin)
            await asyncio.gather(*channel.pending_updates)
            if listed.hidden_by and result.outcome == "blocked":
                # The gateway tells a model that there is no such tool, but this caller owns the config.
                return blocked_result(f"The config hides this tool: {listed.hidden_by}.")
            return result
        finally:
            await group.disconnect()


def _find_listed(tools: Sequence[ListedTool], name: str) -> ListedTool | None:
    """A remote name comes before a prefixed name."""
    by_name = {each.exposed_name: each for each in tools} | {each.definition.name: each for each in tools}
    return by_name.get(name)


def _refuse_unlisted(run: TracedRun, call: ToolCall, tools: Sequence[ListedTool]) -> ToolResult:
    similar = get_close_matches(call.name, [each.definition.name for each in tools], 1)
    fix = f"Did you mean {similar[0]}?" if similar else "`crux catalog` shows the tools of each server."
    with start_call_step(run, call, {"crux.tool.name": safe_unlisted_name(call.name)}, StepPrivacy()) as step:
        return record_failure(step, Failure("unknown_tool", "the server lists no tool of this name", fix))


class _SingleRun:
    """A `RunProvider` that puts every step in the same run."""

    def __init__(self, run: TracedRun):
        self.id = run.id
        self._run = run

    @contextmanager
    def use(self, *, is_call: bool = False) -> Iterator[TracedRun]:
        yield self._run


class _ProgressChannel:
    """A `ClientChannel` that passes on progress, and cannot answer a server's questions."""

    def __init__(self, on_progress: OnProgress | None):
        self._on_progress = on_progress
        self.pending_updates: list[asyncio.Future[None]] = []

    def notify(self, method: str, params: Json) -> None:
        progress = params.get("progress")
        if method != "notifications/progress" or self._on_progress is None or not isinstance(progress, int | float):
            return
        total = params["total"] if isinstance(params.get("total"), int | float) else None
        message = params["message"] if isinstance(params.get("message"), str) else None
        self.pending_updates = [each for each in self.pending_updates if not each.done()]
        self.pending_updates.append(asyncio.ensure_future(self._on_progress(progress, total, message)))

    async def ask(self, questions: dict[str, Json]) -> Json:
        raise RpcError(METHOD_NOT_FOUND, "Crux does not answer a server's questions.")
