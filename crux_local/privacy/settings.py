"""What a project has chosen to keep, beyond the default."""

import os
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Literal, cast, get_args

from msgspec import Struct

from crux_local.errors import CruxError

# The opt-in to keep more than the default.

CaptureKind = Literal["errors", "payloads"]
Capture = frozenset[CaptureKind]
NO_CAPTURE: Capture = frozenset()


def parse_capture(kinds: str | Iterable[str]) -> Capture:
    names = {kind.strip() for kind in (kinds.split(",") if isinstance(kinds, str) else kinds)} - {""}
    if unknown := names - set(get_args(CaptureKind)):
        raise CruxError(f"cannot capture {min(unknown)!r}: choose from errors, payloads")
    return cast(Capture, frozenset(names))


def capture_from_environment() -> Capture:
    """Lets a person turn capture on for one start of an application, without editing it."""
    try:
        return parse_capture(os.environ.get("CRUX_CAPTURE", ""))
    except CruxError as error:
        raise CruxError(f"CRUX_CAPTURE: {error}") from None


class PrivacySettings(Struct, frozen=True):
    """The `[privacy]` table of `crux.toml`, together with `--capture`."""

    capture: Capture = NO_CAPTURE
    # Further attribute keys whose text is stored. A `*` stands for any characters.
    keep: tuple[str, ...] = ()

    def keeps(self, key: str) -> bool:
        return key in self.keep or any(fnmatchcase(key, pattern) for pattern in self.keep)

    def also_capturing(self, kinds: Capture) -> "PrivacySettings":
        return PrivacySettings(self.capture | kinds, self.keep)


DEFAULT_PRIVACY = PrivacySettings()
