"""What the index knows at one moment. It holds no value that could be a secret."""

from typing import Literal

from msgspec import Struct

from crux_local.runs.vocabulary import AuthoredSettings


class IndexedDeclaration(Struct, frozen=True, kw_only=True):
    # None when it is not a literal, or a prompt has none.
    id: str | None
    # To show: the id, else the variable that holds it, else `file:line`.
    label: str
    # Relative to the root, with forward slashes.
    file: str
    line: int


class IndexedServer(IndexedDeclaration, frozen=True, kw_only=True):
    authored: AuthoredSettings
    # `id`, and fields of `Authored`, that are not literals. They hold their default, which then means nothing.
    dynamic: tuple[str, ...]


class IndexedUse(IndexedDeclaration, frozen=True, kw_only=True):
    """Where the used thing is declared, and how it is reached."""

    kind: Literal["server", "context"]
    # The label of the context that lists it; None when it is listed directly.
    via: str | None
    # Only behind a condition, such as `when(...)` or `flag && server`.
    conditional: bool


class IndexedPrompt(IndexedDeclaration, frozen=True, kw_only=True):
    kind: Literal["prompt", "context"]
    # Nearest first, each once.
    uses: tuple[IndexedUse, ...]
    # `id`; and `use` when it, or a context that it uses, may use more than is listed.
    dynamic: tuple[str, ...]


class SkippedFile(Struct, frozen=True):
    file: str
    reason: str


class ProjectSnapshot(Struct, frozen=True):
    # Both in order of file and line. Two sources may have the same id.
    sources: tuple[IndexedServer, ...] = ()
    prompts: tuple[IndexedPrompt, ...] = ()
    # Files that could not be read, or only in part.
    skipped: tuple[SkippedFile, ...] = ()
    # The limit that cut the search short, in words.
    limit: str | None = None

    def users_of(self, server: str) -> tuple[IndexedPrompt, ...]:
        """The prompts and contexts that use a server, directly or through contexts."""
        return tuple(
            prompt for prompt in self.prompts if any(use.kind == "server" and use.id == server for use in prompt.uses)
        )
