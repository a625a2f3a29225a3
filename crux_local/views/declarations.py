"""What the Project Index found in the source, in the Catalog's terms."""

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Literal

from msgspec import Struct

from crux_local.runs.vocabulary import AuthoredSettings

# What the author has declared about servers: in the config, in the source and in the lock, as the files read now.

if TYPE_CHECKING:
    from crux_local.project.config import Server
    from crux_local.project.lock import Lock
    from crux_local.runtime.selection import Selection


class Declaration(Struct, frozen=True):
    authored: AuthoredSettings
    # Relative to the project root where it is inside it.
    file: str
    line: int | None
    found_in: Literal["config", "source"]
    # Fields that are not literals, and so are not known.
    dynamic: tuple[str, ...] = ()
    # For a server that the config turns off: why nothing starts it, and what would change that.
    not_started: str | None = None
    in_test: bool = False


class Consumer(Struct, frozen=True):
    """A prompt, a context or a config that selects from a server's tools."""

    id: str
    kind: Literal["prompt", "context", "config"] = "prompt"
    # None for one that only runs have shown.
    file: str | None = None
    line: int | None = None


class ServerUse(Struct, frozen=True):
    """A consumer's use of one declaration of a server."""

    consumer: Consumer
    # None where the allow or deny list is not a literal; and the same for the prefix.
    rules: "Selection | None"
    prefix: str | None


class ProjectDeclarations(Struct, frozen=True):
    # By server id. The config's comes first, and those in tests last.
    declarations: Mapping[str, tuple[Declaration, ...]] = {}
    uses: Mapping[str, tuple[ServerUse, ...]] = {}
    # The prompts whose every server is known from the source. Older runs say nothing of what these use now.
    known_prompts: frozenset[str] = frozenset()
    # What the Project Index could not read.
    notes: tuple[str, ...] = ()
    # The config as it is shown, whether or not it exists; None where there is no project.
    config_name: str | None = None
    configured: "Mapping[str, Server]" = {}
    lock: "Lock | None" = None
    # When the lock was last written, in nanoseconds.
    locked_at: int = 0


if TYPE_CHECKING:
    from crux_local.project.index import IndexedServer, ProjectSnapshot

_SHOWN_NOTES = 20
_TEST_FILE = re.compile(r"(^|/)(tests?|__tests__)/|(^|/)(test_|conftest\.)|[._](test|spec)\.")


class SourceDeclarations(Struct, frozen=True):
    # Each with the id of its server.
    declarations: tuple[tuple[str, Declaration], ...] = ()
    uses: tuple[tuple[str, ServerUse], ...] = ()
    known_prompts: frozenset[str] = frozenset()
    notes: tuple[str, ...] = ()


def _is_test(file: str) -> bool:
    return _TEST_FILE.search(file) is not None


def _use(consumer: Consumer, source: "IndexedServer") -> ServerUse:
    # The index has already loaded the runtime.
    from crux_local.runtime.selection import Selection

    written = source.authored
    rules = None
    if {"allow", "deny"}.isdisjoint(source.dynamic):
        is_python = source.file.endswith(".py")
        rules = Selection(prefix=written.prefix, allow=written.allow, deny=written.deny, fails_closed=is_python)
    return ServerUse(consumer, rules, prefix=None if "prefix" in source.dynamic else written.prefix)


def collect_source_declarations(snapshot: "ProjectSnapshot") -> SourceDeclarations:
    """What is in tests comes last, so that the app's own declaration is the one that stands for a server."""
    sources = sorted(snapshot.servers, key=lambda each: _is_test(each.file))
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
    return SourceDeclarations(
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


def _notes(snapshot: "ProjectSnapshot") -> Iterator[str]:
    if snapshot.limit:
        yield f"Not every file was read: {snapshot.limit}."
    for source in snapshot.servers:
        if source.id is None:
            yield f"{source.file}:{source.line} declares a server whose id is dynamic. It will appear once it has run."
    for prompt in snapshot.prompts:
        if "use" in prompt.dynamic:
            yield f"{prompt.file}:{prompt.line}: what {prompt.label} uses is dynamic, so it may use more than is shown."
    for each in snapshot.skipped:
        yield f"{each.file}: {each.reason}."
