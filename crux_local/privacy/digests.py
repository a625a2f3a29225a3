"""Keyed digests, which stand in for things that may hold a secret and cannot be guessed back without the key."""

import hmac
from hashlib import blake2b


def keyed_digest(key: bytes, data: bytes) -> str:
    """Returns `<key id>:<digest>`. The key's id shows whether two digests can be compared."""
    key_id = hmac.digest(key, b"key id", "sha256")[:3].hex()
    digest = hmac.digest(key, data, "sha256")[:12].hex()
    return f"{key_id}:{digest}"


def value_digest(key: bytes, text: str) -> str:
    """A short stand-in for a withheld value. Equal values have equal digests, so a search can find them."""
    return blake2b(text.encode(errors="replace"), key=key[:64], digest_size=6).hexdigest()


def digests_differ(old: str | None, new: str | None) -> bool:
    """Whether the digested things are known to differ. Digests under different keys say nothing."""
    if old is None or new is None:
        return old != new
    return old != new and old.partition(":")[0] == new.partition(":")[0]
