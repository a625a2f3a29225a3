"""A prompt: the sources that a model may use, and the rules around them."""

from collections import Counter
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

from opentelemetry import trace

from crux_local.catalog.fingerprints import fingerprint
from crux_local.errors import CruxError
from crux_local.privacy.settings import Capture, capture_from_environment, parse_capture
from crux_local.runtime.approval import DEFAULT_TTL_SECS, ApprovalIssuer, FileLedger, Ledger
from crux_local.runtime.governor import Governor
from crux_local.runtime.invocation import Tools
from crux_local.runtime.policy import Middleware, Policy, approval_policies
from crux_local.runtime.sources import Source
from crux_local.runtime.tracing import TracedRun
from crux_local.runtime.transports import Fixture


@dataclass(frozen=True)
class Prompt:
    id: str
    sources: tuple[Source, ...]
    governor: Governor
    capture: Capture
    tracer_provider: trace.TracerProvider | None

    @asynccontextmanager
    async def open(self, *, context: Any = None, scope: str | None = None) -> AsyncIterator[Tools]:
        """Connects to every source and discovers its tools. They are closed however the block is left.

        `context` goes to transport functions and hooks. `scope`, such as a tenant id, binds approvals.
        Raises `SourceError` if a source fails or a selected tool cannot be used.
        """
        tools = await self.start(context, scope)
        error = None
        try:
            # The root is current, so that the application's model calls join the run.
            with trace.use_span(tools.run.root, record_exception=False, set_status_on_exception=False):
                yield tools
        except BaseException as raised:
            error = raised
            raise
        finally:
            await tools.close(error)

    async def start(self, context: Any, scope: str | None) -> Tools:
        """As `open`, for a framework that enters and leaves in different tasks. The caller must `close` the tools."""
        attributes = {"crux.prompt.id": self.id, "crux.toolSourceCount": len(self.sources)}
        run = TracedRun(self.id, self.tracer_provider, self.capture, attributes)
        tools = Tools(run, self.sources, self.governor, context, scope)
        await tools.open()
        return tools

    def with_fixtures(self, fixtures: Mapping[str, Fixture]) -> "Prompt":
        """The same prompt, with the sources of these ids bound to fixtures."""
        ids = [source.id for source in self.sources]
        for id, stand_in in fixtures.items():
            if id not in ids:
                raise CruxError(f"{self.id} has no source {id!r}; it uses {', '.join(ids)}")
            if not isinstance(stand_in, Fixture):
                raise CruxError(f"{id}: expected fixture(server, revision=...)")
        sources = tuple(
            replace(source, transport=fixtures[source.id], written=None) if source.id in fixtures else source
            for source in self.sources
        )
        return replace(self, sources=sources)

    @property
    def identity(self) -> str | None:
        """A key that is equal for prompts whose tools behave alike. It is None while any source is live."""
        sources = []
        for source in self.sources:
            if not isinstance(source.transport, Fixture):
                return None
            selection = source.selection
            rules = (selection.prefix, selection.allow, selection.deny, selection.require_approval, selection.globs)
            sources.append([source.id, source.transport.revision, rules])
        return fingerprint([self.id, sources, [rule.identity() for rule in self.governor.rules]])


def prompt(
    *,
    id: str,
    use: Iterable[Source] = (),
    middleware: Iterable[Policy | Middleware] = (),
    capture: str | Iterable[str] = (),
    approval_ttl_secs: float = DEFAULT_TTL_SECS,
    ledger: Ledger | None = None,
    tracer_provider: trace.TracerProvider | None = None,
) -> Prompt:
    """Spans go to `tracer_provider`, else the global one. `ledger` shares approvals between machines."""
    sources = tuple(use)
    rules = tuple(middleware)
    if not all(isinstance(source, Source) for source in sources):
        raise CruxError(f"{id}: use takes values of mcp_source(...)")
    if not all(isinstance(rule, Policy | Middleware) for rule in rules):
        raise CruxError(f"{id}: middleware takes values of tool_policy(...) and tool_middleware(...)")
    _check_ids_differ(id, "source", [source.id for source in sources])
    _check_ids_differ(id, "policy or middleware", [rule.id for rule in rules])
    if not 0 < approval_ttl_secs < 1e9:
        raise CruxError(f"{id}: approval_ttl_secs must be positive and finite")
    approvals = ApprovalIssuer(FileLedger() if ledger is None else ledger, approval_ttl_secs)
    governor = Governor((*rules, *approval_policies(sources)), approvals)
    return Prompt(id, sources, governor, parse_capture(capture) | capture_from_environment(), tracer_provider)


def _check_ids_differ(prompt_id: str, kind: str, ids: list[str]) -> None:
    for id, count in Counter(ids).items():
        if count > 1:
            raise CruxError(f"{prompt_id}: more than one {kind} has the id {id!r}")
