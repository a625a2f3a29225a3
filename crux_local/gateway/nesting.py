"""Stops a gateway from starting itself without end, as it would once pasted into the config that it serves."""

import hashlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from crux_local.errors import CruxError
from crux_local.project.config import Server
from crux_local.runtime.tasks import settled
from crux_local.runtime.transports import Stdio, Transport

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
        transport: Any = written if isinstance(written, Transport) else await settled(written(context))
        if isinstance(transport, Stdio):
            return replace(transport, env={**transport.env, _VARIABLE: chain})
        return transport

    return replace(server, source=replace(server.source, transport=resolve))
