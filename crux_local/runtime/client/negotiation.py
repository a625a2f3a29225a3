"""Agrees on a protocol version, with a server of the handshake era, of the 2026-07-28 era, or of both."""

import asyncio
import time
from dataclasses import dataclass, field
from typing import Any

import mcp_types as types
from mcp.client.session import ClientSession
from mcp.shared import inbound
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS, LATEST_HANDSHAKE_VERSION, MODERN_PROTOCOL_VERSIONS

from crux_local.runtime.client.channel import ServerChannel
from crux_local.runtime.client.dispatcher import Dispatcher
from crux_local.runtime.client.http import RequestFailed
from crux_local.runtime.client.rpc_failures import malformed, protocol_mismatch
from crux_local.runtime.failure import Failure
from crux_local.runtime.protocol import ClientIdentity, Json

# The TypeScript client also accepts this draft, so servers that answer with it are still about.
_HANDSHAKE_VERSIONS = ("2024-10-07", *HANDSHAKE_PROTOCOL_VERSIONS)
# These say nothing about a server's era, and the handshake would only meet them again.
_FINAL_CAUSES = ("unauthorized", "connection_refused", "dns", "tls", "redirect")
_FINAL_STATUSES = (429, 503)
_POLL_SECS = 0.05


@dataclass(frozen=True)
class Agreement:
    protocol_version: str | None = None
    server_info: Json = field(default_factory=dict)
    capabilities: Json = field(default_factory=dict)
    instructions: object = None


class ProbeIgnored(Failure):
    def __init__(self) -> None:
        super().__init__("timeout", "the server did not answer server/discover", "Try again.")


def as_object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def envelope(client: ClientIdentity, protocol_version: str) -> Json:
    """What each request of the 2026-07-28 era carries in its `_meta`, in place of a handshake."""
    return {
        types.PROTOCOL_VERSION_META_KEY: protocol_version,
        types.CLIENT_INFO_META_KEY: client.info,
        types.CLIENT_CAPABILITIES_META_KEY: client.capabilities,
    }


@dataclass
class Negotiation:
    client: ClientIdentity
    channel: ServerChannel
    dispatcher: Dispatcher
    sdk_session: ClientSession

    async def probe(self, patience_secs: float) -> Agreement | None:
        """Asks for the newer era. None if the server turns that down, and so is ready for the handshake.

        Raises `ProbeIgnored` after a silence. A child that has not yet read the probe is starting, not silent.
        """
        asking = asyncio.ensure_future(self._discover())
        try:
            deadline = time.monotonic() + patience_secs
            while not asking.done():
                if time.monotonic() > deadline:
                    raise ProbeIgnored
                is_starting = self.channel.has_unread_input()
                await asyncio.wait([asking], timeout=_POLL_SECS)
                if is_starting:
                    deadline = time.monotonic() + patience_secs
        finally:
            asking.cancel()
        error = asking.exception()
        if error is None:
            return asking.result()
        if self.channel.failure or (isinstance(error, RequestFailed) and _is_final(error.failure)):
            raise error
        return None

    async def handshake(self) -> Agreement:
        wanted = self.client.protocol_version
        if wanted in MODERN_PROTOCOL_VERSIONS:
            wanted = LATEST_HANDSHAKE_VERSION
        hello = {"protocolVersion": wanted, "capabilities": self.client.capabilities, "clientInfo": self.client.info}
        try:
            reply = await self.dispatcher.send_raw_request("initialize", hello, {"cancel_on_abandon": False})
        except ConnectionClosedError:
            raise
        except MCPError as refusal:
            return await self._discover_after(refusal)
        spoken = reply.get("protocolVersion")
        if not isinstance(spoken, str):
            raise malformed("the reply to initialize")
        if spoken in MODERN_PROTOCOL_VERSIONS:
            return await self._discover_after(protocol_mismatch([spoken]))
        if spoken not in _HANDSHAKE_VERSIONS:
            raise protocol_mismatch([spoken])
        # The SDK's `initialize` refuses a reply with any field missing. It needs only the version.
        self.sdk_session.adopt(
            types.InitializeResult(
                protocol_version=max(spoken, HANDSHAKE_PROTOCOL_VERSIONS[0]),
                capabilities=types.ServerCapabilities(),
                server_info=types.Implementation(name="", version=""),
            )
        )
        await self.sdk_session.send_notification(types.InitializedNotification())
        return _agreement(spoken, reply.get("serverInfo"), reply)

    async def _discover_after(self, refusal: Exception) -> Agreement:
        try:
            return await self._discover()
        except MCPError as error:
            # Unless this error is about versions, the server is of the older era and the first one says more.
            raise (error if error.code == types.UNSUPPORTED_PROTOCOL_VERSION else refusal) from None
        except RequestFailed:
            raise refusal from None

    async def _discover(self) -> Agreement:
        try:
            reply = await self._send_discover(MODERN_PROTOCOL_VERSIONS[-1])
        except MCPError as error:
            supported = as_object(error.data).get("supported")
            shared = [each for each in MODERN_PROTOCOL_VERSIONS if isinstance(supported, list) and each in supported]
            if error.code != types.UNSUPPORTED_PROTOCOL_VERSION or not shared:
                raise
            reply = await self._send_discover(shared[-1])
        result = types.DiscoverResult.model_validate(reply)
        if not set(result.supported_versions) & set(MODERN_PROTOCOL_VERSIONS):
            raise protocol_mismatch(result.supported_versions)
        self.sdk_session.adopt(result)
        info = as_object(reply.get("_meta")).get(types.SERVER_INFO_META_KEY) or reply.get("serverInfo")
        return _agreement(self.sdk_session.protocol_version, info, reply)

    async def _send_discover(self, version: str) -> Json:
        """The SDK's own gives up after ten seconds, which is less than a first download can take."""
        method = "server/discover"
        headers = {inbound.MCP_PROTOCOL_VERSION_HEADER: version, inbound.MCP_METHOD_HEADER: method}
        params = {"_meta": envelope(self.client, version)}
        return await self.dispatcher.send_raw_request(method, params, {"cancel_on_abandon": False, "headers": headers})


def _is_final(failure: Failure) -> bool:
    return failure.cause in _FINAL_CAUSES or failure.evidence.get("http_status") in _FINAL_STATUSES


def _agreement(version: str | None, server_info: object, reply: Json) -> Agreement:
    return Agreement(
        protocol_version=version,
        server_info=as_object(server_info),
        capabilities=as_object(reply.get("capabilities")),
        instructions=reply.get("instructions"),
    )
