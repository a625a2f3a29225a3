"""The tables of `crux.toml` that are not about servers: `[privacy]`, `[retention]` and `[gateway]`.

Each reader raises `CruxError`, naming the file and the line.
"""

from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from crux_local.errors import CruxError
from crux_local.paths import CONFIG_NAME, project_root
from crux_local.privacy.settings import NO_CAPTURE, Capture, PrivacySettings, parse_capture
from crux_local.project.config_file import ConfigFile, ConfigLocation, is_toml
from crux_local.units import parse_duration, parse_size

if TYPE_CHECKING:
    from crux_local.project.config import Config

S = TypeVar("S", bound=Struct)
NonEmptyText = Annotated[str, Meta(min_length=1)]
_Seconds = Annotated[float, Meta(gt=0, le=1e6)]


class _PrivacyTable(Struct):
    capture: tuple[str, ...] = ()
    keep: tuple[NonEmptyText, ...] = ()


class Retention(Struct, frozen=True, forbid_unknown_fields=True):
    """The `[retention]` table. Without it, nothing is ever deleted unasked."""

    older_than: str | None = None
    max_size: str | None = None

    def __post_init__(self) -> None:
        # A mistake is reported when the file is read, and not at a later pruning.
        if self.older_than is not None:
            parse_duration(self.older_than)
        if self.max_size is not None:
            parse_size(self.max_size)


class GatewaySettings(Struct, frozen=True):
    """The `[gateway]` table."""

    # The path of a Python file, relative to the config.
    hooks: NonEmptyText | None = None
    context_budget: Annotated[int, Meta(gt=0)] = 128_000
    startup_wait_secs: Annotated[float, Meta(ge=0, le=1e6)] = 5
    check_secs: _Seconds = 30
    retry_secs: _Seconds = 30
    hook_timeout_secs: _Seconds = 30
    approval_timeout_secs: _Seconds = 600
    # Whether a mismatch with a tool's schemas is a refusal, and not only a warning.
    strict_schemas: bool = False
    # Whether to keep servers' prompts, resources and instructions from the client.
    tools_only: bool = False


def load_privacy(config: Path | None, capture: Capture = NO_CAPTURE) -> PrivacySettings:
    """The project's privacy settings, with the kinds that were given to `--capture` added.

    Another client's config has no place for them, so beside such a config the project's `crux.toml` still applies.
    """
    named = [config] if config is not None and is_toml(config) else []
    for path in [*named, project_root(config) / CONFIG_NAME]:
        if path.exists():
            file = ConfigFile.read(path.absolute())
            if file.is_crux_config:
                return _read_privacy(file).also_capturing(capture)
    return PrivacySettings(capture)


def _read_privacy(file: ConfigFile) -> PrivacySettings:
    table = _read_table(file, "privacy", _PrivacyTable)
    try:
        return PrivacySettings(parse_capture(table.capture), table.keep)
    except CruxError as error:
        raise _locate_table(file, "privacy").error(str(error), "capture") from None


def read_retention(config: "Config") -> Retention | None:
    if config.path is None:
        return None
    try:
        retention = msgspec.convert(config.tables.get("retention", {}), Retention)
    except (msgspec.ValidationError, CruxError) as error:
        line = _locate_table(ConfigFile.read(config.path), "retention").line
        raise CruxError(f"{config.path}:{line}: [retention] takes older_than and max_size: {error}") from None
    return retention if retention.older_than or retention.max_size else None


def read_gateway(file: ConfigFile) -> GatewaySettings:
    mcp = file.data.get("mcp")
    if isinstance(mcp, dict):
        _refuse_misplaced(file, mcp, "gateway", GatewaySettings)
    return _read_table(file, "gateway", GatewaySettings)


def _read_table(file: ConfigFile, name: str, kind: type[S]) -> S:
    _refuse_misplaced(file, file.data.keys() - {name}, name, kind)
    location = _locate_table(file, name)
    table = file.data.get(name, {})
    if not isinstance(table, dict):
        raise location.error(f"expected a table: write [{name}], with one pair of brackets")
    return location.convert_strictly(table, kind)


def _refuse_misplaced(file: ConfigFile, keys_outside: Iterable[str], name: str, kind: type[Struct]) -> None:
    """A setting outside its table, or in a misspelt one, would do nothing. Hooks there would guard nothing."""
    for key in keys_outside:
        if key in kind.__struct_fields__ or get_close_matches(key.casefold(), [name], cutoff=0.8):
            raise ConfigLocation(file, 1, name).error(f"unknown key {key!r}. These settings go under [{name}].", key)


def _locate_table(file: ConfigFile, name: str) -> ConfigLocation:
    return ConfigLocation(file, file.find_line(rf"^\W*{name}\b"), name)
