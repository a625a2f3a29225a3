"""Crux's fingerprints. They are SHA-256 over canonical JSON, so that Crux for TypeScript gives the same ones."""

from hashlib import sha256
from json.encoder import encode_basestring
from typing import Any

import rfc8785

_LARGEST_EXACT_INTEGER = 2**53 - 1


def fingerprint(value: Any) -> str:
    return "sha256:" + sha256(canonical_json(value)).hexdigest()


def canonical_json(value: Any) -> bytes:
    return _write_canonical(value).encode("utf-8", "backslashreplace")


def utf16_order(text: str) -> bytes:
    """A key that sorts strings as JavaScript does."""
    return text.encode("utf-16-be", "surrogatepass")


def _write_canonical(value: Any) -> str:
    # `rfc8785.dumps` is used only for floats. It refuses lone surrogates and large integers, which JavaScript writes.
    if isinstance(value, str):
        return encode_basestring(value)
    if isinstance(value, dict):
        keys = sorted(value) if "".join(value).isascii() else sorted(value, key=utf16_order)
        return "{" + ",".join([f"{encode_basestring(key)}:{_write_canonical(value[key])}" for key in keys]) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_write_canonical, value)) + "]"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, int) and abs(value) <= _LARGEST_EXACT_INTEGER:
        return str(value)
    try:
        return rfc8785.dumps(float(value)).decode()
    except (OverflowError, rfc8785.FloatDomainError):
        return "null"  # This is how JavaScript writes a number that is not finite.
