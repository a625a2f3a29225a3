"""The project around the database: its config, its lock and its source, as the files read now."""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from crux_local.advised_commands import CommandCompleter
from crux_local.errors import CruxError
from crux_local.paths import CONFIG_NAME, absolute_path, project_root
from crux_local.privacy.settings import DEFAULT_PRIVACY
from crux_local.project.lock import LOCK_NAME, Lock, read_lock
from crux_local.project.settings import Retention, load_privacy, read_retention
from crux_local.runs.vocabulary import AuthoredSettings
from crux_local.views.declarations import (
    Consumer,
    Declaration,
    ProjectDeclarations,
    ServerUse,
    SourceDeclarations,
    collect_source_declarations,
)

if TYPE_CHECKING:
    from crux_local.project.config import Config, Server
    from crux_local.project.index import ProjectIndex

# Hold this around a late import of anything that loads the runtime. Two threads that enter one package by different
# modules can each hold the import lock that the other needs, and Python then raises in one of them.
IMPORT_LOCK = threading.RLock()
# How often the files are looked at, and how often they are read even if they look the same.
_STAT_SECONDS = 0.1
_READ_SECONDS = 1


class _FileStamp(NamedTuple):
    """What the file system says of a file. It differs after every edit."""

    inode: int
    size: int
    written_at: int
    changed_at: int


