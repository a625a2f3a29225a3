"""What is kept in place of a payload: key names, types and size."""

from functools import lru_cache
from typing import Any

from crux_local.privacy.secrets import safe_path, scrub

_SHOWN_KEYS = 12
_SHOWN_DEPTH = 2
_SCALARS = {bool: "boolean", int: "number", float: "number", type(None): "null"}


@lru_cache(maxsize=4096)
def _safe_key(key: str) -> str:
    return safe_path(scrub(key))[:40]


def shape(value: Any, depth: int = 0) -> str:
    """For example `{query: string(12), limit: number}`."""
    if isinstance(value, str):
        return f"string({len(value)})"
    if isinstance(value, bytes):
        return f"bytes({len(value)})"
    if isinstance(value, list | tuple):
        first = f" of {shape(value[0], depth + 1)}" if value and depth < _SHOWN_DEPTH else ""
        return f"array({len(value)}){first}"
    if isinstance(value, dict):
        if depth >= _SHOWN_DEPTH:
            return f"object({len(value)})"
        keys = list(value)[:_SHOWN_KEYS]
        fields = [f"{_safe_key(str(key)[:256])}: {shape(value[key], depth + 1)}" for key in keys]
        more = [f"… {len(value) - len(keys)} more"] if len(value) > len(keys) else []
        return "{" + ", ".join(fields + more) + "}"
    return _SCALARS.get(type(value), "value")
