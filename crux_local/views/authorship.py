"""What the author wrote about servers, from the config file and from source."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from crux_local.runs.vocabulary import Authored


class Declaration(Struct, frozen=True):
    authored: Authored
    # Relative to the project root where it is inside it.
    file: str
    line: int | None
    found_in: Literal["config", "source"]
    # Fields that are not literals, and so are not known.
    dynamic: tuple[str, ...] = ()


class User(Struct, frozen=True):
    """A prompt or a context that uses a server."""

    id: str
    kind: str = "prompt"
    # None for one that only runs have shown.
    file: str | None = None
    line: int | None = None


class Authorship(Struct, frozen=True):
    declarations: Mapping[str, Declaration] = {}
    users: Mapping[str, tuple[User, ...]] = {}
    notes: tuple[str, ...] = ()
