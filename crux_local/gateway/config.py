"""Stops a gateway from starting itself without end, as it would once pasted into the config that it serves."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from crux_local.errors import CruxError
from crux_local.gateway.hook_runner import HookRunner
from crux_local.gateway.hooks import Hook
from crux_local.gateway.withholding import DriftGuard
from crux_local.project.config import Server
from crux_local.project.settings import GatewaySettings
from crux_local.runtime.cancellation import await_if_needed
from crux_local.runtime.transports import Stdio, Transport


@dataclass(frozen=True)
class GatewayConfig:
    """What the config says, which is the same for every client."""

    servers: Sequence[Server]
    settings: GatewaySettings
    guard: DriftGuard
    hooks: Sequence[Hook]
    hook_runner: HookRunner
    plan: bool
    # Another client's config has no prefixes, since that client tells tools apart by their server.
    names_by_server: bool
    # Whether the config has more servers than these, whose tools a hook's pattern may be for.
    is_partial: bool = False


# Digests of the configs of the gateways above this process.
_VARIABLE = "CRUX_GATEWAY_CHAIN"


def chain_through(config: Path) -> str:
    """Raises `CruxError` if a gateway above this process serves the same config."""
    above = os.environ.get(_VARIABLE, "").split()
    own = hashlib.sha256(os.fsencode(config.resolve())).hexdigest()[:16]
    if own in above:
        raise CruxError(
            "this entry starts Crux on the config that it is in. Move the other servers to a file of their own, "
            "and have this entry name that file."
        )
    return " ".join([*above, own])


def marked(server: Server, chain: str) -> Server:
    """The server, with the chain in its child's environment."""
    written = server.source.transport

    async def resolve(context: Any) -> Any:
        transport: Any = written if isinstance(written, Transport) else await await_if_needed(written(context))
        if isinstance(transport, Stdio):
            return replace(transport, env={**transport.env, _VARIABLE: chain})
        return transport

    return replace(server, source=replace(server.source, transport=resolve))
