"""What the Project Index knows at one moment. It holds no value that could be a secret."""

from typing import Literal

from msgspec import Struct

from crux_local.runs.vocabulary import AuthoredSettings


class IndexedDeclaration(Struct, frozen=True, kw_only=True):
    # The id is None when it is not a literal, or when a prompt has none.
    id: str | None
    # What pages call it: the id, or else the variable that holds it, or else `file:line`.
    label: str
    # The path is relative to the project's root, with forward slashes.
    file: str
    line: int


class IndexedServer(IndexedDeclaration, frozen=True, kw_only=True):
    authored: AuthoredSettings
    # Which of `id` and the fields of `authored` are not literals. Those hold a default that means nothing.
    dynamic: tuple[str, ...]


class IndexedUse(IndexedDeclaration, frozen=True, kw_only=True):
    """A server or context that a prompt uses: where it is declared, and how the prompt reaches it."""

    kind: Literal["server", "context"]
    # The label of the context that lists it, or None when the prompt lists it directly.
    via: str | None
    # Whether it is used only behind a condition, such as `when(...)` or `flag && server`.
    conditional: bool


class IndexedPrompt(IndexedDeclaration, frozen=True, kw_only=True):
    kind: Literal["prompt", "context"]
    # Each server and context is here once, and the nearest come first.
    uses: tuple[IndexedUse, ...]
    # This has `id` when that is not a literal, and `use` when the prompt may use more than is listed.
    dynamic: tuple[str, ...]


class SkippedFile(Struct, frozen=True):
    """A file that could not be read, or could be read only in part."""

    file: str
    reason: str


class ProjectSnapshot(Struct, frozen=True):
    # Servers and prompts are in order of file and line. Two servers may have the same id.
    servers: tuple[IndexedServer, ...] = ()
    prompts: tuple[IndexedPrompt, ...] = ()
    skipped: tuple[SkippedFile, ...] = ()
    # Says which limit cut the search for files short, if any did.
    limit: str | None = None
