"""One call under a config's rules, by the same path as a call through the gateway."""

import asyncio
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from difflib import get_close_matches
from importlib.metadata import version
from pathlib import Path

import mcp_types as types
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from crux_local.gateway.calls import Ask, Caller, Calls
from crux_local.gateway.gateway import read_gateway_config
from crux_local.gateway.messages import ClientRequest
from crux_local.gateway.relay import ClientSide
from crux_local.gateway.upstream_group import UpstreamGroup
from crux_local.privacy.names import safe_unlisted_name
from crux_local.project.config import Config
from crux_local.runtime.connection import load_sdk
from crux_local.runtime.failure import Failure
from crux_local.runtime.governor import blocked_result
from crux_local.runtime.protocol import ClientIdentity, Json, RpcError
from crux_local.runtime.results import ToolResult
from crux_local.runtime.tools import OnProgress, ToolCall, new_call_id, record_failure, start_call_step
from crux_local.runtime.tracing import StepPrivacy, TracedRun

# It asks for the era that a discovery asks for, since a server of both eras may list other tools in each.
_CLIENT = ClientIdentity(MODERN_PROTOCOL_VERSIONS[-1], {"name": "crux-local", "version": version("crux-local")})
_CANNOT_ASK = "It needs a person's approval. Call it from a terminal, or from the tool's page."


class _OneRun:
    def __init__(self, run: TracedRun):
        self.id, self._run = run.id, run

    @contextmanager
    def use(self, *, is_call: bool = False) -> Iterator[TracedRun]:
        yield self._run


class _ProgressOnly:
    """The channel of a caller that cannot answer a server's questions."""

    def __init__(self, on_progress: OnProgress | None):
        self._on_progress = on_progress
        self.reports: list[asyncio.Future[None]] = []

    def notify(self, method: str, params: Json) -> None:
        progress, total, message = params.get("progress"), params.get("total"), params.get("message")
        if method == "notifications/progress" and self._on_progress and isinstance(progress, int | float):
            total = total if isinstance(total, int | float) else None
            report = self._on_progress(progress, total, message if isinstance(message, str) else None)
            self.reports = [*(each for each in self.reports if not each.done()), asyncio.ensure_future(report)]

    async def ask(self, questions: dict[str, Json]) -> Json:
        raise RpcError(types.METHOD_NOT_FOUND, "Crux does not answer a server's questions.")


def _refuse_unlisted(run: TracedRun, call: ToolCall, listed: list[str]) -> ToolResult:
    similar = get_close_matches(call.name, listed, 1)
    fix = f"Did you mean {similar[0]}?" if similar else "`crux catalog` shows the tools of each server."
    with start_call_step(run, call, {"crux.tool.name": safe_unlisted_name(call.name)}, StepPrivacy()) as step:
        return record_failure(step, Failure("tool_error", "the server lists no tool of this name", fix))


async def call_once(
    config: Config,
    database: Path,
    run: TracedRun,
    *,
    server: str,
    tool: str,
    arguments: Json,
    ask: Ask | None,
    cannot_ask: str = _CANNOT_ASK,
    on_progress: OnProgress | None = None,
) -> ToolResult:
    """Connects one server, calls the tool with this remote or prefixed name, and closes, all as steps of `run`.

    Raises `SourceError` if the server cannot be used, and `CruxError` if the config, its hooks or the lock cannot.
    """
    setup = read_gateway_config(config, database, only=server)
    (chosen,) = setup.servers
    setup = replace(setup, servers=[replace(chosen, auto_reconnect=False)], is_partial=len(config.servers) > 1)
    load_sdk()
    runs, channel = _OneRun(run), _ProgressOnly(on_progress)
    offer = UpstreamGroup(setup, ClientSide(_CLIENT, channel), runs, on_notice=lambda *_: None)
    upstream = offer.upstreams[chosen.id]
    with closing(setup.hook_runner):
        offer.connect()
        try:
            await offer.pulse.until(lambda: not upstream.is_starting)
            if upstream.error:
                raise upstream.error
            request = ClientRequest("tools/call", {"_meta": {"progressToken": 1}}, channel)
            assert upstream.discovery is not None
            listed = upstream.discovery.listing.tools
            names = {each.definition.name: each.exposed_name for each in listed}
            name = names.get(tool, tool)
            if name not in names.values():
                return _refuse_unlisted(run, ToolCall(tool, arguments, new_call_id()), list(names))
            result = await Calls(offer, runs, setup.settings).call(name, arguments, Caller(request, ask, cannot_ask))
            await asyncio.gather(*channel.reports)
            hidden_by = next(each.hidden_by for each in listed if each.exposed_name == name)
            if hidden_by and result.outcome == "blocked":
                # The gateway tells a model that there is no such tool, but this caller owns the config.
                return blocked_result(f"The config hides this tool: {hidden_by}.")
            return result
        finally:
            await offer.disconnect()
