"""What a project has chosen to keep, beyond the default."""

from fnmatch import fnmatchcase

from msgspec import Struct

from crux_local.privacy.capture import NO_CAPTURE, Capture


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
