"""Reads the `[privacy]` table of `crux.toml`."""

from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
from msgspec import Meta, Struct

from crux_local import paths
from crux_local.errors import CruxError
from crux_local.privacy.settings import NO_CAPTURE, Capture, PrivacySettings, parse_capture
from crux_local.units import parse_duration, parse_size

Text = Annotated[str, Meta(min_length=1)]

Seconds = Annotated[float, Meta(gt=0, le=1e6)]


class GatewaySettings(Struct, frozen=True):
    """The `[gateway]` table."""

    # A Python file, relative to the config.
    hooks: Text | None = None
    context_budget: Annotated[int, Meta(gt=0)] = 128_000
    startup_wait_secs: Annotated[float, Meta(ge=0, le=1e6)] = 5
    check_secs: Seconds = 30
    retry_secs: Seconds = 30
    hook_timeout_secs: Seconds = 30
    approval_timeout_secs: Seconds = 600
    # Whether a mismatch with a tool's schemas is a refusal, and not only a warning.
    strict_schemas: bool = False
    # Whether to keep servers' prompts, resources and instructions from the client.
    tools_only: bool = False


# The `[retention]` table of `crux.toml`. Without it, nothing is ever deleted unasked.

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
    from crux_local.project.config_file import ConfigFile

    if config.path is None:
        return None
    try:
        retention = msgspec.convert(config.tables.get("retention", {}), Retention)
    except (msgspec.ValidationError, CruxError) as error:
        line = ConfigFile.read(config.path).line_of(r"^\W*retention\b")
        raise CruxError(f"{config.path}:{line}: [retention] takes older_than and max_size: {error}") from None
    return retention if retention.older_than or retention.max_size else None


if TYPE_CHECKING:
    from crux_local.project.config_file import ConfigFile


class _PrivacyTable(Struct):
    capture: tuple[str, ...] = ()
    keep: tuple[Annotated[str, Meta(min_length=1)], ...] = ()


def load_privacy(config: Path | None, capture: Capture = NO_CAPTURE) -> PrivacySettings:
    """The project's settings, with the kinds given to `--capture` added. Raises `CruxError`, naming file and line.

    Another client's config has no place for them, so beside one the project's `crux.toml` still applies.
    """
    named = [config] if config is not None and config.suffix.lower() == ".toml" else []
    for path in [*named, paths.project_root(config) / paths.CONFIG_NAME]:
        if not path.exists():
            continue
        # That package is slow to import, and a start without a config can do without it.
        from crux_local.project.config_file import ConfigFile

        document = ConfigFile.read(path.absolute())
        is_from_codex = "mcp_servers" in document.data
        if not is_from_codex:
            return _read_table(document).also_capturing(capture)
    return PrivacySettings(capture)


def _read_table(document: "ConfigFile") -> PrivacySettings:
    from crux_local.project.config_file import ConfigLocation

    for key in document.data.keys() - {"privacy"}:
        if key in _PrivacyTable.__struct_fields__ or get_close_matches(key, ["privacy"], cutoff=0.8):
            raise ConfigLocation(document, 1, "privacy").error(
                f"unknown key {key!r}. These settings go under [privacy].", key
            )

    place = ConfigLocation(document, document.line_of(r"^\W*privacy\b"), "privacy")
    written = document.data.get("privacy", {})
    if not isinstance(written, dict):
        raise place.error("expected a table: write [privacy], with one pair of brackets")
    for key in written:
        if key not in _PrivacyTable.__struct_fields__:
            raise place.error(f"unknown key {key!r}. The keys are capture and keep.", key)
    table = place.convert(written, _PrivacyTable)
    try:
        return PrivacySettings(parse_capture(table.capture), table.keep)
    except CruxError as error:
        raise place.error(str(error), "capture") from None
