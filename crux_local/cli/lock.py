"""`crux lock`."""

import sys
from pathlib import Path

import click

from crux_local import paths
from crux_local.cli import options
from crux_local.cli.discovering import discover_and_record
from crux_local.privacy.settings import Capture
from crux_local.project.config import Config, find_project_server_ids, load_config
from crux_local.project.lock import LOCK_NAME, Lock, LockedTools, read_lock, to_locked_tools
from crux_local.project.settings import load_privacy
from crux_local.views.words import counted


@click.command("lock")
@click.argument("ids", metavar="[SERVER]...", nargs=-1)
@options.config
@options.db
@options.capture
@options.as_json
def command(ids: tuple[str, ...], config: Path | None, db: Path | None, capture: Capture, as_json: bool) -> None:
    """Discover the servers and write their tool definitions to crux.lock, showing what that accepts.

    A server that cannot be listed keeps the entry that it had, and the exit status is 1.
    """
    loaded = load_config(config)
    servers = loaded.select(ids)
    path = loaded.root / LOCK_NAME
    # A lock that cannot be used is reported before any server is started.
    read_lock(path)
    database = paths.database_path(db, config)
    privacy = load_privacy(config, capture)
    discoveries = discover_and_record(
        servers, loaded.servers, database, privacy, preload=["crux_local.cli.check_results"]
    )

    # What is needed only from here on is imported after the servers have been started.
    from crux_local.cli.check_results import check_servers, print_accepted_changes
    from crux_local.cli.terminal import print_json, say

    # Servers can take long to start, so the lock is read again. Another `crux lock`, or git, may have written it.
    old = read_lock(path) or Lock()
    results = check_servers(old, servers, discoveries)
    listed = [discovery for discovery in discoveries if not discovery.diagnosis]
    locked = {discovery.id: to_locked_tools(discovery.raw_tools) for discovery in listed}
    skipped = () if ids else loaded.skipped
    dropped = _find_unconfigured(old, loaded) if locked and not ids else []
    if locked:
        kept = {id: tools for id, tools in old.servers.items() if id not in dropped}
        Lock(kept | locked).write(path)

    if as_json:
        data = [result.as_data() | {"locked": result.discovery.id in locked} for result in results]
        skipped_data = [server.as_data() for server in skipped]
        print_json({"path": str(path), "servers": data, "dropped": dropped, "skipped": skipped_data})
    else:
        print_accepted_changes(results, old)
        for server in servers:
            say(f"{server.id}: {_describe_outcome(server.id, locked, old)}")
        for skipped_server in skipped:
            say(skipped_server.message)
        for id in dropped:
            say(f"{id}: dropped, as it is no longer configured")
        say(f"Wrote {path}. Review and commit it." if locked else "Nothing was written.")
    sys.exit(1 if len(locked) < len(servers) else 0)


def _find_unconfigured(lock: Lock, config: Config) -> list[str]:
    """A server that is only turned off keeps its entry, and so does one of another config that shares this lock."""
    missing = lock.servers.keys() - config.declared_ids
    return sorted(missing - find_project_server_ids(config.root)) if missing else []


def _describe_outcome(server: str, locked: dict[str, LockedTools], old: Lock) -> str:
    if server in locked:
        return f"locked {counted(len(locked[server]), 'tool')}"
    return "keeps its entry" if server in old.servers else "not locked"
