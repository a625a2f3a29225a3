"""The gateway's sessions. Each client has its own, so that its roots and questions never reach another client."""

import asyncio
import time
from dataclasses import replace

import msgspec
from opentelemetry.trace import TracerProvider

from crux_local.gateway import eras
from crux_local.gateway.config import GatewayConfig
from crux_local.gateway.forwarding import TASKS_EXTENSION
from crux_local.gateway.messages import without
from crux_local.gateway.relay import ClientSide
from crux_local.gateway.session import GatewaySession
from crux_local.gateway.upstream import ChangeSignal
from crux_local.privacy.secrets import scrub
from crux_local.privacy.settings import Capture
from crux_local.runtime.cancellation import run_to_completion
from crux_local.runtime.protocol import LATEST_HANDSHAKE_VERSION, ClientIdentity, as_object
from crux_local.runtime.session_runs import SessionRuns

# The gateway waits this long for its first client, and this long after a client has gone. Then it connects by itself,
# so that `crux status` and the Catalog know its servers.
FIRST_CLIENT_SECS = 0.5
NEXT_CLIENT_SECS = 5
# An HTTP client may leave without saying so. Its servers are closed after this long, or to make room for another's.
IDLE_SECS = 30 * 60
MOST_CONNECTED = 16
_WATCH_SECS = 0.5


class SessionManager:
    def __init__(self, config: GatewayConfig, provider: TracerProvider, capture: Capture):
        self.config = config
        self.sessions: list[GatewaySession] = []
        # The name that the latest client gave itself.
        self.client_name: str | None = None
        # This is notified when a session starts, and when a server of any session changes.
        self.changes = ChangeSignal()
        self._provider = provider
        self._capture = capture
        # The session in which the gateway connects by itself, and the clock time from which it may do so.
        self._own_session = self._new_session(ClientSide(ClientIdentity(LATEST_HANDSHAKE_VERSION, eras.SERVER_INFO)))
        self._connect_alone_at = time.monotonic() + FIRST_CLIENT_SECS
        # The newer era has no sessions, so there a client is known by its name and capabilities.
        self._by_identity: dict[bytes, GatewaySession] = {}

    @property
    def connected(self) -> list[GatewaySession]:
        return [session for session in (self._own_session, *self.sessions) if session.is_connected]

    def open_session(self, side: ClientSide) -> GatewaySession:
        session = self._new_session(replace(side, client=self._without_unusable_tasks(side.client)))
        name = side.client.info.get("name")
        if isinstance(name, str):
            session.runs.name_client(scrub(name[:256]))
            self.client_name = session.runs.client
        self.sessions.append(session)
        self.changes.notify()
        return session

    def session_for(self, client: ClientIdentity, *, is_remote: bool) -> GatewaySession:
        """Finds or opens the session for a client of the newer era."""
        identity = msgspec.json.encode([client.info, client.capabilities], order="sorted")
        if identity not in self._by_identity:
            self._by_identity[identity] = self.open_session(ClientSide(client, is_remote=is_remote))
        return self._by_identity[identity]

    async def connect(self, session: GatewaySession) -> None:
        if session.is_connected:
            return
        self._connect_alone_at = time.monotonic() + NEXT_CLIENT_SECS
        # The gateway's own connections close first, since a server that opens a port cannot run twice.
        await self._own_session.disconnect()
        self._own_session.runs.close()
        idle = [each for each in self.connected if not each.is_in_use]
        if idle and len(self.connected) >= MOST_CONNECTED:
            await min(idle, key=lambda each: each.last_used).disconnect()
        await session.connect()
        self.changes.notify()

    async def close_session(self, session: GatewaySession) -> None:
        # Closing takes a while, and a client that comes back meanwhile needs a new session.
        self._by_identity = {key: each for key, each in self._by_identity.items() if each is not session}
        try:
            await session.close()
        finally:
            if session in self.sessions:
                self.sessions.remove(session)

    async def close(self) -> None:
        await run_to_completion(*(self.close_session(session) for session in (self._own_session, *self.sessions)))

    async def watch_sessions(self) -> None:
        """Closes the servers of idle clients, and connects while there is no client. Runs until it is cancelled."""
        while True:
            await asyncio.sleep(_WATCH_SECS)
            for session in [self._own_session, *self.sessions]:
                session.runs.end_if_idle()
                if session.side.is_shared and session.is_idle_for(IDLE_SECS):
                    await self.close_session(session)
                elif session.side.is_remote and session.is_idle_for(IDLE_SECS):
                    await session.disconnect()
            if any(session.is_connected or session.is_in_use for session in self.sessions):
                self._connect_alone_at = time.monotonic() + NEXT_CLIENT_SECS
            elif time.monotonic() >= self._connect_alone_at:
                await self._own_session.connect()
                self.changes.notify()

    def _new_session(self, side: ClientSide) -> GatewaySession:
        runs = SessionRuns("gateway", self._provider, self._capture)
        return GatewaySession(self.config, side, runs, on_change=self.changes.notify)

    def _without_unusable_tasks(self, client: ClientIdentity) -> ClientIdentity:
        """A server must not answer with a task if a hook has to see the result, or if only tools are passed on."""
        extensions = as_object(client.capabilities.get("extensions"))
        if TASKS_EXTENSION in extensions and (self.config.has_result_hooks or self.config.settings.tools_only):
            capabilities = client.capabilities | {"extensions": without(extensions, TASKS_EXTENSION)}
            return replace(client, capabilities=capabilities)
        return client
