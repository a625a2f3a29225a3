"""The diff of each change to a tool list.

A search for witnesses is costly and its answer never changes, so a diff is kept, and `crux local` stores it. The first
page after a start then has only to read how bad each change is.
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


@cache
def diff_code_digest() -> str:
    """A digest of the code and the rules that make diffs. After an upgrade, stored ones are made anew."""
    package = Path(crux_local.__file__).parent
    files = [*package.glob("catalog/**/*.*"), *package.glob("project/*.py"), *package.glob("runtime/*.py")]
    return short_digest([path.read_bytes() for path in sorted(files) if path.suffix in (".py", ".toml")])


def short_digest(value: object) -> str:
    return blake2b(msgspec.msgpack.encode(value), digest_size=12).hexdigest()


def read_changed_definitions(reader: Reader, change: ListChange) -> tuple[list[Definition], list[Definition]]:
    """The tools that the change touched, before and after it."""
    versions = [version for step in change.tools.values() for version in (step.old, step.new) if version]
    known = listings.definitions(reader.db, (version.entry.definition for version in versions))
    # A tool that was removed may be compared with any that was added, as a rename.
    added = [step.new for step in change.tools.values() if step.new and not step.old]
    adds_from_a_selection = any(version.scope != "whole" for version in added)

    def compared(version: ToolVersion, other: ToolVersion | None) -> Definition:
        """Where one side comes from a selection, only what a selection reports is compared."""
        is_partial = version.scope != "whole" or (other.scope != "whole" if other else adds_from_a_selection)
        definition = known[version.entry.definition]
        return trim_to_selection_fields(definition) if is_partial else definition

    before = [compared(step.old, step.new) for step in change.tools.values() if step.old]
    after = [compared(step.new, step.old or step.new) for step in change.tools.values() if step.new]
    return before, after


def _key_of(change: ListChange) -> str:
    sides = [
        (remote, [version and (version.entry.digest, version.scope) for version in (step.old, step.new)])
        for remote, step in sorted(change.tools.items())
    ]
    return short_digest((sides, change.unchanged_count))


def _rank(diff: ListDiff) -> tuple[Severity, int]:
    harms = [entry.priority for entry in rank_tools(diff)] + [change_priority(finding) for finding in diff.findings]
    return diff.severity, int(min(harms, default=Priority.COSMETIC))


def _as_json(diff: ListDiff) -> str:
    """Empty for a diff that is not to be stored, such as one whose witness JSON cannot hold."""
    with suppress(ValueError, OverflowError, TypeError):
        json = msgspec.json.encode(diff)
        if len(json) <= _LARGEST_STORED:
            return json.decode()
    return ""


def cached_diff(reader: Reader, server: str, key: str, work_out: Callable[[], ListDiff], basis: str = "") -> ListDiff:
    """One diff is stored for each key. It holds for as long as the code and `basis` are the same."""

    def read_or_work_out() -> ListDiff:
        judge = diff_code_digest() + basis
        if stored := changes.diff_json(reader.db, server, key, judge):
            return msgspec.json.decode(stored, type=ListDiff)
        diff = work_out()
        severity, harm = _rank(diff)
        reader.unsaved_diffs[server, key] = StoredDiff(server, key, judge, severity, harm, json=_as_json(diff))
        return diff

    return reader.worked_out_once(("diff", server, key, basis), read_or_work_out)


def _diff(reader: Reader, change: ListChange) -> ListDiff:
    before, after = read_changed_definitions(reader, change)
    # The tools that did not change are not read. Only their number matters, and only if the list has grown or emptied.
    count = change.unchanged_count if len(after) > len(before) else min(change.unchanged_count, 1)
    others = [Definition(f"\0{number}") for number in range(count)]
    return diff_lists(before + others, after + others)


def diff_change(reader: Reader, server: str, change: ListChange) -> ListDiff:
    return cached_diff(reader, server, _key_of(change), lambda: _diff(reader, change))


def rank_change(reader: Reader, server: str, change: ListChange) -> tuple[Severity, int]:
    """Its severity, and its `Harm`."""
    ranks = reader.kept(server, "ranks", lambda: changes.diff_ranks(reader.db, server, diff_code_digest()))
    key = _key_of(change)
    if key not in ranks:
        ranks[key] = _rank(diff_change(reader, server, change))
    return ranks[key]
