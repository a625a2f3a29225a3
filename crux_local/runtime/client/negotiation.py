"""Agrees on a protocol version, with a server of the handshake era, of the 2026-07-28 era, or of both."""

import asyncio
import time
from dataclasses import dataclass, field

from crux_local.runtime import protocol
from crux_local.runtime.client.channel import ServerChannel
from crux_local.runtime.client.rpc_failures import diagnose_rpc_error, malformed_reply, protocol_mismatch
from crux_local.runtime.failure import Failure
from crux_local.runtime.protocol import MODERN_PROTOCOL_VERSIONS, ClientIdentity, Json, RpcError, as_object

# The TypeScript client also accepts the 2024-10-07 draft, so servers that answer with it are still about.
_HANDSHAKE_VERSIONS = ("2024-10-07", *protocol.HANDSHAKE_PROTOCOL_VERSIONS)
# These failures say nothing about a server's era, and the handshake would only meet them again.
_FINAL_CAUSES = ("unauthorized", "connection_refused", "dns", "tls", "redirect")
_FINAL_STATUSES = (429, 503)
_POLL_SECS = 0.05


@dataclass(frozen=True)
class ServerIdentity:
    """The version that was agreed, and what the server says about itself."""

    protocol_version: str | None = None
    info: Json = field(default_factory=dict)
    capabilities: Json = field(default_factory=dict)
    instructions: object = None


class ProbeIgnored(Failure):
    def __init__(self) -> None:
        super().__init__("timeout", "the server did not answer server/discover", "Try again.")


async def probe(channel: ServerChannel, client: ClientIdentity, timeout_secs: float) -> ServerIdentity | None:
    """Asks for the newer era. Returns None if the server turns that down, and so is ready for the handshake.

    Raises `ProbeIgnored` after a silence. A child that has not yet read the probe is starting, and is not silent.
    """
    asking = asyncio.create_task(_try_newer_era(channel, client))
    try:
        deadline = time.monotonic() + timeout_secs
        while not asking.done():
            if time.monotonic() > deadline:
                raise ProbeIgnored
            is_starting = channel.has_unread_input()
            await asyncio.wait([asking], timeout=_POLL_SECS)
            if is_starting:
                deadline = time.monotonic() + timeout_secs
    finally:
        asking.cancel()
    outcome = asking.result()
    if isinstance(outcome, ServerIdentity):
        return outcome
    if channel.failure:
        raise channel.failure
    if outcome.cause in _FINAL_CAUSES or outcome.evidence.get("http_status") in _FINAL_STATUSES:
        raise outcome
    return None


async def handshake(channel: ServerChannel, client: ClientIdentity) -> ServerIdentity:
    """A server that refuses the handshake may be of the newer era alone, so it is then asked for that."""
    try:
        server = await _initialize(channel, client)
    except RpcError as error:
        refusal = diagnose_rpc_error(error, "initialize")
    else:
        if server.protocol_version in _HANDSHAKE_VERSIONS:
            channel.protocol_version = server.protocol_version
            await channel.notify("notifications/initialized", {})
            return server
        refusal = protocol_mismatch([server.protocol_version])
        if server.protocol_version not in MODERN_PROTOCOL_VERSIONS:
            raise refusal
    outcome = await _try_newer_era(channel, client)
    if isinstance(outcome, ServerIdentity):
        return outcome
    # Unless this failure is about versions, the server is of the older era and its first refusal says more.
    raise outcome if outcome.cause == "protocol_mismatch" else refusal


async def _initialize(channel: ServerChannel, client: ClientIdentity) -> ServerIdentity:
    wanted = client.protocol_version
    if wanted in MODERN_PROTOCOL_VERSIONS:
        wanted = protocol.LATEST_HANDSHAKE_VERSION
    params = {"protocolVersion": wanted, "capabilities": client.capabilities, "clientInfo": client.info}
    reply = await channel.request("initialize", params)
    version = reply.get("protocolVersion")
    if not isinstance(version, str):
        raise malformed_reply("initialize")
    return _read_identity(reply, version, reply.get("serverInfo"))


async def _try_newer_era(channel: ServerChannel, client: ClientIdentity) -> ServerIdentity | Failure:
    try:
        reply = await _send_discover(channel, client)
    except RpcError as error:
        return diagnose_rpc_error(error, "server/discover")
    except Failure as failure:
        return failure
    supported = reply.get("supportedVersions")
    if not isinstance(supported, list):
        return malformed_reply("server/discover")
    version = _latest_shared_version(supported)
    if version is None:
        return protocol_mismatch(supported)
    channel.protocol_version = version
    info = as_object(reply.get("_meta")).get(protocol.SERVER_INFO_META_KEY) or reply.get("serverInfo")
    return _read_identity(reply, version, info)


async def _send_discover(channel: ServerChannel, client: ClientIdentity) -> Json:
    """A server that refuses our latest version, and names another that we speak, is asked again in that."""
    try:
        return await channel.request("server/discover", {"_meta": client.as_meta(protocol.LATEST_MODERN_VERSION)})
    except RpcError as error:
        version = _latest_shared_version(as_object(error.data).get("supported"))
        if error.code != protocol.UNSUPPORTED_PROTOCOL_VERSION or version is None:
            raise
    return await channel.request("server/discover", {"_meta": client.as_meta(version)})


def _latest_shared_version(supported: object) -> str | None:
    if not isinstance(supported, list):
        return None
    return next((version for version in reversed(MODERN_PROTOCOL_VERSIONS) if version in supported), None)


def _read_identity(reply: Json, version: str, info: object) -> ServerIdentity:
    return ServerIdentity(
        protocol_version=version,
        info=as_object(info),
        capabilities=as_object(reply.get("capabilities")),
        instructions=reply.get("instructions"),
    )
