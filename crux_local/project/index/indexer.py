"""Keeps a snapshot in step with the files."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import pyjson5
import watchfiles

from crux_local.limits import MIB
from crux_local.project.index import javascript, python
from crux_local.project.index.declarations import TOO_DEEP, DeclarationFinder
from crux_local.project.index.evaluator import ExpressionEvaluator
from crux_local.project.index.expressions import CallExpression, SourceModule
from crux_local.project.index.imports import ImportResolver
from crux_local.project.index.snapshot import ProjectSnapshot, SkippedFile
from crux_local.project.index.walk import LARGEST_FILE, FileVersion, SourceTree, is_settings, is_source, walk

# Watches come from a small allowance that the user's editor shares. A larger tree is polled.
_MOST_WATCHED_FOLDERS = 4_000
_POLL_SECONDS = 10


@dataclass
class _IndexedFile:
    stamp: FileVersion
    # None until it is needed: most files declare nothing, and nothing that declares imports them.
    module: SourceModule | None = None
    declares: bool = False
    # Exports are most of the work, so they are read only once another file turns out to need them.
    has_exports: bool = False
    last_good: "_IndexedFile | None" = None


class ProjectIndex:
    def __init__(self, root: Path) -> None:
        self.root = root.absolute()
        # Replaced whole, so any thread may read it. Empty until the first refresh.
        self.snapshot = ProjectSnapshot()
        self._tree = SourceTree()
        self._files: dict[str, _IndexedFile] = {}
        self._refreshing = threading.Lock()

    def refresh(self) -> bool:
        """Read the files that changed. Returns whether the snapshot did."""
        with self._refreshing:
            before, self._tree = self._tree, walk(self.root)
            if (before.files, before.limit) == (self._tree.files, self._tree.limit):
                return False
            self._files = {name: self._current(name, stamp) for name, stamp in self._tree.files.items()}
            previous, self.snapshot = self.snapshot, self._build()
            return self.snapshot != previous

    def watch(self, stop_event: threading.Event, on_change: Callable[[], object]) -> None:
        """Refresh now and whenever a file changes, until stopped. Calls back after each new snapshot."""
        for _ in self._moments(stop_event):
            if self.refresh():
                on_change()

    def _moments(self, stop_event: threading.Event) -> Iterator[None]:
        yield
        while not stop_event.is_set():
            if 0 < len(self._tree.folders) <= _MOST_WATCHED_FOLDERS:
                try:
                    yield from self._events(stop_event, self._tree.folders)
                    continue
                except FileNotFoundError:
                    pause = 0.2  # a folder has just gone
                except (OSError, RuntimeError, UnicodeError):
                    pause = _POLL_SECONDS
            else:
                pause = _POLL_SECONDS * (6 if self._tree.limit else 1)
            if not stop_event.wait(pause):
                yield

    def _events(self, stop_event: threading.Event, folders: list[str]) -> Iterator[None]:
        """Until the set of folders changes. Each is watched by itself, to stay out of ignored ones."""
        watched = set(folders)

        def matters(_change: object, path: str) -> bool:
            name = Path(path).name
            if is_source(name) or is_settings(name) or name == ".gitignore":
                return True
            return path in watched or Path(path).is_dir()

        batches = watchfiles.watch(
            *folders, watch_filter=matters, stop_event=stop_event, recursive=False, debounce=400,
            rust_timeout=200, yield_on_timeout=True, ignore_permission_denied=True,
        )  # fmt: skip
        for number, changes in enumerate(batches):
            # The first, even if empty, catches what changed before the watches were in place.
            if changes or number == 0:
                yield
                # A folder that was deleted and made again has lost its watch.
                renewed = any(kind.name == "deleted" and path in watched for kind, path in changes)
                if renewed or self._tree.folders != folders:
                    return

    def _current(self, name: str, stamp: FileVersion) -> _IndexedFile:
        known = self._files.get(name)
        if known and known.stamp == stamp:
            return known
        file = self._read_anew(name, stamp)
        if known is None or (known.module is None and known.last_good is None):
            return file
        was_good = known.module is not None and known.module.problem is None
        file.last_good = known if was_good else known.last_good
        known.last_good = None
        if file.module is not None:
            self._fall_back(file)
        return file

    def _fall_back(self, file: _IndexedFile) -> None:
        """A file passes through syntax errors as it is typed. What it declared stays until it reads well again."""
        good = file.last_good
        if file.module and file.module.problem and good and good.module:
            file.module = replace(good.module, problem=f"{file.module.problem}. Its last good reading is used")
            file.declares = good.declares

    def _read_anew(self, name: str, stamp: FileVersion) -> _IndexedFile:
        if not is_source(name):
            return _IndexedFile(stamp)
        source = self._read(name)
        if isinstance(source, str):
            return _IndexedFile(stamp, SourceModule(problem=source))
        if not (python if name.endswith(".py") else javascript).may_declare(source):
            return _IndexedFile(stamp)
        return _IndexedFile(stamp, _parse(name, source, exports=False), declares=True)

    def _read(self, name: str) -> bytes | str:
        """The content, or why it cannot be had."""
        if self._tree.files[name][0] > LARGEST_FILE:
            return f"is larger than the limit of {LARGEST_FILE // MIB} MiB"
        try:
            return (self.root / name).read_bytes()
        except OSError as error:
            return f"cannot be read: {error.strerror}"

    def _module(self, name: str) -> SourceModule:
        file = self._files[name]
        if file.module is None or not file.has_exports:
            source = self._read(name)
            file.module = (
                SourceModule(problem=source) if isinstance(source, str) else _parse(name, source, exports=True)
            )
            file.has_exports = True
            self._fall_back(file)
            assert file.module is not None
        return file.module

    def _settings(self, name: str) -> Any:
        source = self._read(name)
        try:
            return None if isinstance(source, str) else pyjson5.decode(source.decode("utf-8-sig"))
        except (pyjson5.Json5Exception, UnicodeDecodeError):
            return None

    def _calls(self) -> list[CallExpression]:
        return [call for file in self._files.values() if file.declares and file.module for call in file.module.calls]

    def _build(self) -> ProjectSnapshot:
        imports = ImportResolver(self._files, cache(self._settings))
        while True:
            calls = self._calls()
            found = DeclarationFinder(ExpressionEvaluator(imports, self._module), calls)
            # A file that was read again for its exports has new calls, which must not count beside the old.
            if calls == self._calls():
                break
        problems = {name: file.module.problem for name, file in self._files.items() if file.module}
        problems |= {each.file: each.reason for each in found.skipped}
        skipped = tuple(SkippedFile(name, problem) for name, problem in sorted(problems.items()) if problem)
        return ProjectSnapshot(tuple(found.sources), tuple(found.prompts), skipped, self._tree.limit)


def _parse(name: str, source: bytes, *, exports: bool) -> SourceModule:
    try:
        read = python.read if name.endswith(".py") else javascript.read
        return read(name, source, exports=exports)
    except (RecursionError, MemoryError):
        return SourceModule(problem=TOO_DEEP)
