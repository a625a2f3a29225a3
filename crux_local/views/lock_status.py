"""How a server, and each change to it, stands with `crux.lock`. It agrees with `crux check`."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from crux_local import paths
from crux_local.catalog.definitions import Definition
from crux_local.catalog.diff.results import DEFAULT_THRESHOLD, ListDiff, failing_changes, fails_threshold
from crux_local.catalog.diff.tools import diff_lists
from crux_local.catalog.digest import definition_digest
from crux_local.catalog.history import ListChange, ToolVersion, VersionChange, trim_to_selection_fields
from crux_local.privacy.digests import digests_differ, keyed_digest
from crux_local.project.lock import LockedTools, in_lock_order
from crux_local.views.consumers import find_offers, is_collision_between_servers, rule_hiding_from_all
from crux_local.views.diffs import cached_diff, short_digest
from crux_local.views.history import read_history
from crux_local.views.reader import Reader

LockState = Literal["matches", "differs", "absent"]


class ServerLock(Struct):
    # None for a server that is in the lock and has yet to be listed, so that there is nothing to compare.
    state: LockState | None
    # The remote names of the tools on which `crux check` fails.
    failing: frozenset[str] = frozenset()
    # How many further tools differ in ways that it passes, or are hidden from it by a rule.
    passing: int = 0


def server_lock(reader: Reader, server: str) -> ServerLock:
    """Compares what the server listed last with the lock."""
    return reader.cache_for_server(server, "lock", lambda: _compare_server(reader, server))


def change_lock(reader: Reader, server: str, change: ListChange) -> LockState:
    """A change `matches` once the lock holds it, or holds what came after it."""
    if _read_locked_tools(reader, server) is None:
        return "absent"
    settled = (_is_settled(reader, server, change.at, remote, tool) for remote, tool in change.tools.items())
    return "matches" if all(settled) else "differs"


def is_checked(reader: Reader, server: str) -> bool:
    """Whether `crux check` looks at the server. Without a config here, the lock shows which servers it is run on."""
    lock = reader.declared.lock
    return lock is not None and server in (reader.declared.configured or lock.servers)


def _read_locked_tools(reader: Reader, server: str) -> LockedTools | None:
    lock = reader.declared.lock
    return lock.servers.get(server) if lock else None


def _compare_server(reader: Reader, server: str) -> ServerLock:
    locked = _read_locked_tools(reader, server)
    if locked is None:
        return ServerLock("absent")
    if not any(discovery.comparable for discovery in read_history(reader, server).discoveries):
        return ServerLock(None)

    failing = _find_duplicate_names(reader, server)
    has_failed = bool(failing)
    differing = _find_differing_tools(reader, server, locked)
    if differing:
        compared = [(remote, version.entry.definition if version else None) for remote, version in differing.items()]
        hidden = sorted(_find_hidden_tools(reader, server))
        declarations = reader.declared.by_server.get(server)
        basis = short_digest([reader.declared.locked_at, compared, declarations, hidden])
        diff = cached_diff(reader, server, "lock", lambda: _diff_with_lock(reader, server, locked, differing), basis)
        has_failed |= fails_threshold(diff)
        failing |= _find_failing_tools(diff)
    return ServerLock(
        state="differs" if has_failed else "matches",
        failing=frozenset(failing),
        passing=len(differing.keys() - failing),
    )


def _as_locked(reader: Reader, version: ToolVersion, locked: Definition | None) -> Definition:
    """The version as `crux lock` would write it. What was not reported of it is taken to be as it is in the lock."""
    if locked is not None and not version.has_definition:
        return locked
    definition = reader.definition(version.entry.definition)
    live = replace(definition, original_fingerprints=None, meta_in_lock=None)
    if live.input_schema is None:
        live = replace(live, input_schema={})
    if locked is None:
        return in_lock_order(live)
    if version.scope != "whole":
        live = replace(live, title=locked.title, meta_digest=locked.meta_digest)
        if trim_to_selection_fields(live).annotations == trim_to_selection_fields(locked).annotations:
            live = replace(live, annotations=locked.annotations)
    elif live.meta_digest and locked.meta_digest:
        expected = keyed_digest(paths.local_key(), locked.meta_digest.encode())
        has_changed = definition.meta_in_lock is not None and digests_differ(definition.meta_in_lock, expected)
        # A diff compares only digests under one key, so this one is put under the lock's.
        live = replace(live, meta_digest=f"{locked.meta_digest} changed" if has_changed else locked.meta_digest)
    return in_lock_order(live)


def _is_locked(reader: Reader, server: str, version: ToolVersion, locked: Definition | None) -> bool:
    if locked is None:
        return False

    def compute() -> bool:
        live = _as_locked(reader, version, locked)
        if (live.description or "") != (locked.description or ""):
            return False
        return live == locked or definition_digest(live) == definition_digest(locked)

    key = ("is locked", server, reader.declared.locked_at, version.entry.definition, version.scope)
    return reader.cache_by_content(key, compute)


def _diff_with_lock(
    reader: Reader, server: str, locked: LockedTools, differing: dict[str, ToolVersion | None]
) -> ListDiff:
    live = dict(locked)
    for remote, version in differing.items():
        if version is None:
            del live[remote]
        else:
            live[remote] = _as_locked(reader, version, locked.get(remote))
    if server not in reader.declared.configured:
        hidden = _find_hidden_tools(reader, server)
        return diff_lists(
            [tool for tool in locked.values() if tool.name not in hidden],
            [tool for tool in live.values() if tool.name not in hidden],
        )
    # This is slow to import, but reading the config has already loaded it.
    from crux_local.project.drift import compare_with_lock

    return compare_with_lock(locked.values(), live.values(), reader.declared.configured[server])


def _find_differing_tools(reader: Reader, server: str, locked: LockedTools) -> dict[str, ToolVersion | None]:
    """The present version of each tool that is not as it is in the lock, or None for a locked tool that is gone."""
    history = read_history(reader, server)
    names = set(history.versions)
    # A tool that no selection has held may well be there. Only a whole listing shows that it is not.
    if any(discovery.names_every_tool for discovery in history.discoveries):
        names.update(locked)
    differing: dict[str, ToolVersion | None] = {}
    for remote in sorted(names):
        # `crux check` declares no capabilities.
        version = history.current_for(remote, capabilities=())
        if version is None and remote in locked:
            differing[remote] = None
        elif version is not None and not _is_locked(reader, server, version, locked.get(remote)):
            differing[remote] = version
    return differing


def _find_duplicate_names(reader: Reader, server: str) -> set[str]:
    """The names that the server itself lists twice, on which the check fails whatever the lock holds."""
    history = read_history(reader, server)
    duplicates = set()
    for remote, offers in find_offers(reader, server).items():
        problem = offers[0].problem
        if problem is None or problem.cause != "name_collision" or not history.current(remote):
            continue
        if not is_collision_between_servers(server, problem):
            duplicates.add(remote)
    return duplicates


def _find_hidden_tools(reader: Reader, server: str) -> set[str]:
    return {remote for remote, offers in find_offers(reader, server).items() if rule_hiding_from_all(offers)}


def _find_failing_tools(diff: ListDiff) -> set[str]:
    failing = {*diff.added, *diff.removed}
    failing.update(name for name, tool in diff.changed.items() if failing_changes(tool.changes, DEFAULT_THRESHOLD))
    for finding in failing_changes(diff.findings, DEFAULT_THRESHOLD):
        failing.update(name for name in (finding.old, finding.new) if isinstance(name, str))
    return failing


def _find_locked_version(
    reader: Reader, server: str, versions: list[ToolVersion], locked: Definition
) -> ToolVersion | None:
    """The latest version that is the one in the lock."""

    def compute() -> ToolVersion | None:
        return next((each for each in reversed(versions) if _is_locked(reader, server, each, locked)), None)

    return reader.cache_for_server(server, ("locked version", locked.name), compute)


def _is_settled(reader: Reader, server: str, at: int, remote: str, tool_change: VersionChange) -> bool:
    """Whether the lock holds what the tool changed to, or was written afterwards and holds what came later."""
    locked = (_read_locked_tools(reader, server) or {}).get(remote)
    history = read_history(reader, server)
    was_locked_since = at <= reader.declared.locked_at
    if locked is None:
        return tool_change.new is None or (was_locked_since and history.current(remote) is None)
    latest = tool_change.new or tool_change.old
    assert latest is not None
    in_lock = _find_locked_version(reader, server, history.versions[remote], locked)
    if was_locked_since and in_lock and in_lock.first.key > latest.first.key:
        return True
    return tool_change.new is not None and _is_locked(reader, server, tool_change.new, locked)
