"""What a project has chosen to store beyond the default: the kinds of capture, and further attribute keys."""

import os
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple, cast, get_args

from crux_local.errors import CruxError

CaptureKind = Literal["errors", "payloads"]
Capture = frozenset[CaptureKind]
NO_CAPTURE: Capture = frozenset()


# This is not a msgspec struct because the tap imports it at every start, and msgspec is slow to import.
class PrivacySettings(NamedTuple):
    """The `[privacy]` table of `crux.toml`, together with `--capture`."""

    capture: Capture = NO_CAPTURE
    # Further attribute keys whose text is stored. A `*` stands for any characters.
    keep: tuple[str, ...] = ()

    def keeps(self, key: str) -> bool:
        return key in self.keep or any(fnmatchcase(key, pattern) for pattern in self.keep)

    def also_capturing(self, kinds: Capture) -> "PrivacySettings":
        return PrivacySettings(self.capture | kinds, self.keep)


DEFAULT_PRIVACY = PrivacySettings()


def parse_capture(kinds: str | Iterable[str]) -> Capture:
    """Takes the names of kinds, either as a list or in one text with commas between them."""
    if isinstance(kinds, str):
        kinds = kinds.split(",")
    names = {kind.strip() for kind in kinds} - {""}
    unknown = names - set(get_args(CaptureKind))
    if unknown:
        raise CruxError(f"cannot capture {min(unknown)!r}: choose from errors, payloads")
    return cast(Capture, frozenset(names))


def capture_from_environment() -> Capture:
    """Lets a person turn capture on for one start of an application, without editing it."""
    try:
        return parse_capture(os.environ.get("CRUX_CAPTURE", ""))
    except CruxError as error:
        raise CruxError(f"CRUX_CAPTURE: {error}") from None