def _stamp_file(path: Path) -> _FileStamp | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return _FileStamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class Project:
    """Each attribute is replaced whole, so any thread may read it. Reading the files starts nothing.

    While a file cannot be read, its last good reading stays in force. The exceptions are `retention` and `privacy`:
    nothing is deleted or captured on the word of a rule that the broken edit may have been meant to remove.
    """

    def __init__(self, root: Path | None = None, named_config: Path | None = None) -> None:
        self.root = root
        self._named_config = named_config
        self.config: Config | None = None
        self.servers: dict[str, Server] = {}
        self.retention: Retention | None = None
        self.privacy = DEFAULT_PRIVACY
        self.lock: Lock | None = None
        # Why the file cannot be read as it is now, with the place.
        self.config_problem: str | None = None
        self.lock_problem: str | None = None
        self.declared = ProjectDeclarations()
        # This changes whenever anything above does.
        self.revision = 0
        self.on_change: Callable[[], object] = lambda: None
        self._index: ProjectIndex | None = None
        self._source = SourceDeclarations()
        self._stamps: list[_FileStamp | None] = []
        self._lock_stamp: _FileStamp | None = None
        self._locked_at = 0
        self._published_state: object = None
        self._files_lock = threading.RLock()

    @classmethod
    def locate(cls, config: Path | None) -> "Project":
        """The project that `--config` or the working folder leads to. Its files are not read yet."""
        return cls(project_root(config), absolute_path(config) if config else None)

    @classmethod
    def load(cls, config: Path | None) -> "Project":
        """Raises `CruxError` for a broken config, since there is no earlier reading to fall back on."""
        project = cls.locate(config)
        project.read_again()
        if project.config_problem:
            raise CruxError(project.config_problem)
        return project

    @classmethod
    def from_lock(cls, lock: Path) -> "Project":
        """A project with only a lock. The demo uses it, and so has nothing that could be started."""
        project = cls()
        project._read_lock(lock)
        project._publish()
        return project

    @property
    def config_path(self) -> Path | None:
        """The config that is in use, even if it is broken just now."""
        if self._named_config or self.root is None:
            return self._named_config
        path = self.root / CONFIG_NAME
        return path if os.path.lexists(path) else None

    @property
    def can_hold_retention(self) -> bool:
        """Another client's config has no place for the rule, and the demo has no project."""
        if self.config is None:
            return self.root is not None
        return bool(self.config.tables) or self.config.path == self.config.root / CONFIG_NAME

    def other_configs(self) -> tuple[Path, ...]:
        """Other clients' files that could be used, for a project that has no config. They are not read."""
        if self.root is None or self.config_path:
            return ()
        with IMPORT_LOCK:
            from crux_local.project.config.clients import find_client_configs

        return find_client_configs(self.root)

    def use_config(self, path: Path) -> None:
        """Follows one of `other_configs` from now on, as `--config` would. A broken file is refused."""
        with self._files_lock:
            if path not in self.other_configs():
                raise CruxError(f"{path} is not among the configs that the Catalog offers")
            self._named_config = path
            self._read_config()
            problem = self.config_problem
            if problem:
                self._named_config = None
            self.read_again()
        if problem:
            raise CruxError(problem)

    def was_edited(self) -> bool:
        """Whether the config or the lock was saved since it was read. This is cheap enough for every request."""
        return self.root is not None and self._take_stamps(self.root) != self._stamps

    def read_again(self) -> None:
        if self.root is None:
            return
        with self._files_lock:
            # The stamps are taken first, so that a save during the reading is noticed afterwards.
            stamps = self._take_stamps(self.root)
            self._read_config()
            self._read_lock(self.root / LOCK_NAME)
            self._publish()
            self._stamps = stamps

    def follow_config(self, until: threading.Event) -> None:
        """Reads the config and the lock when they are saved, and now and then for files that the config refers to."""
        due = time.monotonic() + _READ_SECONDS
        while not until.wait(_STAT_SECONDS):
            if self.was_edited() or time.monotonic() >= due:
                began = time.thread_time()
                self.read_again()
                # A config that is slow to read is read less often.
                due = time.monotonic() + max(_READ_SECONDS, 200 * (time.thread_time() - began))

    def index_source(self, until: threading.Event | None = None) -> None:
        """Indexes the source once. Given an event, it does so again at every change until the event is set."""
        if self.root is None:
            return
        with IMPORT_LOCK:
            from crux_local.project.index import ProjectIndex

        if self._index is None:
            self._index = ProjectIndex(self.root)
        index = self._index

        def take_snapshot() -> None:
            with self._files_lock:
                self._source = collect_source_declarations(index.snapshot)
                self._publish()

        if until:
            index.watch(until, take_snapshot)
        else:
            index.refresh()
            take_snapshot()

    def _take_stamps(self, root: Path) -> list[_FileStamp | None]:
        # Beside another client's config, crux.toml still holds the privacy settings.
        paths = {root / CONFIG_NAME, root / LOCK_NAME, self._named_config}
        paths.update(server.file for server in self.servers.values())
        return [_stamp_file(path) for path in sorted(filter(None, paths))]

    def _read_config(self) -> None:
        path = self.config_path
        config = None
        retention = None
        privacy = DEFAULT_PRIVACY
        if path is not None:
            # That package is slow to import, and a start without a config can do without it.
            with IMPORT_LOCK:
                from crux_local.project.config import load_config

            try:
                config = load_config(path)
                retention = read_retention(config)
                privacy = load_privacy(path)
            except CruxError as error:
                self.retention = None
                self.privacy = DEFAULT_PRIVACY
                self.config_problem = str(error)
                return
        self.config = config
        self.retention = retention
        self.privacy = privacy
        self.config_problem = None
        self.servers = {server.id: server for server in config.servers} if config else {}

    def _read_lock(self, path: Path) -> None:
        stamp = _stamp_file(path)
        if stamp == self._lock_stamp:
            return
        self._lock_stamp = stamp
        try:
            self.lock = read_lock(path)
            self.lock_problem = None
            self._locked_at = stamp.written_at if stamp else 0
        except CruxError as error:
            self.lock_problem = str(error)

    def _publish(self) -> None:
        """Lets other threads see what has been read, if any of it has changed."""
        declared = self._collect_declarations()
        state = [declared, self.config_path, self.retention, self.privacy, self.config_problem, self._lock_stamp]
        if state != self._published_state:
            self._published_state = state
            self.declared = replace(declared, configured=self.servers, lock=self.lock, locked_at=self._locked_at)
            self.revision += 1
            self.on_change()

    def _collect_declarations(self) -> ProjectDeclarations:
        declarations: dict[str, list[Declaration]] = defaultdict(list)
        uses: dict[str, list[ServerUse]] = defaultdict(list)
        default_config = self.root / CONFIG_NAME if self.root else None
        config_name = self._relative_path(self.config_path or default_config)
        for id, server in self.servers.items():
            file = self._relative_path(server.file)
            rules = server.source.selection
            declarations[id].append(Declaration(server.authored, file, server.line, "config"))
            uses[id].append(ServerUse(Consumer(config_name, "config", file, server.line), rules, rules.prefix))
        for skipped in self.config.skipped if self.config else ():
            file = self._relative_path(skipped.file)
            declarations[skipped.id].append(
                Declaration(AuthoredSettings(), file, skipped.line, "config", not_started=skipped.message)
            )
        for id, declaration in self._source.declarations:
            declarations[id].append(declaration)
        for id, use in self._source.uses:
            uses[id].append(use)

        return ProjectDeclarations(
            by_server={id: tuple(each) for id, each in declarations.items()},
            uses={id: tuple(each) for id, each in uses.items()},
            known_prompts=self._source.known_prompts,
            notes=self._source.notes,
            config_name=config_name if self.root else None,
        )

    def _relative_path(self, file: Path | None) -> str:
        if file and self.root and file.is_relative_to(self.root):
            return str(file.relative_to(self.root))
        return str(file)


def make_completer(project: Project, database: Path, servers: tuple[str, ...] = ()) -> CommandCompleter:
    """Gives the `crux` commands in advice this project's config and database. The advice is about `servers`."""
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
    """For a project without a config: the ids of the servers in each config of another client. It starts nothing.

    Configs with a locked server come first, so that an advised `crux check` is given one that fits the lock.
    """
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
