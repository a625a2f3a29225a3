"""Reads what a gateway needs from the project: its servers, settings, lock and hooks."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from crux_local import paths
from crux_local.errors import CruxError
from crux_local.gateway.hook_runner import HookRunner
from crux_local.gateway.hooks import Hook, load_hooks
from crux_local.gateway.withholding import DriftGuard
from crux_local.project.config import Config, Server
from crux_local.project.config_file import ConfigFile
from crux_local.project.lock import LOCK_NAME
from crux_local.project.settings import GatewaySettings, read_gateway
from crux_local.project.sign_in import find_saved_sign_in
from crux_local.runtime.cancellation import await_if_needed
from crux_local.runtime.oauth.saved import SignInFolder
from crux_local.runtime.transports import Stdio, Transport

# This variable holds a digest of the config of each gateway above this process.
_CHAIN_VARIABLE = "CRUX_GATEWAY_CHAIN"


@dataclass(frozen=True)
class GatewayConfig:
    """The part of a gateway that is the same for every client."""

    servers: Sequence[Server]
    settings: GatewaySettings
    drift_guard: DriftGuard
    # Where `crux login` saves its sign-in, by the id of each server that has a URL.
    sign_in_folders: Mapping[str, SignInFolder]
    hooks: Sequence[Hook]
    hook_runner: HookRunner
    plan: bool
    # Another client's config has no prefixes, so a name that two servers use has to take the server's id.
    qualifies_shared_names: bool
    # Whether the config has more servers than these. A hook's pattern may then be meant for one of the others.
    is_partial: bool = False
    # Whether a discovery logs and records each tool that differs from the lock. A call to such a tool always does.
    announces_drift: bool = True
    # Whether a server's failure is logged. A caller that reports the failure itself turns this off.
    logs_failures: bool = True

    @property
    def has_result_hooks(self) -> bool:
        return any(hook.event == "tool_result" for hook in self.hooks)


def read_gateway_config(
    config: Config, database: Path, *, only: str | None = None, plan: bool = False, context_budget: int | None = None
) -> GatewayConfig:
    """Reads the lock and runs the hooks file, and raises `CruxError` if either is unusable."""
    servers = config.select([only] if only else ())
    assert config.path is not None
    chain = _extend_chain(config.path)
    settings = read_gateway(ConfigFile.read(config.path)) if config.tables else GatewaySettings()
    if context_budget:
        settings = msgspec.structs.replace(settings, context_budget=context_budget)
    return GatewayConfig(
        servers=[_with_chain(server, chain).for_client() for server in servers],
        settings=settings,
        drift_guard=DriftGuard(_find_lock_folder(config, database)),
        sign_in_folders=_find_sign_in_folders(servers),
        hooks=load_hooks(config.path.parent / Path(settings.hooks).expanduser()) if settings.hooks else [],
        hook_runner=HookRunner(settings.hook_timeout_secs),
        plan=plan,
        qualifies_shared_names=all(server.source.selection.is_another_clients for server in servers),
    )


def _find_sign_in_folders(servers: Sequence[Server]) -> dict[str, SignInFolder]:
    folders = {}
    for server in servers:
        with suppress(CruxError):  # A server without a usable URL cannot be signed in to.
            folders[server.id] = find_saved_sign_in(server)
    return folders


def _find_lock_folder(config: Config, database: Path) -> Path:
    """Another client's config does not say where the project is, so the project that has the database is tried."""
    database_project = database.parent.parent
    has_lock = database.parent.name == paths.DATA_FOLDER and os.path.lexists(database_project / LOCK_NAME)
    is_crux_toml = config.path is not None and config.path.name == paths.CONFIG_NAME
    return database_project if has_lock and not is_crux_toml else config.root


def _extend_chain(config: Path) -> str:
    """Adds this config to those of the gateways above this process. Raises `CruxError` if it is among them already.

    A gateway that is pasted into the config that it serves would otherwise start itself without end.
    """
    above = os.environ.get(_CHAIN_VARIABLE, "").split()
    own = hashlib.sha256(os.fsencode(config.resolve())).hexdigest()[:16]
    if own in above:
        raise CruxError(
            "this entry starts Crux on the config that it is in. Move the other servers to a file of their own, "
            "and have this entry name that file."
        )
    return " ".join([*above, own])


def _with_chain(server: Server, chain: str) -> Server:
    """Puts the chain in the environment of the server's process."""
    written = server.source.transport

    async def resolve(context: Any) -> Any:
        transport: Any = written if isinstance(written, Transport) else await await_if_needed(written(context))
        if isinstance(transport, Stdio):
            return replace(transport, env={**transport.env, _CHAIN_VARIABLE: chain})
        return transport

    return replace(server, source=replace(server.source, transport=resolve))
