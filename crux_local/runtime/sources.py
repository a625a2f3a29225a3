"""A source: a server as its author declares it, with its transport, selection and timeouts."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from crux_local.errors import CruxError
from crux_local.privacy.settings import NO_CAPTURE, Capture, parse_capture
from crux_local.runs.vocabulary import AuthoredSettings
from crux_local.runtime.cancellation import await_if_needed
from crux_local.runtime.failure import Failure, unexpected
from crux_local.runtime.selection import Selection
from crux_local.runtime.transports import Http, Transport

DEFAULT_TIMEOUT_SECS = 30.0

Resolver = Callable[[Any], Transport | Awaitable[Transport]]


@dataclass(frozen=True)
class Source:
    id: str
    transport: Transport | Resolver
    selection: Selection = field(default_factory=Selection)
    # The first timeout is for connecting and for each listing, and the second for each call. None waits for ever.
    timeout_secs: float | None = DEFAULT_TIMEOUT_SECS
    call_timeout_secs: float | None = DEFAULT_TIMEOUT_SECS
    capture: Capture = NO_CAPTURE
    # For a server from a config file: its transport with references unexpanded.
    written: Transport | None = None
    config_name: str | None = None
    # For a server from a config file: the `crux login` command that finds it there.
    login_command: str | None = None

    async def resolve(self, context: Any = None) -> Transport:
        """The transport to use now. Raises `Failure`."""
        transport = self.transport
        if not isinstance(transport, Transport):
            try:
                transport = await await_if_needed(transport(context))
            except Failure:
                raise
            except Exception as error:
                raise unexpected("its transport function", error) from None
        if not isinstance(transport, Transport):
            summary = f"its transport function returned a {type(transport).__name__}"
            raise Failure("unknown", summary, "Return stdio(...), streamable_http(...) or sse(...) from it.")
        if isinstance(transport, Http):
            shown = self.written if isinstance(self.written, Http) else transport
            return replace(transport, login_command=self.login_command or shown.login_by_url(self.id))
        return transport

    @property
    def authored(self) -> AuthoredSettings:
        """The declaration as it is recorded, without any private value."""
        transport = self.written or self.transport
        rules = self.selection
        return AuthoredSettings(
            transport=transport.kind if isinstance(transport, Transport) else "resolver",
            **(transport.facts() if isinstance(transport, Transport) else {}),
            prefix=rules.prefix,
            allow=rules.allow,
            deny=rules.deny,
            require_approval=rules.require_approval,
            globs=rules.globs,
            config=self.config_name,
        )


def mcp_source(
    *,
    id: str,
    transport: Transport | Resolver,
    allow: Iterable[str] | None = None,
    deny: Iterable[str] | None = None,
    prefix: str = "",
    timeout_secs: float | None = DEFAULT_TIMEOUT_SECS,
    capture: str | Iterable[str] = (),
) -> Source:
    """An MCP server for prompts to use. Nothing happens until one is opened.

    `transport` may be a function, sync or async, of the context given to `Prompt.open`.
    `allow` or `deny` lists exact remote names; `prefix` is put before the names that remain.
    """
    if not id.strip():
        raise CruxError("an MCP source needs an id")
    if allow is not None and deny is not None:
        raise CruxError(f"{id}: give allow or deny, not both")
    if isinstance(allow, str) or isinstance(deny, str):
        raise CruxError(f"{id}: allow and deny take a list of names, not one string")
    if not isinstance(transport, Transport) and not callable(transport):
        raise CruxError(f"{id}: transport must be stdio(...), streamable_http(...) or a function giving one")
    if timeout_secs is not None and not timeout_secs > 0:
        raise CruxError(f"{id}: timeout_secs must be positive, or None for no limit")
    selection = Selection(prefix, None if allow is None else tuple(allow), tuple(deny or ()))
    return Source(
        id,
        transport,
        selection,
        timeout_secs=timeout_secs,
        call_timeout_secs=timeout_secs,
        capture=parse_capture(capture),
    )
