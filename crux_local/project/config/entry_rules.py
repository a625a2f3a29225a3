"""The keys with which an entry in another client's config turns its server off, or limits its tools.

Clients spell these differently, and people copy entries from one to another. Every spelling counts in every file.
"""

from difflib import get_close_matches
from typing import Any

import msgspec
from msgspec import Struct

from crux_local.project.config.files import Place
from crux_local.runtime.selection import Selection

# The meaning of each key, by its `_plain` form.
_MEANINGS = {
    "disabled": "off",
    "disable": "off",
    "enabled": "on",
    "enable": "on",
    "sandboxenabled": "sandbox",
    "enabledtools": "allow",
    "includetools": "allow",
    "allowedtools": "allow",
    "disabledtools": "deny",
    "excludetools": "deny",
    "blockedtools": "deny",
    "requireapproval": "ask",
    "defaulttoolsapprovalmode": "mode",
}
# Codex asks before every call in the first mode. In the second it goes by a hint of the server's, which Crux does not.
_ASKING_MODES = ("prompt", "writes")


class _ToolSettings(Struct):
    approval_mode: str | None = None
    enabled: bool = True


class EntryRules:
    """Its methods raise `CruxError` if a rule has a value of the wrong type."""

    def __init__(self, table: dict[str, Any], place: Place):
        self._table, self._place = table, place

    def why_off(self) -> tuple[str, str] | None:
        """A reason not to start the server, and what to do about it."""
        for key, is_off in self._values("off", bool).items():
            if is_off:
                return f"its entry sets {key} to true", "Remove that to start it."
        for key, is_on in self._values("on", bool).items():
            if not is_on:
                return f"its entry sets {key} to false", "Remove that to start it."
        for key, is_sandboxed in self._values("sandbox", bool).items():
            if is_sandboxed:
                fix = "To run it without one, describe it in crux.toml."
                return f"its entry sets {key}, and Crux cannot give it the editor's sandbox", fix
        for key in self._table:
            meant = get_close_matches(_plain(key), _MEANINGS, n=1, cutoff=0.85)
            if meant and _plain(key) not in _MEANINGS:
                return f"its key {key!r} looks like a misspelt rule, which would do nothing", "Correct or remove it."
        return None

    def selection(self, *, denied: tuple[str, ...] = (), asked_for: tuple[str, ...] = ()) -> Selection:
        """`denied` and `asked_for` are the globs of Claude Code's permissions."""
        allow, deny, ask = (self._values(meaning, tuple[str, ...]) for meaning in ("allow", "deny", "ask"))
        # Copilot lists the allowed tools under the key where Codex keeps each tool's settings.
        tools = self._value("tools", tuple[str, ...] | dict[str, _ToolSettings] | str | None) or ()
        if isinstance(self._table.get("tools"), list) and "*" not in tools:
            allow["tools"] = tools
        if isinstance(tools, dict):
            deny["tools"] = tuple(name for name, each in tools.items() if not each.enabled)
            ask["tools"] = tuple(name for name, each in tools.items() if each.approval_mode in _ASKING_MODES)
        ask |= {key: ("*",) for key, mode in self._values("mode", str).items() if mode in _ASKING_MODES}
        deny["permissions.deny"], ask["permissions.ask"] = denied, asked_for

        allowed = None
        for names in allow.values():  # With two lists, a tool has to be in both.
            allowed = names if allowed is None else tuple(name for name in allowed if name in names)
        return Selection(
            allow=allowed,
            deny=tuple(name for names in deny.values() for name in names),
            require_approval=tuple(name for names in ask.values() for name in names),
            written_as=(" or ".join(allow), _keys_in_use(deny), _keys_in_use(ask)),
        )

    def _values(self, meaning: str, kind: Any) -> dict[str, Any]:
        """The value of each key that has this meaning, by the key as it is written."""
        keys = [
            key for key, value in self._table.items() if _MEANINGS.get(_plain(key)) == meaning and value is not None
        ]
        return {key: self._value(key, kind) for key in keys}

    def _value(self, key: str, kind: Any) -> Any:
        try:
            return msgspec.convert(self._table.get(key), kind)
        except msgspec.ValidationError as error:
            raise self._place.error(f"{key}: {str(error).lower()}", key) from None


def _plain(key: str) -> str:
    return key.casefold().replace("_", "").replace("-", "")


def _keys_in_use(rules: dict[str, tuple[str, ...]]) -> str:
    return " or ".join(key for key, names in rules.items() if names)
