"""The diff of each change to a tool list.

A search for witnesses is costly and its answer never changes, so a diff is cached, and `crux local` stores it. The
first page after a start then has only to read each change's severity.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import blake2b
from pathlib import Path

import msgspec

import crux_local
from crux_local.catalog.definitions import Definition
from crux_local.catalog.diff.results import ListDiff, Priority, Severity, change_priority, rank_tools
from crux_local.catalog.diff.tools import diff_lists
from crux_local.catalog.history import ListChange, ToolVersion, trim_to_selection_fields
from crux_local.store import changes, listings
from crux_local.store.changes import StoredDiff
from crux_local.views.reader import Reader

# A larger diff is worked out again when it is needed, and only its severity is stored.
_LARGEST_STORED = 1_000_000


def diff_change(reader: Reader, server: str, change: ListChange) -> ListDiff:
    return cached_diff(reader, server, _change_key(change), lambda: _compute_diff(reader, change))


def rank_change(reader: Reader, server: str, change: ListChange) -> tuple[Severity, int]:
    """Returns the change's severity and `Priority`. Those are stored, so the diff itself is seldom read."""
    ranks = reader.cache_for_database(
        server, "ranks", lambda: changes.diff_ranks(reader.db, server, diff_code_digest())
    )
    key = _change_key(change)
    if key not in ranks:
        ranks[key] = _rank_diff(diff_change(reader, server, change))
    return ranks[key]


def cached_diff(reader: Reader, server: str, key: str, compute: Callable[[], ListDiff], basis: str = "") -> ListDiff:
    """One diff is stored for each key. It holds for as long as the code and `basis` are the same."""

    def read_or_compute() -> ListDiff:
        made_by = diff_code_digest() + basis
        stored = changes.diff_json(reader.db, server, key, made_by)
        if stored:
            return msgspec.json.decode(stored, type=ListDiff)
        diff = compute()
        severity, priority = _rank_diff(diff)
        reader.unsaved_diffs[server, key] = StoredDiff(
            server, key, made_by, severity, priority, json=_encode_for_storing(diff)
        )
        return diff

    return reader.cache_by_content(("diff", server, key, basis), read_or_compute)


def read_changed_definitions(reader: Reader, change: ListChange) -> tuple[list[Definition], list[Definition]]:
    """The tools that the change touched, before and after it."""
    versions = [version for tool in change.tools.values() for version in (tool.old, tool.new) if version]
    known = listings.definitions(reader.db, (version.entry.definition for version in versions))
    # A tool that was removed may be compared with any that was added, as a rename.
    added = [tool.new for tool in change.tools.values() if tool.new and not tool.old]
    adds_from_a_selection = any(version.scope != "whole" for version in added)

    def comparable(version: ToolVersion, other: ToolVersion | None) -> Definition:
        """Where one side comes from a selection, only what a selection reports is compared."""
        is_other_partial = other.scope != "whole" if other else adds_from_a_selection
        definition = known[version.entry.definition]
        return trim_to_selection_fields(definition) if version.scope != "whole" or is_other_partial else definition

    before = [comparable(tool.old, tool.new) for tool in change.tools.values() if tool.old]
    after = [comparable(tool.new, tool.old or tool.new) for tool in change.tools.values() if tool.new]
    return before, after


@cache
def diff_code_digest() -> str:
    """A digest of the code and the rules that make diffs. After an upgrade, stored diffs are made anew."""
    package = Path(crux_local.__file__).parent
    files = [*package.glob("catalog/**/*.*"), *package.glob("project/*.py"), *package.glob("runtime/*.py")]
    return short_digest([path.read_bytes() for path in sorted(files) if path.suffix in (".py", ".toml")])


def short_digest(value: object) -> str:
    return blake2b(msgspec.msgpack.encode(value), digest_size=12).hexdigest()


def _change_key(change: ListChange) -> str:
    sides = [
        (remote, [(version.entry.digest, version.scope) if version else None for version in (tool.old, tool.new)])
        for remote, tool in sorted(change.tools.items())
    ]
    return short_digest((sides, change.unchanged_count))


def _rank_diff(diff: ListDiff) -> tuple[Severity, int]:
    priorities = [entry.priority for entry in rank_tools(diff)]
    priorities += [change_priority(finding) for finding in diff.findings]
    return diff.severity, int(min(priorities, default=Priority.COSMETIC))


def _encode_for_storing(diff: ListDiff) -> str:
    """Returns "" for a diff that is too large to store, or that has a witness which JSON cannot hold."""
    with suppress(ValueError, OverflowError, TypeError):
        json = msgspec.json.encode(diff)
        if len(json) <= _LARGEST_STORED:
            return json.decode()
    return ""


def _compute_diff(reader: Reader, change: ListChange) -> ListDiff:
    before, after = read_changed_definitions(reader, change)
    # The tools that did not change are not read. Only their number matters, and only if the list has grown or emptied.
    count = change.unchanged_count if len(after) > len(before) else min(change.unchanged_count, 1)
    # Placeholders stand for them, under names that no real tool has.
    others = [Definition(f"\0{number}") for number in range(count)]
    return diff_lists(before + others, after + others)
