"""What the Project Index found in the source, in the Catalog's terms."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from msgspec import Struct

from crux_local.views.authorship import Consumer, Declaration, Use

if TYPE_CHECKING:
    from crux_local.project.index import IndexedSource, Snapshot

_SHOWN_NOTES = 20
_TEST_FILE = re.compile(r"(^|/)(tests?|__tests__)/|(^|/)(test_|conftest\.)|[._](test|spec)\.")


class Source(Struct, frozen=True):
    # Each with the id of its server.
    declarations: tuple[tuple[str, Declaration], ...] = ()
    uses: tuple[tuple[str, Use], ...] = ()
    known_prompts: frozenset[str] = frozenset()
    notes: tuple[str, ...] = ()


def _is_test(file: str) -> bool:
    return _TEST_FILE.search(file) is not None


def _use(consumer: Consumer, source: "IndexedSource") -> Use:
    # The index has already loaded the runtime.
    from crux_local.runtime.selection import Selection

    written = source.authored
    rules = None
    if {"allow", "deny"}.isdisjoint(source.dynamic):
        is_python = source.file.endswith(".py")
        rules = Selection(prefix=written.prefix, allow=written.allow, deny=written.deny, fails_closed=is_python)
    return Use(consumer, rules, prefix=None if "prefix" in source.dynamic else written.prefix)


def source_of(snapshot: "Snapshot") -> Source:
    """What is in tests comes last, so that the app's own declaration is the one that stands for a server."""
    sources = sorted(snapshot.sources, key=lambda each: _is_test(each.file))
    prompts = sorted(snapshot.prompts, key=lambda each: _is_test(each.file))
    by_place = {(source.id, source.file, source.line): source for source in sources}
    uses = []
    used_by_the_app = set()
    for prompt in prompts:
        consumer = Consumer(prompt.label, prompt.kind, prompt.file, prompt.line)
        for used in prompt.uses:
            source = by_place.get((used.id, used.file, used.line))
            if used.kind != "server" or not used.id or source is None:
                continue
            if not _is_test(prompt.file):
                used_by_the_app.add(used.id)
            # A test often has a prompt with a real one's id and other rules.
            if not _is_test(prompt.file) or used.id not in used_by_the_app:
                uses.append((used.id, _use(consumer, source)))

    notes = list(_notes(snapshot))
    if len(notes) > _SHOWN_NOTES:
        notes[_SHOWN_NOTES:] = [f"And {len(notes) - _SHOWN_NOTES} more."]
    return Source(
        declarations=tuple(
            (
                each.id,
                Declaration(each.authored, each.file, each.line, "source", each.dynamic, in_test=_is_test(each.file)),
            )
            for each in sources
            if each.id
        ),
        uses=tuple(uses),
        known_prompts=frozenset(
            prompt.id
            for prompt in prompts
            if prompt.id and "use" not in prompt.dynamic and not _is_test(prompt.file)
            if all(used.id for used in prompt.uses if used.kind == "server")
        ),
        notes=tuple(notes),
    )


def _notes(snapshot: "Snapshot") -> Iterator[str]:
    if snapshot.limit:
        yield f"Not every file was read: {snapshot.limit}."
    for source in snapshot.sources:
        if source.id is None:
            yield f"{source.file}:{source.line} declares a server whose id is dynamic. It will appear once it has run."
    for prompt in snapshot.prompts:
        if "use" in prompt.dynamic:
            yield f"{prompt.file}:{prompt.line}: what {prompt.label} uses is dynamic, so it may use more than is shown."
    for each in snapshot.skipped:
        yield f"{each.file}: {each.reason}."
