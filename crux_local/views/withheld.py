"""A withheld value as a page shows it: why it was withheld, and the setting that would keep it."""

import re

from msgspec import Struct

from crux_local.privacy.keys import REASONS, Explanation
from crux_local.privacy.secrets import MASK
from crux_local.runs.spans import Withheld

_MASKED_PART = re.compile(rf"{MASK}\d*")


class WithheldView(Struct):
    key: str
    why: str
    shape: str | None
    # The kind of capture that would keep it.
    capture: str | None
    # The item of the `keep` list in `crux.toml` that would keep this key alone.
    keep: str | None = None


def _keep_item(key: str, reason: str) -> str | None:
    # A pattern keeps only short values, and one that begins with `*` would keep far more than was asked.
    if reason == "unknown_key" and not key.startswith(MASK):
        return _MASKED_PART.sub("*", key)
    return key if reason == "unrecognised" and MASK not in key else None


def withheld_views(withheld: dict[str, Withheld] | None) -> list[WithheldView]:
    views = []
    for key, each in (withheld or {}).items():
        explanation = REASONS.get(each.reason, Explanation(""))
        keep = _keep_item(key, each.reason)
        views.append(WithheldView(key, explanation.why, each.shape, explanation.capture, keep))
    return views
