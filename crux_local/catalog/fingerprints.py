"""Crux's fingerprints: SHA-256 over canonical JSON, so that both runtimes agree."""

from hashlib import sha256
from json.encoder import encode_basestring
from typing import Any

import rfc8785

_LARGEST_EXACT_INTEGER = 2**53 - 1


def utf16_order(text: str) -> bytes:
    return text.encode("utf-16-be", "surrogatepass")


def _canonical(value: Any) -> str:
    # `rfc8785.dumps` refuses lone surrogates and large integers, both of which JavaScript writes.
    if isinstance(value, str):
        return encode_basestring(value)
    if isinstance(value, dict):
        keys = sorted(value) if "".join(value).isascii() else sorted(value, key=utf16_order)
        return "{" + ",".join([f"{encode_basestring(key)}:{_canonical(value[key])}" for key in keys]) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_canonical, value)) + "]"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, int) and abs(value) <= _LARGEST_EXACT_INTEGER:
        return str(value)
    try:
        return rfc8785.dumps(float(value)).decode()
    except (OverflowError, rfc8785.FloatDomainError):
        return "null"  # as JavaScript writes a number that is not finite


def canonical_json(value: Any) -> bytes:
    return _canonical(value).encode("utf-8", "backslashreplace")


def fingerprint(value: Any) -> str:
    return "sha256:" + sha256(canonical_json(value)).hexdigest()
