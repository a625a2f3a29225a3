"""The gateway's sessions. Each client has its own, so that its roots and questions are never another's."""

import asyncio
import time
from dataclasses import replace

import msgspec
from mcp_types.version import LATEST_HANDSHAKE_VERSION
from opentelemetry.trace import TracerProvider

from crux_local.gateway import eras
from crux_local.gateway.config import GatewayConfig
from crux_local.gateway.forwarding import TASKS_EXTENSION
from crux_local.gateway.messages import as_object, without
from crux_local.gateway.relay import ChangeSignal, ClientSide
from crux_local.gateway.session import GatewaySession
from crux_local.privacy.secrets import scrub
from crux_local.privacy.settings import Capture
from crux_local.runtime.cancellation import run_to_completion
from crux_local.runtime.protocol import ClientIdentity
from crux_local.runtime.session_runs import SessionRuns

# With no client for this long, the gateway connects by itself, so that `crux status` and the Catalog know its servers.
_ALONE_AT_START_SECS, _ALONE_LATER_SECS = 0.5, 5
# An HTTP client may leave without a word. Its servers are closed after this long, or to make room for another's.
IDLE_SECS = 30 * 60
MOST_CONNECTED = 16


class GatewayServer:
    def __init__(self, setup: GatewayConfig, provider: TracerProvider, capture: Capture):
        self.setup = setup
        self.sessions: list[GatewaySession] = []
        # What the latest client calls itself.
        self.client: str | None = None
        # It fires when a session starts, and when a server of any session changes.
        self.pulse = ChangeSignal()
        self._provider, self._capture = provider, capture
        self._own = self._new_session(ClientSide(ClientIdentity(LATEST_HANDSHAKE_VERSION, eras.SERVER_INFO)))
        self._own.last_used -= _ALONE_LATER_SECS - _ALONE_AT_START_SECS
        # The newer era has no sessions, so there a client is known by what it says of itself.
        self._by_description: dict[bytes, GatewaySession] = {}

    @property
    def connected(self) -> list[GatewaySession]:
        return [session for session in (self._own, *self.sessions) if session.is_connected]

    def open_session(self, side: ClientSide) -> GatewaySession:
        session = self._new_session(replace(side, client=self._as_servers_see(side.client)))
        name = side.client.info.get("name")
        if isinstance(name, str):
            session.runs.name_client(scrub(name[:256]))
            self.client = session.runs.client
        self.sessions.append(session)
        self.pulse.fire()
        return session

    def session_like(self, client: ClientIdentity, *, is_remote: bool) -> GatewaySession:
        description = msgspec.json.encode([client.info, client.capabilities], order="sorted")
        if self._by_description.get(description) not in self.sessions:
            self._by_description[description] = self.open_session(ClientSide(client, is_remote=is_remote))
        return self._by_description[description]

    async def connect(self, session: GatewaySession) -> None:
        if session.is_connected:
            return
        # Some servers cannot run twice, as when they open a port.
        await self._own.disconnect()
        self._own.runs.close()
        idle = [each for each in self.connected if not each.is_in_use]
        if idle and len(self.connected) >= MOST_CONNECTED:
            await min(idle, key=lambda each: each.last_used).disconnect()
        await session.connect()
        self.pulse.fire()

    async def close_session(self, session: GatewaySession) -> None:
        try:
            await run_to_completion(session.disconnect())
        finally:
            session.runs.close()
            if session in self.sessions:
                self.sessions.remove(session)
            self._by_description = {key: each for key, each in self._by_description.items() if each is not session}

    async def close(self) -> None:
        await run_to_completion(*(self.close_session(session) for session in (self._own, *self.sessions)))

    async def look_after_sessions(self) -> None:
        """Until cancelled."""
        while True:
            await asyncio.sleep(_ALONE_AT_START_SECS)
            for session in [self._own, *self.sessions]:
                session.runs.end_if_idle()
                if session.side.is_shared and self._has_left(session):
                    await self.close_session(session)
                elif session.side.is_remote and self._has_left(session):
                    await session.disconnect()
            if any(session.is_connected or session.is_in_use for session in self.sessions):
                self._own.last_used = time.monotonic()
            elif time.monotonic() - self._own.last_used >= _ALONE_LATER_SECS:
                await self._own.connect()
                self.pulse.fire()

    def _has_left(self, session: GatewaySession) -> bool:
        return not session.is_in_use and time.monotonic() - session.last_used > IDLE_SECS

    def _new_session(self, side: ClientSide) -> GatewaySession:
        return GatewaySession(self.setup, side, SessionRuns("gateway", self._provider, self._capture), self.pulse.fire)

    def _as_servers_see(self, client: ClientIdentity) -> ClientIdentity:
        """A server must not answer with a task where a hook has to see the result."""
        extensions = as_object(client.capabilities.get("extensions"))
        has_result_hooks = any(hook.event == "tool_result" for hook in self.setup.hooks)
        if TASKS_EXTENSION in extensions and (has_result_hooks or self.setup.settings.tools_only):
            return replace(
                client, capabilities=client.capabilities | {"extensions": without(extensions, TASKS_EXTENSION)}
            )
        return client
