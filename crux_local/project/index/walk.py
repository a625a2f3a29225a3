"""Finds a project's source files, leaving out what git ignores, with a limit on the work."""

import os
import re
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from pathspec import GitIgnoreSpec

from crux_local.limits import MIB
from crux_local.project.index.imports import SCRIPT_SUFFIXES
from crux_local.surrogates import has_surrogate

MOST_ENTRIES = 200_000
MOST_FILES = 25_000
MOST_BYTES = 256 * MIB
LARGEST_FILE = MIB

_SOURCE_SUFFIXES = (*SCRIPT_SUFFIXES, ".py")
_DEPENDENCY_FOLDERS = frozenset({"node_modules", "bower_components", "site-packages", "__pycache__"})
# A folder that holds one of these is a virtual environment, whatever it is called.
_ENVIRONMENT_MARKERS = frozenset({"pyvenv.cfg", "conda-meta"})


class FileVersion(NamedTuple):
    """What the file system says of a file. It differs whenever the content may."""

    size: int
    modified_at: int
    changed_at: int
    inode: int


@dataclass
class SourceTree:
    # Each file is under its path from the root, with forward slashes.
    files: dict[str, FileVersion] = field(default_factory=dict)
    folders: list[str] = field(default_factory=list)
    # Says which limit cut the search short, if any did.
    limit: str | None = None


class _GitIgnore(NamedTuple):
    # How many characters of an absolute path name the folder that this `.gitignore` is in.
    folder_length: int
    for_folders: GitIgnoreSpec
    for_files: GitIgnoreSpec


class _PendingFolder(NamedTuple):
    path: Path
    # Its path from the root, which ends in a slash unless it is the root.
    prefix: str
    # The `.gitignore` files above it, the outermost first.
    ignores: list[_GitIgnore]


def walk(root: Path) -> SourceTree:
    """Visits shallow folders first, so that a limit cuts off the deepest. Links are not followed."""
    tree = SourceTree()
    entries_left = MOST_ENTRIES
    bytes_left = MOST_BYTES
    pending = deque([_PendingFolder(root, "", _read_ignores_above(root))])
    while pending and not tree.limit:
        folder = pending.popleft()
        try:
            with os.scandir(folder.path) as scan:
                entries = {entry.name: entry for entry in islice(scan, entries_left + 1)}
        except OSError:
            continue
        entries_left -= len(entries)
        if entries_left < 0:
            tree.limit = f"stopped after looking at {MOST_ENTRIES:,} files and folders"
        if folder.path != root and not _ENVIRONMENT_MARKERS.isdisjoint(entries):
            continue
        tree.folders.append(str(folder.path))
        ignores = folder.ignores + _read_ignores(folder.path) if ".gitignore" in entries else folder.ignores
        for name, entry in sorted(entries.items()):
            # Bytes of a name that are not UTF-8 become surrogates, which a page or JSON could not hold.
            if has_surrogate(name):
                continue
            with suppress(OSError):
                if entry.is_dir(follow_symlinks=False):
                    if _is_wanted_folder(entry, ignores):
                        pending.append(_PendingFolder(folder.path / name, f"{folder.prefix}{name}/", ignores))
                elif _is_wanted_file(entry, ignores):
                    stat = entry.stat()
                    if stat.st_size <= LARGEST_FILE:
                        bytes_left -= stat.st_size
                    if len(tree.files) == MOST_FILES or bytes_left < 0:
                        tree.limit = f"stopped at {MOST_FILES:,} source files or {MOST_BYTES // MIB} MiB of them"
                        break
                    version = FileVersion(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)
                    tree.files[folder.prefix + name] = version
    return tree


def is_source(name: str) -> bool:
    return name.endswith(_SOURCE_SUFFIXES) and not name.endswith((".d.ts", ".min.js"))


def is_import_settings(name: str) -> bool:
    """Whether a file of this name can say what an import refers to."""
    return name == "package.json" or (name.startswith(("tsconfig", "jsconfig")) and name.endswith(".json"))


def _is_wanted_folder(entry: os.DirEntry[str], ignores: list[_GitIgnore]) -> bool:
    if entry.name in _DEPENDENCY_FOLDERS or entry.name.startswith("."):
        return False
    return not _is_ignored(entry.path + "/", ignores)


def _is_wanted_file(entry: os.DirEntry[str], ignores: list[_GitIgnore]) -> bool:
    if not is_source(entry.name) and not is_import_settings(entry.name):
        return False
    return entry.is_file(follow_symlinks=False) and not _is_ignored(entry.path, ignores)


def _is_ignored(path: str, ignores: list[_GitIgnore]) -> bool:
    """The nearest `.gitignore` that has a pattern for the path decides. A folder's path ends in a slash."""
    for ignore in reversed(ignores):
        patterns = ignore.for_folders if path.endswith("/") else ignore.for_files
        is_ignored = patterns.check_file(path[ignore.folder_length :]).include
        if is_ignored is not None:
            return is_ignored
    return False


def _read_ignores_above(root: Path) -> list[_GitIgnore]:
    """The `.gitignore` files between a repository's top and a root inside it, unless they ignore the root itself."""
    ignores: list[_GitIgnore] = []
    for folder in (root, *root.parents):
        if folder != root:
            ignores = _read_ignores(folder) + ignores
        if os.path.lexists(folder / ".git"):
            return [] if _is_ignored(f"{root}/", ignores) else ignores
    return []


def _read_ignores(folder: Path) -> list[_GitIgnore]:
    """The folder's own `.gitignore`, if it has one that can be read."""
    path = folder / ".gitignore"
    with suppress(OSError):
        if path.is_file() and path.stat().st_size <= LARGEST_FILE:
            folder_length = len(str(folder).rstrip(os.sep)) + 1
            return [_GitIgnore(folder_length, *_parse_patterns(path.read_text("utf-8-sig", "replace")))]
    return []


@lru_cache(maxsize=512)
def _parse_patterns(text: str) -> tuple[GitIgnoreSpec, GitIgnoreSpec]:
    """The patterns for folders, and the few of them that every source file has to be checked against."""
    for_folders: list[Any] = []
    for_files: list[Any] = []
    for line in text.splitlines():
        # Git passes over a malformed line too.
        with suppress(ValueError, re.error):
            patterns = GitIgnoreSpec.from_lines([line]).patterns
            for_folders += patterns
            if _may_match_wanted_file(line):
                for_files += patterns
    return GitIgnoreSpec(for_folders), GitIgnoreSpec(for_files)


def _may_match_wanted_file(pattern: str) -> bool:
    """False for patterns such as `build/` and `*.log`. The files in an ignored folder are never checked anyway."""
    if pattern.startswith("!"):
        return True
    suffix = re.search(r"\.\w+$", pattern)
    has_other_suffix = suffix is not None and suffix[0] not in (*_SOURCE_SUFFIXES, ".json")
    return not has_other_suffix and not pattern.endswith("/")
