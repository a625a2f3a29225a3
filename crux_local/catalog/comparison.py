"""How a connection differs from the last one that worked."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct

from crux_local.privacy.digests import digests_differ


class Difference(Struct, frozen=True):
    what: str
    old: str | None = None
    new: str | None = None


_VALUES = {
    "transport": "transport", "executable": "executable", "protocol": "protocol",
    "reported_version": "reported version", "reported_name": "reported name", "implementation": "client",
}  # fmt: skip
_NAMES = {"variable_names": "variable", "header_names": "header"}


def _endpoint(old: str, new: str) -> Difference:
    try:
        before, after = urlsplit(old), urlsplit(new)
    except ValueError:
        return Difference("endpoint", old, new)
    if (before.scheme, before.netloc, before.query) == (after.scheme, after.netloc, after.query):
        return Difference("endpoint path", before.path, after.path)
    return Difference("endpoint", old, new)


def differences(worked: dict[str, Any], now: dict[str, Any]) -> Iterator[Difference]:
    """Takes two `Outcome.connection`s. What either did not report is not a difference."""
    old, new = (each | each.get("authored", {}) for each in (worked, now))
    for key in old.keys() & new.keys() & {"endpoint"}:
        if old[key] != new[key]:
            yield _endpoint(old[key], new[key])
    for key, what in _VALUES.items():
        if key in old and key in new and old[key] != new[key] and "resolver" not in (old[key], new[key]):
            yield Difference(what, old[key], new[key])
    if "authored" in old and "authored" in new and "resolver" not in (old.get("transport"), new.get("transport")):
        if digests_differ(old.get("arguments_digest"), new.get("arguments_digest")):
            yield Difference("the arguments changed")
        for key, what in _NAMES.items():
            before, after = set(old.get(key, ())), set(new.get(key, ()))
            yield from (Difference(f"{what} {name} was removed") for name in sorted(before - after))
            yield from (Difference(f"{what} {name} was added") for name in sorted(after - before))
