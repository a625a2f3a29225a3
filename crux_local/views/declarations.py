"""What the author has declared about servers in the config, the source and the lock, as the files read now."""

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Literal

from msgspec import Struct

from crux_local.runs.vocabulary import AuthoredSettings

if TYPE_CHECKING:
    from crux_local.project.config import Server
    from crux_local.project.index import IndexedServer, ProjectSnapshot
    from crux_local.project.lock import Lock
    from crux_local.runtime.selection import Selection

_SHOWN_NOTES = 20
_TEST_FILE = re.compile(r"(^|/)(tests?|__tests__)/|(^|/)(test_|conftest\.)|[._](test|spec)\.")


class Declaration(Struct, frozen=True):
    """One place in the config or the source that declares a server."""

    authored: AuthoredSettings
    # The path is relative to the project's root, if the file is inside the project.
    file: str
    line: int | None
    found_in: Literal["config", "source"]
    # Fields that are not literals, and so are not known.
    dynamic: tuple[str, ...] = ()
    # For a server that the config turns off: why nothing starts it, and what would change that.
    not_started: str | None = None
    in_test: bool = False


class Consumer(Struct, frozen=True):
    """A prompt, a context, a config or a tapped editor that selects from a server's tools."""

    id: str
    kind: Literal["prompt", "context", "config", "editor"] = "prompt"
    # These are None for a consumer that only runs have shown.
    file: str | None = None
    line: int | None = None


class ServerUse(Struct, frozen=True):
    """A consumer's use of one declaration of a server."""

    consumer: Consumer
    # None where the allow or deny list is not a literal.
    rules: "Selection | None"
    # None where the prefix is not a literal.
    prefix: str | None


class ProjectDeclarations(Struct, frozen=True):
    # The declarations and the uses of each server, by its id. The config's come first, and those in tests last.
    by_server: Mapping[str, tuple[Declaration, ...]] = {}
    uses: Mapping[str, tuple[ServerUse, ...]] = {}
    # The prompts whose every server is known from the source. Older runs say nothing of what these use now.
    known_prompts: frozenset[str] = frozenset()
    # What the Project Index could not read.
    notes: tuple[str, ...] = ()
    # The config's path as pages show it, whether or not the file exists. It is None where there is no project.
    config_name: str | None = None
    configured: "Mapping[str, Server]" = {}
    lock: "Lock | None" = None
    # When the lock was last written, in nanoseconds.
    locked_at: int = 0


class SourceDeclarations(Struct, frozen=True):
    """What the Project Index found in the source. Each declaration and use comes with the id of its server."""

    declarations: tuple[tuple[str, Declaration], ...] = ()
    uses: tuple[tuple[str, ServerUse], ...] = ()
    known_prompts: frozenset[str] = frozenset()
    notes: tuple[str, ...] = ()


def collect_source_declarations(snapshot: "ProjectSnapshot") -> SourceDeclarations:
    """What is in tests comes last, so that the app's own declaration is the one that stands for a server."""
    servers = sorted(snapshot.servers, key=lambda server: _is_test(server.file))
    notes = list(_describe_what_was_not_read(snapshot))
    if len(notes) > _SHOWN_NOTES:
        notes[_SHOWN_NOTES:] = [f"And {len(notes) - _SHOWN_NOTES} more."]
    return SourceDeclarations(
        declarations=tuple((server.id, _make_declaration(server)) for server in servers if server.id),
        uses=tuple(_find_uses(snapshot)),
        known_prompts=frozenset(_find_known_prompts(snapshot)),
        notes=tuple(notes),
    )


def _is_test(file: str) -> bool:
    return _TEST_FILE.search(file) is not None


def _make_declaration(server: "IndexedServer") -> Declaration:
    return Declaration(
        authored=server.authored,
        file=server.file,
        line=server.line,
        found_in="source",
        dynamic=server.dynamic,
        in_test=_is_test(server.file),
    )


def _find_uses(snapshot: "ProjectSnapshot") -> Iterator[tuple[str, ServerUse]]:
    servers_by_place = {(server.id, server.file, server.line): server for server in snapshot.servers}
    used_by_the_app = set()
    for prompt in sorted(snapshot.prompts, key=lambda prompt: _is_test(prompt.file)):
        consumer = Consumer(prompt.label, prompt.kind, prompt.file, prompt.line)
        for used in prompt.uses:
            server = servers_by_place.get((used.id, used.file, used.line))
            if used.kind != "server" or not used.id or server is None:
                continue
            if not _is_test(prompt.file):
                used_by_the_app.add(used.id)
            elif used.id in used_by_the_app:
                # A test often has a prompt with the id of one of the app's, and other rules.
                continue
            yield used.id, _make_use(consumer, server)


def _make_use(consumer: Consumer, server: "IndexedServer") -> ServerUse:
    # This is slow to import, but the index has already loaded it.
    from crux_local.runtime.selection import Selection

    authored = server.authored
    rules = None
    if {"allow", "deny"}.isdisjoint(server.dynamic):
        is_python = server.file.endswith(".py")
        rules = Selection(prefix=authored.prefix, allow=authored.allow, deny=authored.deny, fails_closed=is_python)
    return ServerUse(consumer, rules, prefix=None if "prefix" in server.dynamic else authored.prefix)


def _find_known_prompts(snapshot: "ProjectSnapshot") -> Iterator[str]:
    for prompt in snapshot.prompts:
        names_every_server = "use" not in prompt.dynamic and all(
            used.id for used in prompt.uses if used.kind == "server"
        )
        if prompt.id and names_every_server and not _is_test(prompt.file):
            yield prompt.id


def _describe_what_was_not_read(snapshot: "ProjectSnapshot") -> Iterator[str]:
    if snapshot.limit:
        yield f"Not every file was read: {snapshot.limit}."
    for server in snapshot.servers:
        if server.id is None:
            yield f"{server.file}:{server.line} declares a server whose id is dynamic. It will appear once it has run."
    for prompt in snapshot.prompts:
        if "use" in prompt.dynamic:
            yield f"{prompt.file}:{prompt.line}: what {prompt.label} uses is dynamic, so it may use more than is shown."
    for skipped in snapshot.skipped:
        yield f"{skipped.file}: {skipped.reason}."
