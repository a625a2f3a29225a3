"""The `[retention]` table of `crux.toml`. Without it, nothing is ever deleted unasked."""

from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct

from crux_local.errors import CruxError
from crux_local.units import parse_duration, parse_size

if TYPE_CHECKING:
    from crux_local.project.config import Config


class Retention(Struct, frozen=True, forbid_unknown_fields=True):
    older_than: str | None = None
    max_size: str | None = None

    def __post_init__(self) -> None:
        # A mistake is reported when the file is read, and not at a later pruning.
        if self.older_than is not None:
            parse_duration(self.older_than)
        if self.max_size is not None:
            parse_size(self.max_size)


def read_retention(config: "Config") -> Retention | None:
    """Raises `CruxError`, naming file and line."""
    # That package is slow to import, and a start without a config can do without it.
    from crux_local.project.config.files import Document

    if config.path is None:
        return None
    try:
        retention = msgspec.convert(config.tables.get("retention", {}), Retention)
    except (msgspec.ValidationError, CruxError) as error:
        line = Document.read(config.path).line_of(r"^\W*retention\b")
        raise CruxError(f"{config.path}:{line}: [retention] takes older_than and max_size: {error}") from None
    return retention if retention.older_than or retention.max_size else None
