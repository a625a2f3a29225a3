"""What the author has declared about servers: in the config, in the source and in the lock, as the files read now."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal

from msgspec import Struct

from crux_local.runs.vocabulary import AuthoredSettings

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


class Use(Struct, frozen=True):
    """A consumer's use of one declaration of a server."""

    consumer: Consumer
    # None where the allow or deny list is not a literal; and the same for the prefix.
    rules: "Selection | None"
    prefix: str | None


class Authorship(Struct, frozen=True):
    # By server id. The config's comes first, and those in tests last.
    declarations: Mapping[str, tuple[Declaration, ...]] = {}
    uses: Mapping[str, tuple[Use, ...]] = {}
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
