"""The `[retention]` table of `crux.toml`. Without it, nothing is ever deleted unasked."""

from pathlib import Path

import msgspec
from msgspec import Struct

from crux_local.errors import CruxError
from crux_local.store.writer import Writer
from crux_local.units import parse_duration, parse_size


class Retention(Struct, frozen=True, forbid_unknown_fields=True):
    older_than: str | None = None
    max_size: str | None = None

    def __post_init__(self) -> None:
        # A mistake stops the start, and not a later pruning.
        if self.older_than is not None:
            parse_duration(self.older_than)
        if self.max_size is not None:
            parse_size(self.max_size)

    @classmethod
    def read(cls, table: object, file: Path | None) -> "Retention | None":
        try:
            retention = msgspec.convert(table, cls)
        except (msgspec.ValidationError, CruxError) as error:
            raise CruxError(f"{file}: [retention] takes older_than and max_size: {error}") from None
        return retention if retention.older_than or retention.max_size else None

    def apply(self, writer: Writer) -> None:
        from crux_local.store.retention import prune

        prune(
            writer,
            older_than=parse_duration(self.older_than) if self.older_than else None,
            max_bytes=parse_size(self.max_size) if self.max_size else None,
        )
