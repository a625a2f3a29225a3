"""The project around the database: its config as loaded at launch, and the index of its source."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from crux_local import home
from crux_local.views.authorship import Authorship, Declaration, User

if TYPE_CHECKING:
    from crux_local.project.config import Config, Server
    from crux_local.project.index import Snapshot

_SHOWN_NOTES = 20


class Project:
    def __init__(self, config: "Config | None" = None, root: Path | None = None) -> None:
        self.config, self.root = config, root
        self.servers: dict[str, Server] = {server.id: server for server in config.servers} if config else {}
        # Replaced whole, so any thread may read it.
        self.authorship = Authorship(self._configured())
        self.revision = 0

    @classmethod
    def load(cls, path: Path | None) -> "Project":
        root = home.project_root(path)
        if path is None and not (root / home.CONFIG_NAME).exists():
            return cls(None, root)
        from crux_local.project.config import load_config  # slow to import, and most starts can do without

        return cls(load_config(path), root)

    def index_source(self, until: threading.Event | None = None) -> None:
        """Once; or again at every change, until the event is set."""
        if self.root is None:
            return
        from crux_local.project.index import ProjectIndex

        index = ProjectIndex(self.root)
        if until:
            index.watch(until, lambda: self._take(index.snapshot))
        elif index.refresh():
            self._take(index.snapshot)

    def _configured(self) -> dict[str, Declaration]:
        return {id: Declaration(s.authored, self._shown(s.file), s.line, "config") for id, s in self.servers.items()}

    def _shown(self, file: Path | None) -> str:
        return str(file.relative_to(self.root) if file and self.root and file.is_relative_to(self.root) else file)

    def _take(self, snapshot: "Snapshot") -> None:
        in_source = {
            each.id: Declaration(each.authored, each.file, each.line, "source", each.dynamic)
            for each in reversed(snapshot.sources)
            if each.id
        }
        users: dict[str, list[User]] = defaultdict(list)
        for prompt in snapshot.prompts:
            for server in {use.id for use in prompt.uses if use.kind == "server" and use.id}:
                users[server].append(User(prompt.label, prompt.kind, prompt.file, prompt.line))
        notes = list(_notes(snapshot))
        if len(notes) > _SHOWN_NOTES:
            notes[_SHOWN_NOTES:] = [f"And {len(notes) - _SHOWN_NOTES} more."]
        self.authorship = Authorship(
            in_source | self._configured(), {server: tuple(each) for server, each in users.items()}, tuple(notes)
        )
        self.revision += 1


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
