"""The opt-in to keep more than the default."""

from collections.abc import Iterable
from typing import Literal, cast, get_args

from crux_local.errors import CruxError

CaptureKind = Literal["errors", "payloads"]
Capture = frozenset[CaptureKind]
NO_CAPTURE: Capture = frozenset()


def parse_capture(kinds: str | Iterable[str]) -> Capture:
    names = {kind.strip() for kind in (kinds.split(",") if isinstance(kinds, str) else kinds)} - {""}
    if unknown := names - set(get_args(CaptureKind)):
        raise CruxError(f"cannot capture {min(unknown)!r}: choose from errors, payloads")
    return cast(Capture, frozenset(names))
