"""Keeps the snapshot of the Project Index in step with the files, and reads again only those that changed."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import pyjson5

from crux_local.errors import CruxError
from crux_local.project.index.declarations import DeclarationFinder
from crux_local.project.index.evaluator import ExpressionEvaluator
from crux_local.project.index.expressions import SourceModule
from crux_local.project.index.imports import ImportResolver
from crux_local.project.index.reading import may_declare, read_bytes, read_module, read_modules
from crux_local.project.index.snapshot import ProjectSnapshot, SkippedFile
from crux_local.project.index.walk import FileVersion, SourceTree, is_import_settings, is_source, walk

# Watches come from a small allowance that the user's editor shares. A larger tree is polled.
_MOST_WATCHED_FOLDERS = 4_000
_POLL_SECONDS = 10
# A tree that is so large that the search was cut short is polled less often.
_POLL_SECONDS_AT_LIMIT = 60
_SECONDS_AFTER_LOST_FOLDER = 0.2


@dataclass
class _IndexedFile:
    version: FileVersion
    # Most files are never parsed, since they declare nothing and no declaration imports them.
    module: SourceModule | None = None
    may_declare: bool = False
    # Exports are most of the work, so they are read only once another file turns out to need them.
    has_exports: bool = False
    # The latest earlier version that could be read whole.
    last_good: "_IndexedFile | None" = None

    def set_module(self, module: SourceModule) -> SourceModule:
        """A file passes through syntax errors as it is typed. What it declared stays until it can be read again."""
        good = self.last_good
        if module.problem and good and good.module:
            module = replace(good.module, problem=f"{module.problem}. Its last good reading is used")
            self.may_declare = good.may_declare
        self.module = module
        return module


class ProjectIndex:
    def __init__(self, root: Path) -> None:
        self.root = root.absolute()
        # The snapshot is replaced whole, so any thread may read it. It is empty until the first refresh.
        self.snapshot = ProjectSnapshot()
        self._tree = SourceTree()
        self._files: dict[str, _IndexedFile] = {}
        self._refreshing = threading.Lock()

    def refresh(self) -> bool:
        """Reads the files that changed, and returns whether the snapshot changed with them."""
        with self._refreshing:
            old_tree = self._tree
            self._tree = walk(self.root)
            if self._tree.files == old_tree.files and self._tree.limit == old_tree.limit:
                return False
            self._files = {name: self._update_file(name, version) for name, version in self._tree.files.items()}
            self._read_declaring_files()
            old_snapshot = self.snapshot
            self.snapshot = self._build_snapshot()
            return self.snapshot != old_snapshot

    def watch(self, stop_event: threading.Event, on_change: Callable[[], object]) -> None:
        """Refreshes now and whenever a file changes, until stopped. Calls back after each new snapshot."""
        for _ in self._wait_for_changes(stop_event):
            if self.refresh():
                on_change()

    def _wait_for_changes(self, stop_event: threading.Event) -> Iterator[None]:
        """Yields at once, and then whenever the files may have changed."""
        yield
        while not stop_event.is_set():
            pause: float = _POLL_SECONDS_AT_LIMIT if self._tree.limit else _POLL_SECONDS
            if 0 < len(self._tree.folders) <= _MOST_WATCHED_FOLDERS:
                try:
                    yield from self._watch_folders(stop_event, self._tree.folders)
                    continue
                except FileNotFoundError:
                    pause = _SECONDS_AFTER_LOST_FOLDER
                except (OSError, RuntimeError, UnicodeError):
                    pause = _POLL_SECONDS
            if not stop_event.wait(pause):
                yield

    def _watch_folders(self, stop_event: threading.Event, folders: list[str]) -> Iterator[None]:
        """Yields after each change, and ends when the project's folders are no longer these."""
        # A command that reads the index once does not need this, and it is slow to import.
        import watchfiles

        watched = set(folders)

        def matters(_change: object, path: str) -> bool:
            name = Path(path).name
            if is_source(name) or is_import_settings(name) or name == ".gitignore":
                return True
            return path in watched or Path(path).is_dir()

        batches = watchfiles.watch(
            *folders,
            watch_filter=matters,
            stop_event=stop_event,
            # Each folder is watched by itself, to stay out of the ignored ones.
            recursive=False,
            debounce=400,
            rust_timeout=200,
            yield_on_timeout=True,
            ignore_permission_denied=True,
        )
        for number, changes in enumerate(batches):
            # The first batch counts even if it is empty, to catch what changed before the watches were in place.
            if changes or number == 0:
                yield
                # A folder that was deleted and made again has lost its watch.
                has_lost_watch = any(kind.name == "deleted" and path in watched for kind, path in changes)
                if has_lost_watch or self._tree.folders != folders:
                    return

    def _update_file(self, name: str, version: FileVersion) -> _IndexedFile:
        known = self._files.get(name)
        if known and known.version == version:
            return known
        file = _IndexedFile(version)
        if known:
            was_good = known.module is not None and known.module.problem is None
            file.last_good = known if was_good else known.last_good
            known.last_good = None
        if not is_source(name):
            return file
        try:
            file.may_declare = may_declare(self.root, name)
        except CruxError as error:
            file.set_module(SourceModule(problem=str(error)))
        return file

    def _read_declaring_files(self) -> None:
        unread = {name: file.version.size for name, file in self._files.items() if file.may_declare and not file.module}
        for name, module in read_modules(self.root, unread).items():
            self._files[name].set_module(module)

    def _build_snapshot(self) -> ProjectSnapshot:
        calls = [
            call for file in self._files.values() if file.may_declare and file.module for call in file.module.calls
        ]
        imports = ImportResolver(self._files, cache(self._read_json))
        found = DeclarationFinder(ExpressionEvaluator(imports, self._read_with_exports))
        found.read_calls(calls)

        problems = {name: file.module.problem for name, file in self._files.items() if file.module}
        problems |= {skipped.file: skipped.reason for skipped in found.skipped}
        return ProjectSnapshot(
            servers=tuple(found.servers),
            prompts=tuple(found.prompts),
            skipped=tuple(SkippedFile(name, problem) for name, problem in sorted(problems.items()) if problem),
            limit=self._tree.limit,
        )

    def _read_with_exports(self, name: str) -> SourceModule:
        file = self._files[name]
        if file.module is not None and file.has_exports:
            return file.module
        module = read_module(self.root, name, with_exports=True)
        file.has_exports = True
        return file.set_module(module)

    def _read_json(self, name: str) -> Any:
        try:
            return pyjson5.decode(read_bytes(self.root / name).decode("utf-8-sig"))
        except (CruxError, pyjson5.Json5Exception, UnicodeDecodeError):
            return None
