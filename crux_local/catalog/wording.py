"""Values and their changes, as short clauses."""

import json
import re
from typing import Any

from crux_local.catalog.documents import as_text

_PLAIN_NAME = re.compile(r"[\w$@-]+", re.ASCII)


def shown(*values: Any) -> str:
    text = json.dumps(values, ensure_ascii=False, sort_keys=True)[1:-1]
    return text if len(text) <= 80 else text[:79] + "…"


def property_path(path: str, name: str) -> str:
    return f"{path}.{name}" if _PLAIN_NAME.fullmatch(name) else f"{path}[{shown(name)}]"


def transition(name: str, old: list[Any], new: list[Any]) -> str:
    if old and new:
        return f"{name} changed from {shown(*old)} to {shown(*new)}"
    return f"{name} is now {shown(*new)}" if new else f"{name} is no longer {shown(*old)}"


def type_change(old: list[Any], new: list[Any]) -> str:
    was, now = (" or ".join(map(str, names)) or "any" for names in (old, new))
    return f"type changed from {was} to {now}"


def enum_change(old: list[Any], new: list[Any]) -> str:
    if not (old and new):
        return f"now allows only {shown(*new)}" if new else f"no longer limited to {shown(*old)}"
    clauses = (("no longer allows", _without(old, new)), ("now allows", _without(new, old)))
    return "; ".join(f"{verb} {shown(*values)}" for verb, values in clauses if values)


def _without(values: list[Any], others: list[Any]) -> list[Any]:
    texts = set(map(as_text, others))
    return [value for value in values if as_text(value) not in texts]
