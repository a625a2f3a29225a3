"""Reads the `[privacy]` table of `crux.toml`."""

from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta, Struct

from crux_local import paths
from crux_local.errors import CruxError
from crux_local.privacy.settings import NO_CAPTURE, Capture, PrivacySettings, parse_capture

if TYPE_CHECKING:
    from crux_local.project.config.files import Document


class _Table(Struct):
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
        from crux_local.project.config.files import Document

        document = Document.read(path.absolute())
        is_from_codex = "mcp_servers" in document.data
        if not is_from_codex:
            return _read_table(document).also_capturing(capture)
    return PrivacySettings(capture)


def _read_table(document: "Document") -> PrivacySettings:
    from crux_local.project.config.files import Place

    for key in document.data.keys() - {"privacy"}:
        if key in _Table.__struct_fields__ or get_close_matches(key, ["privacy"], cutoff=0.8):
            raise Place(document, 1, "privacy").error(f"unknown key {key!r}. These settings go under [privacy].", key)

    place = Place(document, document.line_of(r"^\W*privacy\b"), "privacy")
    written = document.data.get("privacy", {})
    if not isinstance(written, dict):
        raise place.error("expected a table: write [privacy], with one pair of brackets")
    for key in written:
        if key not in _Table.__struct_fields__:
            raise place.error(f"unknown key {key!r}. The keys are capture and keep.", key)
    table = place.convert(written, _Table)
    try:
        return PrivacySettings(parse_capture(table.capture), table.keep)
    except CruxError as error:
        raise place.error(str(error), "capture") from None
