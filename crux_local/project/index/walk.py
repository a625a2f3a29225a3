"""Finds a project's source files, as git would see them, with bounded work."""

import os
import re
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from crux_local.limits import MIB
from crux_local.project.index.imports import SCRIPT_SUFFIXES

MOST_ENTRIES = 200_000
MOST_FILES = 25_000
MOST_BYTES = 256 * MIB
LARGEST_FILE = MIB

_NEVER = frozenset({"node_modules", "bower_components", "site-packages", "__pycache__"})
_MARKS_AN_ENVIRONMENT = frozenset({"pyvenv.cfg", "conda-meta"})

# Changes whenever the content may have: size first.
FileVersion = tuple[int, ...]
# For each `.gitignore` in force: how much of an absolute path is its folder, and its patterns.
Rules = tuple[tuple[int, GitIgnoreSpec], ...]


@dataclass
class SourceTree:
    # By path from the root, with forward slashes.
    files: dict[str, FileVersion] = field(default_factory=dict)
    folders: list[str] = field(default_factory=list)
    limit: str | None = None


def is_source(name: str) -> bool:
    return name.endswith((*SCRIPT_SUFFIXES, ".py")) and not name.endswith((".d.ts", ".min.js"))


def is_settings(name: str) -> bool:
    return name == "package.json" or (name.startswith(("tsconfig", "jsconfig")) and name.endswith(".json"))


def walk(root: Path) -> SourceTree:
    """Shallow folders first, so that a limit cuts off the deepest. Links are not followed."""
    tree, entries_left, bytes_left = SourceTree(), MOST_ENTRIES, MOST_BYTES
    folders = deque([(root, "", _inherited_rules(root))])
    while folders and not tree.limit:
        folder, prefix, rules = folders.popleft()
        try:
            with os.scandir(folder) as scan:
                entries = {entry.name: entry for entry in islice(scan, entries_left + 1)}
        except OSError:
            continue
        if (entries_left := entries_left - len(entries)) < 0:
            tree.limit = f"stopped after looking at {MOST_ENTRIES:,} files and folders"
        if prefix and not _MARKS_AN_ENVIRONMENT.isdisjoint(entries):
            continue
        tree.folders.append(str(folder))
        if ".gitignore" in entries:
            rules += _rules_in(folder)
        for name, entry in sorted(entries.items()):
            with suppress(OSError):
                if entry.is_dir(follow_symlinks=False):
                    if name not in _NEVER and name[0] != "." and not _ignored(entry.path + "/", rules):
                        folders.append((folder / name, f"{prefix}{name}/", rules))
                elif _is_wanted(entry) and not _ignored(entry.path, rules):
                    stat = entry.stat()
                    bytes_left -= stat.st_size if stat.st_size <= LARGEST_FILE else 0
                    if len(tree.files) == MOST_FILES or bytes_left < 0:
                        tree.limit = f"stopped at {MOST_FILES:,} source files or {MOST_BYTES // MIB} MiB of them"
                        break
                    tree.files[prefix + name] = (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)
    return tree


def _is_wanted(entry: os.DirEntry[str]) -> bool:
    return (is_source(entry.name) or is_settings(entry.name)) and entry.is_file(follow_symlinks=False)


def _ignored(path: str, rules: Rules) -> bool:
    for start, patterns in reversed(rules):
        if (verdict := patterns.check_file(path[start:]).include) is not None:
            return verdict
    return False


def _inherited_rules(root: Path) -> Rules:
    """Those of the folders between a repository's top and a root inside it, unless they ignore the root."""
    rules: Rules = ()
    for folder in (root, *root.parents):
        if folder != root:
            rules = _rules_in(folder) + rules
        if os.path.lexists(folder / ".git"):
            return () if _ignored(f"{root}/", rules) else rules
    return ()


def _rules_in(folder: Path) -> Rules:
    path = folder / ".gitignore"
    with suppress(OSError):
        if path.is_file() and path.stat().st_size <= LARGEST_FILE:
            start = len(str(folder).rstrip(os.sep)) + 1
            return ((start, _patterns(path.read_text("utf-8-sig", "replace"))),)
    return ()


@lru_cache(maxsize=512)
def _patterns(text: str) -> GitIgnoreSpec:
    patterns: list[Any] = []
    for line in text.splitlines():
        with suppress(ValueError, re.error):  # git passes over a malformed line too
            patterns += GitIgnoreSpec.from_lines([line]).patterns
    return GitIgnoreSpec(patterns)
