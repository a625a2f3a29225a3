"""Gives the `crux` commands that a page or the terminal advises the project's own config and database.

A project without a config may still have servers in the configs of other clients. A command is then given the config
that has the server in question. Reading those configs starts nothing.
"""

from functools import lru_cache, partial
from pathlib import Path

from crux_local.advised_commands import CommandCompleter
from crux_local.errors import CruxError
from crux_local.views.project import IMPORT_LOCK, Project


def make_completer(project: Project, database: Path, servers: tuple[str, ...] = ()) -> CommandCompleter:
    """`servers` are the ids of those that the advice is about."""
    return CommandCompleter(
        database,
        config=project.config_path,
        root=project.root,
        read_client_configs=partial(read_client_configs, project),
        servers=servers,
    )


def advise_first_discovery(project: Project) -> str:
    """A `crux discover` that works in this project as it is, between backticks."""
    has_servers = project.servers or read_client_configs(project)
    return "`crux discover`" if has_servers else "`crux discover --id time -- uvx mcp-server-time`"


def read_client_configs(project: Project) -> dict[Path, frozenset[str]]:
    """The ids in each config that has a server to start. Those with a locked server come first, as `check` needs."""
    ids_by_config = {}
    for path in project.other_configs():
        try:
            status = path.stat()
        except OSError:
            continue
        ids = _read_server_ids(path, version=(status.st_ctime_ns, status.st_size))
        if ids:
            ids_by_config[path] = ids
    locked = project.lock.servers if project.lock else {}
    return dict(sorted(ids_by_config.items(), key=lambda item: item[1].isdisjoint(locked)))


@lru_cache(maxsize=32)
def _read_server_ids(config: Path, version: tuple[int, int]) -> frozenset[str]:
    """`version` only makes the cache notice that the file was saved."""
    with IMPORT_LOCK:
        from crux_local.project.config import load_config

    try:
        return frozenset(server.id for server in load_config(config).servers)
    except CruxError:
        return frozenset()
